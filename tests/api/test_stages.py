"""Earlier stages: what is reused, what is refused, and what the cache holds."""

import shutil
import signal
import threading
from functools import partial
from pathlib import Path

import pytest
from torch.testing import assert_close

import gluetune
from gluetune.cli import run as run_command
from gluetune.errors import Interrupted
from gluetune.messages import log
from gluetune.pipeline import cache
from gluetune.pipeline.cache import cached_result
from gluetune.pipeline.destination import Destination
from gluetune.runs.folder import RunFolder
from gluetune.studies.design import read_design
from tests.support import runs
from tests.support.staged import write_task
from tests.support.tiny import SEPARABLE

OPTIONS = {
    "spot": {"length": 3},
    "attempt": {"length": 3},
    "mpt": {"length": 3},
    "pemt": {"rank": 2, "description": "a film"},
    "mixda": {},
}
PRIVATE = {"epsilon": 3, "classes": "great,terrible"}


@pytest.fixture
def meals(tmp_path):
    return write_task(tmp_path, "meals")


@pytest.fixture
def staged(train, meals):
    def run(method="spot", settings=None, **given):
        name = method.rpartition("+")[2]
        usual = {"source": meals, "steps": 2, "overwrite": not given.get("resume")}
        return train(method=method, options={name: OPTIONS[name] | (settings or {})}, **usual | given)

    return run


@pytest.fixture
def started(monkeypatch):
    """The names of the stages' folders, as each is started or resumed."""
    names, opened = [], Destination.open

    def counted(destination, *arguments):
        if destination.out and Path(destination.out).parent == cache.stages_folder():
            names.append(destination.out.name.rpartition("-")[0])
        return opened(destination, *arguments)

    monkeypatch.setattr(Destination, "open", counted)
    return names


def cached():
    return [RunFolder(Path(each.run)) for each in gluetune.cache().stages]


def test_sources_are_shared_by_methods_seeds_and_rates(staged, started, tmp_path):
    staged = partial(staged, source=write_task(tmp_path / "worded", "meals", labels=("Yes", "No")))
    staged("spot")
    staged("attempt", seed=1, lr=0.5, data_seed=3, batch_size=2)
    staged("mpt", {"source_steps": 2}, seed=2, steps=3)
    staged("mezo+spot", {"source_steps": 2}, seed=2, lr=1e-3)
    assert started[:2] == ["prompt-tuning-on-meals", "mpt-source-on-meals"]
    assert len(started) == 3  # mezo answers in words, and a prompt for a head is another prompt.


def test_whatever_a_stage_learns_from_is_in_its_key(staged, started, meals, tiny):
    staged()
    staged(settings={"length": 4})
    staged(settings={"source_seed": 1})
    staged(model=tiny("bert", initializer_range=0.2))
    rows = meals / "train.jsonl"
    rows.write_text(rows.read_text().replace("film", "lovely film"))
    staged()
    assert len(started) == len(cached()) == 5
    staged(source=shutil.copytree(meals, meals.parent / "elsewhere" / "meals"))
    assert len(started) == 5


def test_a_plug_ins_stage_is_trained_again_when_its_code_changes(
    train, meals, started, tmp_path, monkeypatch
):
    monkeypatch.setattr("gluetune.methods.registry._added", {})
    plugin = tmp_path / "mine.py"
    code = """
from gluetune.extend import Spec, register
from gluetune.recipes.stages import Stage, Start
usual = dict(slot="part", build="gluetune.methods.basic.full:Full", has={"trains"})
def stages(options, lab):
    return Start(lab.train([Stage("first", lab.given)]), ["mine"])
register(Spec(name="first", **usual))
register(Spec(name="second", stages=stages, **usual))
"""
    for text in (code, code, code + "# Changed."):
        plugin.write_text(text)
        assert train(method="second", source=meals, plugin=plugin, overwrite=True).protocol.sources == [
            "mine"
        ]
    assert started == ["first-on-meals"] * 2


@pytest.mark.parametrize(
    ("settings", "steps", "rows"),
    [({}, 2, 5), ({"source_steps": 3, "source_limit": 6}, 3, 6), ({"source_epochs": 4}, 4, 5)],
)
def test_steps_and_limit_cap_a_stage_that_has_none_of_its_own(staged, settings, steps, rows):
    staged(settings=settings, limit=5)
    (record,) = (folder.read() for folder in cached())
    assert (record.recipe["steps"], record.data["train"].n) == (steps, rows)


def test_an_interrupted_stage_resumes_and_a_finished_one_is_not_redone(
    staged, started, monkeypatch, tmp_path
):
    given = {"method": "mpt", "settings": {"source_steps": 4}}

    def stop_the_second_stage(model):
        if "mpt-source" in model.parts:
            signal.raise_signal(signal.SIGINT)

    with runs.after_step(2, stop_the_second_stage), pytest.raises(Interrupted, match="Repeat the command,"):
        staged(**given)
    assert sorted(each.status for each in gluetune.cache().stages) == ["finished", "unfinished"]
    with runs.after_step(1, lambda model: "mpt" in model.parts or runs.crash(model)):
        resumed = staged(**given)
    assert started == ["prompt-tuning-on-meals", "mpt-source-on-meals", "mpt-source-on-meals"]
    monkeypatch.setenv("GLUETUNE_HOME", str(tmp_path / "other"))
    runs.assert_same_weights(resumed, staged(out="unbroken", **given))


@pytest.mark.parametrize("lost", ["run.json", "weights.safetensors"])
def test_a_damaged_stage_is_trained_again(staged, started, lost):
    first = staged(out="first")
    (cached()[0].path / lost).write_text("")
    assert gluetune.cache().stages[0].status == "damaged"
    runs.assert_same_weights(staged(), first)
    assert len(started) == 2


def test_a_stage_that_another_process_is_training_is_awaited(staged, started, tmp_path):
    staged()
    (folder,) = cached()
    folder.path.rename(tmp_path / "aside")
    holding, waiting = threading.Event(), threading.Event()

    def finish_it():
        with cache.locked(folder):
            holding.set()
            waiting.wait(60)
            (tmp_path / "aside").rename(folder.path)

    def notice(record):
        if record.msg.startswith("Waiting"):
            waiting.set()
        return True

    other = threading.Thread(target=finish_it)
    other.start()
    holding.wait()
    log.addFilter(notice)
    try:
        staged()
    finally:
        log.removeFilter(notice)
        other.join()
    assert waiting.is_set() and len(started) == 1


@pytest.mark.parametrize("method", OPTIONS)
def test_the_run_stands_alone_and_weighs_its_sources(staged, meals, tmp_path, method):
    twin = write_task(tmp_path / "other", "meals", ("good", "dull"))
    run = staged(method, source=[meals, twin, meals])
    gluetune.cache(clear=True)
    shutil.rmtree(meals)
    predictions = gluetune.load(run.path).predict([row["text"] for row in SEPARABLE])
    assert_close(runs.probabilities(predictions), runs.saved_probabilities(run))
    weights = runs.record(run)["findings"]["source_weights"]
    assert list(weights) == run.protocol.sources == ["meals", "meals (2)"]
    assert min(weights.values()) > 0 and sum(weights.values()) < 1.001


def test_the_report_shows_the_weights(staged):
    page = gluetune.report(staged("attempt")).read_text()
    assert 'id="sources"' in page and "It first learned from <bdi>meals</bdi>" in page


@pytest.mark.parametrize("method", ["attempt", "pemt"])
def test_a_warm_start_goes_on_without_stages(staged, train, meals, started, method):
    first = staged(method, {"description": None} if method == "pemt" else {}, out="first")
    gluetune.cache(clear=True)
    second = train(meals, method=None, init_from=first, steps=0)
    assert second.protocol.sources == ["meals"] and len(started) == 1
    before, after = runs.weights(first), runs.weights(second)
    assert all(after[name].equal(before[name]) for name in before if name.startswith(method))


def test_the_papers_sources_are_the_default_and_the_plan_comes_first(staged, made_up_data, capsys):
    run = staged("attempt", task="glue/sst2", source=None, data_dir=made_up_data, steps=1)
    assert run.protocol.sources == ["glue/mnli", "glue/qnli", "glue/qqp", "superglue/record"]
    capsys.readouterr()
    assert staged(settings={"source_steps": 20}, source=None, data_dir=made_up_data).protocol.sources == [
        "glue/mnli"
    ]
    said = capsys.readouterr().err
    assert said.index("1 stage(s), about ") < said.index("1. prompt-tuning on glue/mnli: 20 steps")
    assert said.index("1. prompt-tuning on") < said.index("prompt-tuning+head on")


def test_no_source_learns_the_scored_rows(staged, tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("text,label\n" + "".join(f"film {n} was good,{'ab'[n % 2]}\n" for n in range(40)))
    for method in ("spot", "mixda"):
        staged(method, task=table, source=table, validation=0.5, data_seed=5)
    assert all(0 < folder.read().data["train"].n <= 20 for folder in cached())


def test_mixda_reads_both_corpora_without_labels(staged, tmp_path):
    (tmp_path / "domain.txt").write_text("a good meal, a fine trip\n\nthe book was dull\n")
    (tmp_path / "general.txt").write_text("This is a film\n")
    run = staged("mixda", source=tmp_path / "domain.txt", out="own")
    other = staged("mixda", {"general": tmp_path / "general.txt"}, source=tmp_path / "domain.txt")
    assert run.protocol.sources == ["domain"] and [each.read().data["train"].n for each in cached()] == [2, 2]
    name = "mixda.mixtures.main_0_ffn_out.domains.0.up.weight"
    assert not runs.weights(run)[name].equal(runs.weights(other)[name])


@pytest.mark.parametrize(
    ("method", "source", "message"),
    [
        ("attempt", {"family": "roberta"}, "another backbone.*bert.*32 wide.*roberta"),
        ("attempt", {"options": {"prompt-tuning": {"length": 5}}}, "prompt length 5, and this run has 3"),
        ("spot", {"method": "lora", "options": {}}, "a run of lora.*learns from prompt-tuning"),
        ("pemt", {}, "learns from pemt-source"),
        ("pemt", {"method": "pemt-source", "options": {}}, "rank 64, and this run has 2"),
        ("mixda", {}, "learns from mixda-domain"),
        ("spot", {}, "already trained.*spot.retrieval"),
        ("mpt", {"method": "prompt-tuning+prompted"}, "readout"),
    ],
)
def test_a_source_run_that_does_not_fit_is_refused_before_any_stage(
    staged, train, meals, started, method, source, message
):
    usual = {"method": "prompt-tuning", "options": {"prompt-tuning": {"length": 3}}}
    run = train(out="source", steps=0, **usual | source)
    with pytest.raises(gluetune.UsageError, match=f"--source {run.path}.*{message}"):
        staged(method, source=[meals, run.path])
    assert not started


def test_a_source_of_another_width_or_on_changed_blocks_is_refused(staged, train, tiny):
    prompt = {"method": "prompt-tuning", "options": {"prompt-tuning": {"length": 3}}}
    narrow = train(model=tiny("bert", hidden_size=16), out="narrow", **prompt)
    changed = train(init_from=train(out="full"), out="changed", **prompt)
    for source, message in ((narrow, "32 wide"), (changed, "changed the blocks")):
        with pytest.raises(gluetune.UsageError, match=message):
            staged(source=source.path)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"settings": {"length": 300}}, "no room for the text.*spot.length"),
        ({"settings": {"length": 14}, "max_length": 16}, "no room for the text"),
        ({"method": "pemt", "settings": {"description": "film " * 300}}, "pemt.description"),
        ({"method": "pemt", "settings": {"source_descriptions": "a|b"}}, "2 sentence"),
        ({"method": "mixda", "settings": {"layers": "0,2"}}, "names block 2"),
        ({"method": "mixda", "settings": {"general": "absent.txt"}}, "no file absent.txt"),
        ({"method": "spot+mixda"}, "each have earlier stages"),
        ({"settings": {"sources": ["a"]}}, "Name its sources with --source"),
        ({"settings": {"source_steps": 1, "source_epochs": 1}}, "Give one"),
        ({"method": "prompted+spot", "settings": {"source_steps": 20}, "steps": None}, "on meals.*rename"),
        ({"source": "glue/mnlii"}, "Did you mean glue/mnli"),
        ({"settings": {"source_steps": 10**5}, "steps": None, "time_limit": 1}, "over half of --time-limit"),
    ],
)
def test_mistakes_come_before_any_stage(staged, started, given, message):
    with pytest.raises(gluetune.UsageError, match=message):
        staged(**given)
    assert not started


def test_a_warm_start_from_another_method_is_refused(staged, train):
    with pytest.raises(gluetune.UsageError, match="Drop --init-from"):
        staged(source=None, init_from=train(out="full"))


@pytest.mark.parametrize("secret", [PRIVATE, {"simulate_clients": 2}], ids=["private", "federated"])
def test_no_stage_reads_rows_that_are_secret(staged, train, reviews, started, secret):
    saw_them = train(method="prompt-tuning", options={"prompt-tuning": {"length": 3}}, out="saw", limit=6)
    for given in (
        {"settings": {"retrieval": "average"}},
        {"method": "mixda", "source": None},
        {"method": "mixda", "settings": {"general": reviews}},
        {"source": reviews / "train.jsonl"},
        {"source": saw_them.path},
    ):
        with pytest.raises(gluetune.UsageError) as refusal:
            staged(**given, **secret)
        assert refusal.value.code == "not_private"
    assert not started


@pytest.mark.parametrize("method", ["attempt", "mixda"])
def test_public_sources_serve_a_private_run(staged, method):
    run = staged(method, **PRIVATE)
    assert run.privacy and run.protocol.sources == ["meals"] and not runs.record(run)["findings"]


def test_public_sources_serve_simulated_clients(staged):
    assert staged("attempt", simulate_clients=2).federation.rounds == 1


def test_clearing_spares_ledgers_and_a_stage_in_training(staged, cli, home, capsys):
    staged("mpt", **PRIVATE)
    ledgers = {path: path.read_bytes() for path in (home / "ledgers").rglob("*") if path.is_file()}
    status, listed = cli("cache")
    assert status == 0 and [each["method"] for each in listed["stages"]] == [
        "mpt-source+head",
        "prompt-tuning+head",
    ]
    busy, _ = cached()
    with cache.locked(busy):
        assert [each["removed"] for each in cli("cache", "--clear")[1]["stages"]] == [False, True]
    for command, text in (
        (["cache"], "finished"),
        (["cache", "--clear"], "Removed 1"),
        (["cache"], "no stages"),
    ):
        assert run_command(command) == 0 and text in capsys.readouterr().out
    assert ledgers and all(path.read_bytes() == content for path, content in ledgers.items())


def test_cached_results_are_listed_and_cleared(capsys):
    cached_result("answers", 0, lambda: "old")
    for command, text in (
        (["cache"], "Keeping 1 other result"),
        (["cache", "--clear"], "Removed 1 other result"),
    ):
        assert run_command(command) == 0 and text in capsys.readouterr().out
    assert cached_result("answers", 0, lambda: "new") == "new"


def test_a_cache_that_cannot_be_written_is_named(staged, home):
    (home / "cache").write_text("")
    with pytest.raises(gluetune.UsageError, match="GLUETUNE_HOME"):
        staged()


def test_the_papers_study_is_sound():
    design = read_design(Path(__file__).parents[2] / "examples/studies/transfer-t5.toml")
    assert len(design.cells) == 11 * 9
