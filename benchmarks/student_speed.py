"""Compare an exported student's throughput with its teacher's in transformers' `pipeline`.

    python benchmarks/student_speed.py EXPORT

They take turns on SST-2's validation rows, in batches of 32. The export is timed twice: through its model
card's `predict_many`, which sorts the rows by length, and unsorted. The times include tokenisation.
"""

import argparse
from functools import partial
from pathlib import Path

import workloads
from speed import time_interleaved
from workloads import Setting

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
        "The teacher in pipeline": workloads.pipeline_prediction,
        "The export, sorted": partial(workloads.export_prediction, options.export, sort=True),
        "The export, unsorted": partial(workloads.export_prediction, options.export, sort=False),
    }
    halves = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    setting = Setting(options.teacher, dataset.task, "", 32, "cpu")
    measured = time_interleaved(setting, dict.fromkeys(systems.values(), halves), [rows[:32]])
    answers = workloads.export_prediction(options.export, setting)(rows)
    right = sum(answer["prediction"] == row.label for answer, row in zip(answers, rows, strict=True))
    print(f"The export's accuracy: {100 * right / len(rows):.2f}")
    for name, (rate, _) in zip(systems, measured, strict=True):
        print(f"{name}: {rate:,.0f} rows/s, {rate / measured[0].rows_per_second:.1f} times")


if __name__ == "__main__":
    main()
