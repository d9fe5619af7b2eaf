"""An exported student beside its teacher in `pipeline`: python benchmarks/student_speed.py EXPORT

They take turns on SST-2's validation rows, in batches of 32. The export gets them sorted by length, as
`gluetune predict` sorts its own, and then in their own order. Tokenising is included.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import contenders
from contenders import Setting, Turn
from speed import race

from gluetune.data.sources import open_dataset
from gluetune.tasks.task import Example

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def exported(folder: Path, setting: Setting, *, sort: bool) -> Turn:
    """By the example in the export's own card."""
    source = (folder / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(source.replace("Path('.')", f"Path({str(folder)!r})"), example := {"__name__": "example"})

    def turn(rows: Sequence[Example]) -> None:
        (texts,) = contenders.texts(setting.task, rows)
        texts = sorted(texts, key=len) if sort else texts
        for start in range(0, len(texts), setting.batch_size):
            example["predict"](texts[start : start + setting.batch_size])

    return turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="a folder that `gluetune export --format onnx` wrote")
    parser.add_argument("--teacher", default=TEACHER)
    options = parser.parse_args()
    dataset = open_dataset("glue/sst2")
    rows = dataset.split("validation").examples
    systems = {
        "The teacher in pipeline": contenders.pipeline_prediction,
        "The export, sorted": partial(exported, options.export, sort=True),
        "The export, unsorted": partial(exported, options.export, sort=False),
    }
    halves = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    setting = Setting(options.teacher, dataset.task, "", 32, "cpu")
    measured = race(setting, dict.fromkeys(systems.values(), halves), [rows[:32]])
    for name, (rate, _) in zip(systems, measured, strict=True):
        print(f"{name}: {rate:,.0f} rows/s, {rate / measured[0].rows_per_second:.1f} times")


if __name__ == "__main__":
    main()
