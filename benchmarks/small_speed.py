"""Compare a small model's prediction throughput with a transformer's, both in gluetune.

    python benchmarks/small_speed.py [MODEL...]

Both are untrained, which does not affect speed. They take turns on SST-2's validation rows, and the times
include tokenisation.
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from speed import time_interleaved
from workloads import BatchFn, Setting

import gluetune
from gluetune.data.sources import open_dataset
from gluetune.pipeline.opening import open_model
from gluetune.recipes.arguments import Runtime


def prediction(run: Path, setting: Setting) -> BatchFn:
    return open_model(run, Runtime(), {}).predictor(setting.task)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["FacebookAI/roberta-base", "cnn"])
    models = parser.parse_args().models
    dataset = open_dataset("glue/sst2")
    rows = dataset.split("validation").examples
    with TemporaryDirectory() as folder:
        untrained = partial(gluetune.train, "glue/sst2", method="full", steps=0, validation=0, limit=32)
        runs = [untrained(model=model, out=Path(folder, str(at))).path for at, model in enumerate(models)]
        entries = {partial(prediction, run): [rows] * 2 for run in runs}
        measured = time_interleaved(Setting("", dataset.task, "", 32, None), entries, [rows[:200]])
    for model, (rate, _) in zip(models, measured, strict=True):
        print(f"{model}: {rate:,.0f} rows/s, {rate / measured[0].rows_per_second:.1f} times")


if __name__ == "__main__":
    main()
