import json
import math
from dataclasses import replace

import pytest

from gluetune.analysis.scoring import score_result
from gluetune.data.dataset import Split
from gluetune.errors import UsageError
from gluetune.runs.predictions import read_predictions, write_predictions
from gluetune.tasks.task import Example, Prediction
from tests.analysis.made_up import benchmark_split, noisy_predictions, split_of, table_task, task_named

GROUPED = [task_named(f"superglue/{name}") for name in ("multirc", "record", "axg")]


@pytest.mark.parametrize("task", [*GROUPED, table_task("number"), table_task("multilabel", "abc")])
def test_a_score_can_be_made_again_from_the_file(task, tmp_path):
    path, split = tmp_path / "predictions" / "validation.jsonl", benchmark_split(task)
    labels = noisy_predictions(task, split)
    written = [Prediction(label) for label in labels]
    write_predictions(path, split, written)
    examples, predictions = read_predictions(path)
    assert predictions == written
    again = replace(split, examples=examples)
    assert score_result(task, [(again, labels)]) == score_result(task, [(split, labels)])


def test_a_line_keeps_names_that_look_like_numbers(tmp_path):
    path, prediction = tmp_path / "p.jsonl", Prediction("1", 0.75, {"0": 0.25, "1": 0.75})
    write_predictions(path, split_of(["0"]), [prediction])
    assert json.loads(path.read_text()) == {
        "id": "0",
        "prediction": "1",
        "confidence": 0.75,
        "probabilities": {"0": 0.25, "1": 0.75},
        "label": "0",
        "fields": {"text": "text 0"},
    }
    examples, predictions = read_predictions(path)
    assert (examples[0].label, predictions) == ("0", [prediction])


def rows_with_text(path, split, predictions):
    write_predictions(path, split, predictions)
    return {int(row.id): row.fields["text"] for row in read_predictions(path)[0] if row.fields}


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("a", Prediction("a", 1.0), lambda size: Prediction("b", size)),
        ("a", Prediction("a"), lambda size: Prediction("b", None, {"a": 1 - size, "b": size})),
        (("a", "b"), Prediction(("b", "a"), 1.0), lambda size: Prediction(("a",), size)),
        (("Ada", "Lovelace"), Prediction("Lovelace", 1.0), lambda size: Prediction("Babbage", size)),
        (2.0, Prediction(2.0), lambda size: Prediction(2 - size)),
    ],
    ids=["class", "probabilities alone", "multilabel", "entity", "number"],
)
def test_only_the_worst_errors_keep_their_text(gold, right, wrong, tmp_path):
    predictions = [right] * 20 + [wrong(row / 100) for row in range(20, 100)]
    kept = rows_with_text(tmp_path / "p.jsonl", split_of([gold] * 100), predictions)
    assert kept == {row: f"text {row}" for row in range(50, 100)}


def test_kept_text_is_short_and_readable(tmp_path):
    split = Split("validation", [Example("0", {"text": "\ud83d" + "é" * 10_000}, "a")], 1)
    assert rows_with_text(tmp_path / "p.jsonl", split, [Prediction("b")]) == {0: "?" + "é" * 398 + "…"}


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "p.jsonl"
    path.write_text("old")
    with pytest.raises(ValueError, match="JSON"):
        write_predictions(path, split_of([1.0, 2.0]), [Prediction(1.0), Prediction(math.nan)])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        (b"", "empty"),
        (b'{"id": "0", "prediction": "a"}\n{"id": "1", "predi', "line 2 has no valid JSON"),
        (b"\xff\xfe\n", "line 1 has no valid JSON"),
        (b'{"id": "0"}\n', "line 1 has no valid prediction"),
        (b'{"id": "0", "prediction": NaN}\n', "line 1 has no valid prediction"),
        (b'{"id": "0", "prediction": "a"}\n' * 2, "line 2 repeats"),
    ],
)
def test_damage_is_named(content, cause, tmp_path):
    path = tmp_path / "p.jsonl"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UsageError, match=cause) as refusal:
        read_predictions(path)
    assert refusal.value.code == "damaged_run"
