"""Which file of a folder is which split."""

import re
from pathlib import Path

from gluetune.data.tables.reading import SUFFIXES
from gluetune.errors import UsageError

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "val", "valid", "dev"},
    "test": {"test", "testing"},
}


def usual_name(split: str) -> str:
    """`dev` is `validation`."""
    return next((name for name, words in _SPLIT_WORDS.items() if split in words), split)


def split_files(folder: Path) -> dict[str, list[Path]]:
    """`train.csv`, `reviews_dev.xlsx`, or the shards `test-00000-of-00002.parquet` and so on."""
    # Excel keeps a lock file, `~$train.xlsx`, beside an open workbook.
    tables = sorted(
        path for path in folder.iterdir() if path.suffix.casefold() in SUFFIXES and path.name[0] not in ".~"
    )
    found = {}
    for split, words in _SPLIT_WORDS.items():
        exact = [path for path in tables if path.stem.casefold() in words]
        files = exact or [path for path in tables if words & set(re.split(r"[\W_]+", path.stem.casefold()))]
        if len({re.sub(r"-\d+-of-\d+", "", path.name) for path in files}) > 1:
            raise UsageError(
                "ambiguous_split",
                f"{folder} has several {split} files: {', '.join(path.name for path in files)}. "
                "Keep one, or give its path in place of the folder.",
            )
        if files:
            found[split] = files
    if not found:
        remedy = f"give one file, such as {tables[0]}" if tables else "give the path of one table"
        raise UsageError(
            "no_splits",
            f"{folder} has no train, validation or test file. Add train.csv or the like, or {remedy}.",
        )
    return found
