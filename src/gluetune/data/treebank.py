"""Reading the Stanford Sentiment Treebank, which has one tree on each line, from a folder or its zip."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from gluetune.data.dataset import Dataset, Split
from gluetune.errors import UsageError
from gluetune.files import replacing
from gluetune.home import cache_folder
from gluetune.tasks.benchmark import Benchmark
from gluetune.tasks.task import Example
from gluetune.tasks.treebank import CLASS_OF_GRADE
from gluetune.tasks.trees import phrases_of, whole_of

ARCHIVE = "trainDevTestTrees_PTB.zip"
ADDRESS = f"https://nlp.stanford.edu/sentiment/{ARCHIVE}"
_FILES = {"train": "train.txt", "phrases": "train.txt", "validation": "dev.txt", "test": "test.txt"}
_GRADE = re.compile(r"(?<=\()[ \t]*[0-9]+(?![^() \t])")
_MOST_BYTES, _TIMEOUT_SECONDS = 2**27, 30
_REMEDY = f"Put {ARCHIVE}, or its three files, in the folder sst-trees of --data-dir."


def open_treebank(benchmark: Benchmark, data_dir: Path | None) -> Dataset:
    """Open the treebank from `data_dir`, or download it if that is None.

    The extra split `phrases` holds every distinct phrase of the training trees, each with its own parse.
    """
    readers = {name: partial(_split, benchmark, name, data_dir) for name in _FILES}
    return Dataset(benchmark.task, readers, benchmark.scored)


def locate(folder: Path, split: str) -> Path:
    """Return the path of a split's text file or, if there is none, of the zip that holds it."""
    name = _FILES[split]
    places = [folder / name, folder / "trees" / name, folder / ARCHIVE, folder.parent / ARCHIVE]
    return next(filter(Path.exists, places), places[0])


def _split(benchmark: Benchmark, name: str, data_dir: Path | None) -> Split:
    """Read one split, leaving out grades that the task has no class for and repeats of a phrase."""
    path = locate(data_dir.expanduser() / benchmark.folder, name) if data_dir else _downloaded()
    classes = benchmark.task.classes
    examples: dict[str, Example] = {}
    for number, phrases in _trees(path, name, CLASS_OF_GRADE[benchmark.name]):
        for place, (text, label, parse) in enumerate(phrases):
            id = f"{number}.{place}" if name == "phrases" else str(number)
            if label < len(classes):
                example = Example(id, {"sentence": text}, classes[label], parse=parse)
                examples.setdefault(text if name == "phrases" else id, example)
    if not examples:
        raise UsageError("bad_data", f"{path} has no trees for {benchmark.name}. {_REMEDY}")
    return Split(name, list(examples.values()), benchmark.sizes.get(name, len(examples)))


def _trees(
    path: Path, split: str, class_of: tuple[int, ...]
) -> Iterator[tuple[int, list[tuple[str, int, str]]]]:
    """Yield each tree's line number with the `(text, class, parse)` of its sentence, or of all its phrases.

    `class_of` maps the treebank's five grades to the task's class numbers.
    """
    member = _FILES[split]

    def as_class(grade: re.Match[str]) -> str:
        if int(grade[0]) >= len(class_of):
            raise ValueError(f"it has the grade {int(grade[0])}, and grades go from 0 to 4")
        return str(class_of[int(grade[0])])

    for number, line in enumerate(_content(path, member).splitlines(), 1):
        try:
            if notation := line.decode("utf-8-sig").strip():
                parse = _GRADE.sub(as_class, notation)
                yield number, list(phrases_of(parse)) if split == "phrases" else [whole_of(parse)]
        except ValueError as error:
            problem = "it is not UTF-8" if isinstance(error, UnicodeError) else error
            place = f"{member} in {path}" if path.suffix == ".zip" else path
            raise UsageError(
                "bad_data", f"Line {number} of {place} is no tree: {problem}. Restore the file."
            ) from None


def _content(path: Path, member: str) -> bytes:
    """Read a split's bytes from `path`, which is either its text file or the zip that holds `member`."""
    try:
        with (zipfile.Path(path, f"trees/{member}") if path.suffix == ".zip" else path).open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        reason = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read ({error})"
        raise UsageError("missing_data", f"The treebank's {member}, at {path}, {reason}. {_REMEDY}") from None
    if len(content) > _MOST_BYTES:
        raise UsageError("too_large", f"{member} at {path} is over {_MOST_BYTES >> 20} MB. {_REMEDY}")
    return content


def _downloaded() -> Path:
    """Return the path of the treebank's zip in the cache, downloading it first if it is not there."""
    import httpx

    if not (path := cache_folder() / ARCHIVE).exists():
        try:
            with replacing(path) as draft:
                response = httpx.get(ADDRESS, follow_redirects=True, timeout=_TIMEOUT_SECONDS)
                draft.write_bytes(response.raise_for_status().content)
                zipfile.ZipFile(draft).close()  # This fails if the download was cut short.
        except (httpx.HTTPError, OSError, zipfile.BadZipFile) as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(
                "download_failed", f"Could not download {ADDRESS} ({cause}). {_REMEDY}"
            ) from None
    return path
