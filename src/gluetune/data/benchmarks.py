"""Opening a benchmark, from the official files or from the hub."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from gluetune.data import hub, official, treebank
from gluetune.data.dataset import Dataset, Split
from gluetune.data.records import Record, RowProblems, to_examples
from gluetune.errors import UsageError
from gluetune.messages import Notice
from gluetune.tasks.benchmark import Benchmark
from gluetune.tasks.treebank import TREEBANKS

DATA_VARIABLE = "GLUETUNE_DATA"

#: Takes a split's name, and returns its numbered records and the collector of their problems.
_Source = Callable[[str], tuple[Iterator[tuple[int, Record]], RowProblems]]

# The official files have no index to match the hub's `idx`, which for MRPC counts the rows of the file
# that train and dev were cut from.
_NUMBERED_BY_POSITION = ("glue/mrpc", "glue/qqp")

_LACKING_ON_THE_HUB = {"glue/ax": "labels or categories", "superglue/axb": "categories"}

_USE_THE_HUB = f"or leave --data-dir and {DATA_VARIABLE} unset to download the data"


def open_benchmark(benchmark: Benchmark, data_dir: Path | None = None) -> Dataset:
    """Open a benchmark from `data_dir`, or else from the folder in GLUETUNE_DATA, or else from the hub."""
    folder = data_dir or os.environ.get(DATA_VARIABLE)
    if benchmark.name in TREEBANKS:
        return treebank.open_treebank(benchmark, Path(folder) if folder else None)
    notices: list[Notice] = []
    if folder:
        source = _folder_source(benchmark, Path(folder), "--data-dir" if data_dir else DATA_VARIABLE)
    else:
        source = _hub_source(benchmark)
        if lacking := _LACKING_ON_THE_HUB.get(benchmark.name):
            message = f"The hub's copy of {benchmark.name} has no {lacking}."
            notices.append(Notice("no_categories", f"{message} Give the official files with --data-dir."))
    readers = {name: partial(_read_split, benchmark, name, source, notices) for name in benchmark.sizes}
    return Dataset(benchmark.task, readers, benchmark.scored, notices)


def _read_split(benchmark: Benchmark, name: str, source: _Source, notices: list[Notice]) -> Split:
    """Read one split, and add to `notices` any warnings about malformed or extra rows."""
    records, problems = source(name)
    examples = to_examples(benchmark.task, records, problems, need_labels=not name.startswith("test"))
    notices += problems.notices()
    official_size = benchmark.sizes[name]
    if len(examples) > official_size:
        message = (
            f"The {name} split of {benchmark.name} has {len(examples):,} rows, but the official one has "
            f"{official_size:,}. Its scores are not comparable with published ones."
        )
        notices.append(Notice("extra_rows", message))
    return Split(name, examples, official_size)


def _folder_source(benchmark: Benchmark, data_dir: Path, option: str) -> _Source:
    """Return a reader of the official files under `data_dir`. `option` is where the user named it."""
    data_dir = data_dir.expanduser()
    folder = data_dir / benchmark.folder
    if not folder.is_dir():
        problem = f"has no folder {benchmark.folder}" if data_dir.is_dir() else "is not a folder"
        raise UsageError(
            "missing_data",
            f"{data_dir} (from {option}) {problem}. Name the folder that holds {benchmark.folder} in the "
            f"official layout, {_USE_THE_HUB}.",
        )

    def source(split: str) -> tuple[Iterator[tuple[int, Record]], RowProblems]:
        path = official.locate(benchmark, folder, split)
        if not path.exists():
            raise UsageError(
                "missing_data",
                f"The {split} split of {benchmark.name} needs {path}, which does not exist. "
                f"Put the official file there, {_USE_THE_HUB}.",
            )
        problems = RowProblems(str(path), "line")
        return official.read(benchmark, path, problems), problems

    return source


def _hub_source(benchmark: Benchmark) -> _Source:
    """Return a reader that downloads each split's Parquet files from the hub."""
    address = f"hf://{benchmark.hub_repo}/{benchmark.hub_config}"
    fetchers = hub.parquet_files(benchmark.hub_repo, benchmark.hub_config)

    def source(split: str) -> tuple[Iterator[tuple[int, Record]], RowProblems]:
        if split not in fetchers:
            raise UsageError(
                "missing_data",
                f"{address} has no files for the {split} split. Give the official files with --data-dir.",
            )
        rows = hub.read_rows(fetchers[split]())
        if benchmark.name in _NUMBERED_BY_POSITION:
            rows = ({**row, "idx": position} for position, row in enumerate(rows))
        return enumerate(rows, start=1), RowProblems(f"{address} ({split})", "row")

    return source
