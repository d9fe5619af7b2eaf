"""An exported student beside its teacher in `pipeline`: python benchmarks/student_speed.py EXPORT

They take turns on SST-2's validation rows, in batches of 32. The export gets them through its card's
`predict_many`, which sorts them by length, and then in their own order. Tokenising is included.
"""

import argparse
from functools import partial
from pathlib import Path

import contenders
from contenders import Setting
from speed import race

from gluetune.data.sources import open_dataset

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="a folder that `gluetune export --format onnx` wrote")
    parser.add_argument("--teacher", default=TEACHER)
    options = parser.parse_args()
    dataset = open_dataset("glue/sst2")
    rows = dataset.split("validation").examples
    systems = {
        "The teacher in pipeline": contenders.pipeline_prediction,
        "The export, sorted": partial(contenders.export_prediction, options.export, sort=True),
        "The export, unsorted": partial(contenders.export_prediction, options.export, sort=False),
    }
    halves = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    setting = Setting(options.teacher, dataset.task, "", 32, "cpu")
    measured = race(setting, dict.fromkeys(systems.values(), halves), [rows[:32]])
    answers = contenders.export_prediction(options.export, setting)(rows)
    right = sum(own["prediction"] == row.label for own, row in zip(answers, rows, strict=True))
    print(f"The export's accuracy: {100 * right / len(rows):.2f}")
    for name, (rate, _) in zip(systems, measured, strict=True):
        print(f"{name}: {rate:,.0f} rows/s, {rate / measured[0].rows_per_second:.1f} times")


if __name__ == "__main__":
    main()
