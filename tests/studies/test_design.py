"""Reading a study's file."""

import socket
from pathlib import Path

import pytest

import gluetune
from gluetune import UsageError
from gluetune.recipes.arguments import TrainArguments
from gluetune.studies.design import read_design
from gluetune.studies.inputs import input_files
from gluetune.studies.local import parse_devices

EXAMPLES = Path(__file__).parents[2] / "examples"


def cells_of(file):
    return {(cell.arm, cell.task_group.name): cell for cell in read_design(file).cells}


def refusal(file):
    with pytest.raises(UsageError) as caught:
        read_design(file)
    return caught.value.message


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("studies/*.toml")), ids=lambda file: file.name)
def test_every_example_is_valid_with_no_download(file, monkeypatch):
    monkeypatch.delenv("GLUETUNE_DATA", raising=False)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It used the network."))
    assert read_design(file).cells


def test_a_task_beats_its_arm_which_beats_train(write):
    arms = """
    [arms.a]
    method = "lora"
    lr = 0.1
    lora.rank = 2
    [arms.a.tasks.RTE]
    epochs = 20
    options = {"lora.rank" = 3}
    """
    cells = cells_of(write(arms, tasks=["glue/rte", "cola"], train="steps = 5\nlr = 0.5\nmax-length = 9"))
    (rte,), (cola,) = cells["a", "glue/rte"].candidates, cells["a", "glue/cola"].candidates
    assert (rte["epochs"], rte["lr"], rte["lora.rank"], rte["max_length"]) == (20, 0.1, 3, 9)
    assert "steps" not in rte
    assert (cola["steps"], cola["lora.rank"]) == (5, 2)


def test_a_search_tries_every_combination_unless_a_task_fixes_a_key(write):
    arms = """
    [arms.a]
    method = "lora"
    search.lr = [0.1, 0.2, 0.1]
    search."lora.rank" = [1, 2]
    tasks.cola.lr = 0.3
    """
    cells = cells_of(write(arms, tasks=["rte", "cola"]))
    tried = {
        task: [(settings["lr"], settings["lora.rank"]) for settings in cell.candidates]
        for (_, task), cell in cells.items()
    }
    assert tried == {"glue/rte": [(0.1, 1), (0.1, 2), (0.2, 1), (0.2, 2)], "glue/cola": [(0.3, 1), (0.3, 2)]}


def test_shared_keys_pass_by_the_arms_and_tasks_with_no_use_for_them(write):
    arms = '[arms.words]\nmethod = "tfidf"\n[arms.lora]\nmethod = "lora"'
    shared = 'epochs = 2\nsearch.lr = [0.1, 0.2]\nlora.rank = 2\ntext = "text"'
    cells = cells_of(write(arms, tasks=["rte", "reviews.jsonl"], train=shared))
    assert [set(settings) for settings in cells["words", "reviews"].candidates] == [
        {"method", "precision", "batch_size", "text"}
    ]
    assert not cells["words", "reviews"].searched_keys
    assert {"epochs", "lr", "lora.rank", "model"} <= cells["lora", "glue/rte"].candidates[1].keys()
    assert "text" not in cells["lora", "glue/rte"].candidates[0]


def test_paths_start_at_the_file(write, home):
    (home / "names.txt").write_text("great\nterrible\n")
    (cell,) = read_design(write('[arms.a]\nclasses = "names.txt"')).cells
    assert cell.task_group.tasks == (home / "reviews.jsonl",)
    assert (cell.candidates[0]["model"], cell.candidates[0]["classes"]) == (home / "bert", home / "names.txt")


def test_a_suite_is_its_tasks_and_a_list_is_one_run(write):
    arms = '[arms.a]\ntasks."rte+cola".lr = 0.5'
    cells = cells_of(write(arms, tasks=["superglue", ["glue/rte", "glue/cola"]]))
    assert len(cells) == 9
    joint = cells["a", "glue/rte+glue/cola"]
    assert (joint.task_group.tasks, joint.candidates[0]["lr"]) == (("glue/rte", "glue/cola"), 0.5)


def test_every_option_of_train_is_a_key(write):
    keys = [key for key in TrainArguments.model_fields if key != "options"]
    message = refusal(write("[arms.a]\n" + "\n".join(f"{key} = 1979-05-27" for key in keys)))
    assert "Unknown key" not in message
    assert all(f"arms.a.{key}" in message for key in keys)


def test_all_mistakes_are_named_at_once(write):
    arms = """
    [arms.a]
    method = "lorra"
    [arms.b]
    method = "lora"
    learning_rate = 1
    lora.rnak = 2
    select_on = "test"
    search.lr = 0.1
    search.seed = [1, 2]
    plugin = "absent.py"
    tasks."glue/qqp".epochs = -1
    [arms."c d"]
    method = "probe"
    epochs = 2
    [arms.e]
    metric = "pearson"
    """
    message = refusal(write(arms, tasks=["rte", "glue/colla"], seeds=[1, 1], top='baseline = "f"\nsedes = 3'))
    for expected in (
        "has 15 mistakes",
        "tasks: Unknown task 'glue/colla'. Did you mean glue/cola",
        "seeds: It is [1, 1]",
        "sedes: Unknown key 'sedes'",
        "baseline: Unknown arm 'f'. The choices are: a, b, c d, e.",
        "arms.a.method: Unknown method 'lorra'. Did you mean lora",
        "arms.b.learning_rate: Unknown key",
        "The keys are: allow_pickle, base_model, base_url, batch_size",
        "arms.b.lora.rnak: Unknown option 'rnak'. Did you mean rank",
        "arms.b.select_on: It is 'test': it should be 'none', 'holdout'",
        "arms.b.search.lr: It is 0.1. List the values",
        "arms.b.search.seed: A search cannot choose seed",
        "arms.b.plugin: There is no",
        'arms.b.tasks."glue/qqp".epochs: It is -1',
        'arms."c d": probe has no use for epochs',
        "arms.e: ",
    ):
        assert expected in message


@pytest.mark.parametrize(
    ("arms", "expected"),
    [
        ("", "A study needs an arm"),
        ("[arms]\na = 3", "should be a table"),
        ("[arms.a]\nepochs = 1\nsteps = 2", "each set the run's length"),
        ("[arms.a]\nepochs = true", "not a switch"),
        ("[arms.a]\nlr = 1\nsearch.lr = [1, 2]", "given twice"),
        ('[arms.a]\nsearch.select_on = ["none", "half"]', "cannot choose select_on"),
        ("[arms.a]\nseeds = [1]", "belongs at the top"),
        ("[arms.a]\nvalidation = 0", "no rows to compare"),
        ('[arms.a]\nvalidation = "dev.csv"', "There is no"),
        ('[arms.a]\nmethod = "adamw+mezo"', "are both a step"),
        ("[arms.a]\n[arms.A]", "too alike"),
        ('[arms.a]\ninit_from = "nowhere"', "Unknown task 'nowhere'"),
        ('[arms.a]\ninit_from = "rte"\ntasks.rte.init_from = "reviews.jsonl"', "goes in a circle"),
        (f"[arms.a]\nsearch.lr = {[*range(40)]}\nsearch.steps = {[*range(40)]}", "1,600 combinations"),
        ("[arms.a", "cannot be read"),
    ],
)
def test_a_mistake_is_explained(write, arms, expected):
    assert expected in refusal(write(arms))


def test_a_private_arm_cannot_search(write):
    assert "would spend privacy" in refusal(
        write("[arms.a]\nepsilon = 3\nsearch.lr = [0.1, 0.2]", tasks=["rte"])
    )


def test_a_file_saved_by_notepad_reads_the_same(write):
    file = write('[arms."α/β"]\nlr = 0.5')
    (plain,) = read_design(file).cells
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    (saved,) = read_design(file).cells
    assert (saved.arm, saved.candidates) == ("α/β", plain.candidates)


def test_a_newer_format_asks_for_an_upgrade(home):
    (home / "new.toml").write_text("format = 2")
    assert "Upgrade gluetune" in refusal(home / "new.toml")


def test_devices_may_be_numbers_or_names(monkeypatch):
    with pytest.raises(UsageError, match="--devices cuda:99 is not on this machine"):
        parse_devices("cpu,99")
    with pytest.raises(UsageError, match="Give a list"):
        parse_devices("cpu,")
    monkeypatch.setattr("gluetune.core.devices.find_device", str)
    assert (
        parse_devices("0, 1")
        == parse_devices("cuda:0,cuda:1")
        == parse_devices([0, 1])
        == ["cuda:0", "cuda:1"]
    )
    assert parse_devices("cpu,cpu") == ["cpu", "cpu"]


def test_a_shared_teacher_passes_by_the_baseline_and_its_members_models_are_found(write, teacher, tiny, home):
    gluetune.ensemble(teacher(), teacher("roberta"), out=home / "both")
    file = write('[arms]\nfull.method = "full"\ntaught.method = "distill"', train='teacher = ["both"]')
    (plain,), (taught,) = (cell.candidates for cell in cells_of(file).values())
    assert "teacher" not in plain and Path(tiny("roberta")) in input_files([], taught)
    assert tiny("roberta") in gluetune.study(file, prepare=True).prepared
    assert not TrainArguments(teacher="both").automatic


def test_preparing_fetches_the_paraphraser(write, tiny):
    file = write(f'[arms.a]\nmethod = "lm-cppf"\nlm-cppf.paraphraser = "{tiny("t5")}"')
    assert tiny("t5") in gluetune.study(file, prepare=True).prepared
