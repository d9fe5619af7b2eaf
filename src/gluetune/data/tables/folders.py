"""Finding the train, validation and test splits among a folder's files and subfolders."""

import re
from pathlib import Path

from gluetune.data.tables.class_folders import ClassFolders, visible
from gluetune.data.tables.formats import fasttext
from gluetune.data.tables.parallel_files import LABEL_WORDS, TEXT_WORDS, ParallelFiles, is_plain, name_words
from gluetune.data.tables.reading import SUFFIXES
from gluetune.errors import UsageError

#: The name of the only split of a source that has no others.
ALL = "all"
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "val", "valid", "dev"},
    "test": {"test", "testing"},
}
#: Besides those of tables, the suffixes of `cooking.train`, `train.text` and `train.labels`.
_PLAIN_SUFFIXES = {f".{word}" for word in LABEL_WORDS.union(TEXT_WORDS, *_SPLIT_WORDS.values())}

#: What holds some rows of a split: a table's file, or several files that make one table.
Part = Path | ClassFolders | ParallelFiles


def usual_name(split: str) -> str:
    """Return gluetune's name for a split, such as `validation` for `dev`. Unknown names stay as they are."""
    return next((name for name, words in _SPLIT_WORDS.items() if split in words), split)


def split_files(folder: Path) -> dict[str, list[Path]]:
    """Return, for each split of a folder, all the files that loading it would read."""
    return {
        split: [file for part in parts for file in ([part] if isinstance(part, Path) else part.files)]
        for split, parts in split_parts(folder).items()
    }


def split_parts(folder: Path) -> dict[str, list[Part]]:
    """Return the files of each split in a folder, and refuse a folder that has none.

    The first layout that fits is used: files named after splits, subfolders named after splits, or the whole
    folder as one split.
    """
    entries = visible(folder)
    tables, candidates = _tables(entries), _candidates(entries)
    found = (
        _in_files(folder, tables, candidates)
        or _in_files(folder, candidates, candidates)
        or _in_subfolders(folder, [path for path in entries if path.is_dir()])
        or ({ALL: parts} if (parts := _single_split(folder, is_split=False)) else {})
    )
    if not found:
        remedy = f"give one file, such as {tables[0]}" if tables else "give the path of one table"
        raise UsageError(
            "no_splits",
            f"{folder} has no train, validation or test file, and no folder of text files for each class. "
            f"Add train.csv or the like, or {remedy}.",
        )
    return found


def _tables(entries: list[Path]) -> list[Path]:
    return [path for path in entries if path.suffix.casefold() in SUFFIXES]


def _candidates(entries: list[Path]) -> list[Path]:
    """Return the files that may be tables, or plain texts or labels such as `train.labels`."""
    suffixes = {"", *SUFFIXES, *_PLAIN_SUFFIXES}
    return [path for path in entries if path.suffix.casefold() in suffixes and path.is_file()]


def _in_files(folder: Path, tables: list[Path], candidates: list[Path]) -> dict[str, list[Part]]:
    """Find `train.csv`, `reviews_dev.xlsx`, the shards `test-00000-of-00002.parquet`, or parallel files."""
    found: dict[str, list[Part]] = {}
    for split, words in _SPLIT_WORDS.items():
        named = [path for path in tables if words & name_words(path)]
        exact = [path for path in named if path.stem.casefold() in words]
        files = exact or named
        pair = ParallelFiles.find([path for path in candidates if words & name_words(path)])
        # A `test.csv` or a tabbed `train.txt` stands alone, whatever `test_labels.csv` beside it may hold.
        if files and pair and (files != [pair.texts] or _has_only_texts(pair.texts)):
            found[split] = [pair]
        elif len({re.sub(r"-\d+-of-\d+", "", path.name) for path in files}) > 1:
            raise _several(folder, f"{split} files", files)
        elif files:
            found[split] = [*files]
    return found


def _has_only_texts(path: Path) -> bool:
    """Return whether a plain file's first line has no label in it, after a tab or in fastText's form."""
    if not is_plain(path):
        return False
    with path.open("rb") as stream:
        first_line = stream.readline(1 << 20)
    return b"\t" not in first_line and fasttext.PREFIX.encode() not in first_line


def _in_subfolders(folder: Path, subfolders: list[Path]) -> dict[str, list[Part]]:
    """Find splits in subfolders such as `train/` or `20news-bydate-train/`.

    Return none if the subfolders look like classes, one of which may well be called `dev` or `training`.
    """
    named = {
        split: [path for path in subfolders if words & name_words(path)]
        for split, words in _SPLIT_WORDS.items()
    }
    found: dict[str, list[Part]] = {}
    for split, paths in named.items():
        if len(paths) == 1 and (parts := _single_split(paths[0], is_split=True)):
            found[split] = parts
    if len(found) < len(subfolders) and all(map(_has_no_classes, found.values())):
        return {}
    if several := next((split for split, paths in named.items() if len(paths) > 1), None):
        raise _several(folder, f"{several} folders", named[several])
    return found


def _has_no_classes(parts: list[Part]) -> bool:
    """Return whether a subfolder holds loose text files, with no folder for each class."""
    return isinstance(part := parts[0], ClassFolders) and part.files[0].parent == part.folder


def _single_split(folder: Path, *, is_split: bool) -> list[Part]:
    """Find the data in a folder that holds one split. `is_split` says that it is named after a split."""
    entries = visible(folder)
    files = _candidates(entries)
    if pair := ParallelFiles.find([path for path in files if name_words(path) & (TEXT_WORDS | LABEL_WORDS)]):
        return [pair]
    # A folder of data sets also has subfolders of text files, but theirs are named after splits.
    if (classes := ClassFolders.find(folder, is_split=is_split)) and not _are_splits(classes.files):
        return [classes]
    tables = _tables(entries) if is_split else []
    return [*([path for path in tables if not is_plain(path)] or tables)]  # A .txt among tables is a readme.


def _are_splits(files: list[Path]) -> bool:
    """Return whether most of the files are named after splits, as `train.txt` is."""
    words = set().union(*_SPLIT_WORDS.values())
    named = [path for path in files if words & name_words(path) and not re.search(r"\d", path.name)]
    return 2 * len(named) > len(files)


def _several(folder: Path, what: str, paths: list[Path]) -> UsageError:
    """Build the error for a folder in which several files or subfolders claim to be one split."""
    return UsageError(
        "ambiguous_split",
        f"{folder} has several {what}: {', '.join(path.name for path in paths)}. "
        "Keep one, or give its path in place of the folder.",
    )
