import json
from collections import Counter
from itertools import cycle

import pytest
import torch

import gluetune
from gluetune.cli import run as run_command
from gluetune.core.forward import Clock
from gluetune.methods.basic import MixtureOptions
from gluetune.methods.basic.samplers import mixture
from gluetune.runs.folder import RunFolder
from gluetune.tasks.task import Example
from tests.support import runs
from tests.support.tiny import BAD, GOOD, SEPARABLE, UNSEEN

GRADES = dict(zip([*GOOD, *BAD], cycle(["A", "B", "Maybe"])))
ROWS = [
    Example(f"{task}{row}", {}, task=task) for task, size in (("a", 90), ("b", 10)) for row in range(size)
]


@pytest.fixture
def grades(tmp_path):
    """Another task on the same texts, with three classes."""
    (folder := tmp_path / "grades").mkdir()
    rows = [{"text": row["text"], "label": GRADES[row["text"].split()[-1]]} for row in SEPARABLE]
    for split, texts in (("train", SEPARABLE), ("validation", UNSEEN)):
        graded = (row | {"text": text["text"]} for row, text in zip(rows, texts, strict=True))
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in graded))
    return folder


def fed(steps=600, **options):
    feed = mixture(MixtureOptions(**options), ROWS, 4, seed=0)
    return [feed(Clock(step, steps)) for step in range(steps)]


@pytest.mark.parametrize("batches", ["single", "several", "mixed"])
@pytest.mark.parametrize(
    ("options", "share"),
    [({}, 0.9), ({"sampling": "even"}, 0.5), ({"sampling": "temperature"}, 0.75), ({"cap": 30}, 0.75)],
)
def test_tasks_are_drawn_by_size_evenly_or_by_temperature(batches, options, share):
    steps = fed(batches=batches, **options)
    assert Counter(row.task for rows in steps for row in rows)["a"] / 2400 == pytest.approx(share, abs=0.05)
    assert max(len({row.task for row in rows}) for rows in steps) == (1 if batches == "single" else 2)


def test_each_task_repeats_no_row_before_it_has_shown_them_all():
    small = [row.id for rows in fed(batches="mixed") for row in rows if row.task == "b"]
    assert len(set(small[:10])) == len(set(small[10:20])) == 10 and small[:10] != small[10:20]


@pytest.mark.parametrize(("family", "steps"), [("gpt2", 40), ("t5", 120)])
def test_one_model_learns_each_task_and_answers_as_any(train, reviews, grades, family, steps):
    run = train((reviews, grades), family, steps=steps, batch_size=8, lr=1e-2)
    assert [(each.task, each.score) for each in (run, *run.further_tasks)] == [
        ("reviews", 100),
        ("grades", 100),
    ]
    assert [each.read().protocol.joint_with for each in RunFolder(run.path).by_task()] == [
        ["grades"],
        ["reviews"],
    ]
    assert gluetune.evaluate(run, grades).score == 100
    assert gluetune.load(run, task="grades").predict("very fine fine")[0].prediction == "B"
    assert gluetune.predict(run, [{"text": "bad bad"}], as_task="reviews").rows[0]["prediction"] == "terrible"
    with pytest.raises(gluetune.UsageError, match="--as-task"):
        gluetune.predict(run, [{"text": "bad bad"}])


def test_a_term_reads_each_batch_through_its_own_tasks_readout(train, reviews, grades):
    given = {"method": "smart", "options": {"mixture.batches": "mixed"}, "batch_size": 8}
    before, after = (runs.weights(train((reviews, grades), steps=n, out=str(n), **given)) for n in (0, 2))
    for name in ("readout.layer.weight", "readout:grades.layer.weight"):
        assert not after[name].equal(before[name])


def test_a_warning_names_its_task(tiny, reviews, grades, tmp_path, capsys):
    flags = ["--model", tiny("bert"), "--steps", 0, "--out", tmp_path / "run"]
    assert run_command(list(map(str, ["train", reviews, grades, *flags]))) == 0
    assert "grades: " in capsys.readouterr().err


def test_benchmarks_and_a_table_resume_exactly_and_export_one_by_one(train, reviews, made_up_data, tmp_path):
    tasks, options = (
        ("glue/mnli", "stsb", reviews),
        {"data_dir": made_up_data, "steps": 6, "text": "text", "select_on": "validation"},
    )
    unbroken = train(tasks, out="unbroken", **options)
    with runs.after_step(4, runs.crash), pytest.raises(runs.Crash):
        train(tasks, checkpoint_every=1, **options)
    run = train(tasks, resume=True, **options)
    runs.assert_same_weights(run, unbroken)
    assert gluetune.evaluate(run, "stsb", data_dir=made_up_data).score == pytest.approx(
        run.further_tasks[0].score
    )
    assert gluetune.export(run, task="reviews", format="transformers", out=tmp_path / "out").agreement == 100
    assert "glue/stsb" in gluetune.report(run, task="stsb").read_text()
    with pytest.raises(gluetune.UsageError, match="--task"):
        gluetune.export(run, format="transformers", out=tmp_path / "other")


def test_a_warm_start_takes_the_head_of_its_own_task(train, reviews, grades):
    joint = train((reviews, grades), out="joint")
    alone = train(grades, init_from=joint, lr=0)
    torch.testing.assert_close(
        runs.weights(alone)["readout.layer.weight"], runs.weights(joint)["readout:grades.layer.weight"]
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"method": "probe"}, "one head"),
        ({"epsilon": 1, "classes": "great,terrible"}, "one data set|both a feed"),
    ],
)
def test_what_needs_one_task_is_refused(train, reviews, grades, options, reason):
    with pytest.raises(gluetune.UsageError, match=reason):
        train((reviews, grades), **options)
    with pytest.raises(gluetune.UsageError, match="Two of the tasks"):
        train((reviews, reviews))


def test_half_of_the_validation_rows_select_and_the_rest_are_scored(train):
    run = train(select_on="half")
    assert (run.n, run.partial, run.protocol.selected_on) == (4, True, "half")
