"""Which files of a folder are which split."""

import re
from pathlib import Path

from gluetune.data.tables.formats import fasttext
from gluetune.data.tables.formats.class_folders import ClassFolders, visible
from gluetune.data.tables.formats.parallel import LABEL_WORDS, TEXT_WORDS, ParallelFiles, is_plain, name_words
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
    """`dev` is `validation`."""
    return next((name for name, words in _SPLIT_WORDS.items() if split in words), split)


def split_files(folder: Path) -> dict[str, list[Path]]:
    """Return every file that is read of the folder, by split."""
    return {
        split: [file for part in parts for file in ([part] if isinstance(part, Path) else part.files)]
        for split, parts in split_parts(folder).items()
    }


def split_parts(folder: Path) -> dict[str, list[Part]]:
    """Find the splits in the first of a folder's files, its subfolders or the folder itself that has any."""
    entries = visible(folder)
    tables, candidates = _tables(entries), _candidates(entries)
    found = (
        _in_files(folder, tables, candidates)
        or _in_files(folder, candidates, candidates)
        or _in_subfolders(folder, [path for path in entries if path.is_dir()])
        or ({ALL: parts} if (parts := _unsplit(folder, is_split=False)) else {})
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
    if not is_plain(path):
        return False
    with path.open("rb") as stream:
        first_line = stream.readline(1 << 20)
    return b"\t" not in first_line and fasttext.PREFIX.encode() not in first_line


def _in_subfolders(folder: Path, subfolders: list[Path]) -> dict[str, list[Part]]:
    """Find `train/` or `20news-bydate-train/`. Among classes, one may well be called `dev` or `training`."""
    named = {
        split: [path for path in subfolders if words & name_words(path)]
        for split, words in _SPLIT_WORDS.items()
    }
    found: dict[str, list[Part]] = {}
    for split, paths in named.items():
        if len(paths) == 1 and (parts := _unsplit(paths[0], is_split=True)):
            found[split] = parts
    if len(found) < len(subfolders) and all(map(_has_no_classes, found.values())):
        return {}
    if several := next((split for split, paths in named.items() if len(paths) > 1), None):
        raise _several(folder, f"{several} folders", named[several])
    return found


def _has_no_classes(parts: list[Part]) -> bool:
    return isinstance(part := parts[0], ClassFolders) and part.files[0].parent == part.folder


def _unsplit(folder: Path, *, is_split: bool) -> list[Part]:
    """Find the rows of a folder that is all one split."""
    entries = visible(folder)
    files = _candidates(entries)
    if pair := ParallelFiles.find([path for path in files if name_words(path) & (TEXT_WORDS | LABEL_WORDS)]):
        return [pair]
    # A folder of data sets also has subfolders of text files, but theirs are named after splits.
    if (classes := ClassFolders.find(folder, is_split=is_split)) and not _are_splits(classes.files):
        return [classes]
    tables = _tables(entries) if is_split else []
    return [*([path for path in tables if not is_plain(path)] or tables)]  # Beside tables, text is a note.


def _are_splits(files: list[Path]) -> bool:
    words = set().union(*_SPLIT_WORDS.values())
    named = [path for path in files if words & name_words(path) and not re.search(r"\d", path.name)]
    return 2 * len(named) > len(files)


def _several(folder: Path, what: str, paths: list[Path]) -> UsageError:
    return UsageError(
        "ambiguous_split",
        f"{folder} has several {what}: {', '.join(path.name for path in paths)}. "
        "Keep one, or give its path in place of the folder.",
    )
