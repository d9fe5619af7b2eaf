"""An export that the release wrote still answers, and is still known as an export."""

import pytest

import gluetune
from tests.released import observing
from tests.released.expecting import assert_holds, expected


@pytest.fixture(params=expected("exports"))
def name(request, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    if request.param.startswith("onnx"):
        pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    return request.param


def test_an_export_gives_its_stored_answers(stored, name):
    answers = observing.export_answers(stored / "exports" / name, stored / "tables/reviews-new.csv")
    assert_holds(answers, expected("exports")[name]["answers"], 5e-2 if name == "onnx-int8" else 2e-4)


def test_an_export_is_replaced_only_with_overwrite(changeable, name):
    folder, table = changeable / "exports" / name, changeable / "tables/reviews-new.csv"
    # The export was made from `lora`, so another run's answers show that it was replaced.
    run = "full" if name == "transformers" else "swem"
    options = expected("exports")[name]["options"] | {"out": folder, "task": table}
    (folder / "notes.txt").write_text("The user put this here.")
    with pytest.raises(gluetune.UsageError, match="--overwrite"):
        gluetune.export(changeable / "runs" / run, **options)
    gluetune.export(changeable / "runs" / run, overwrite=True, **options)
    assert (folder / "notes.txt").exists()
    (asked,) = expected("runs")[run]["asked"]
    assert_holds(
        observing.export_answers(folder, table), asked["answers"], 0.3 if name == "onnx-int8" else 2e-4
    )
