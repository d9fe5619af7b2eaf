"""Recognise the wrong files that entrants often send, so that a refusal names the real cause.

Everything here uses only what entrants know: their file and the download. No hidden label is read.
"""

import mimetypes
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path, PurePosixPath
from statistics import median

from scipy.special import bdtrc

from gluetune.analysis.submitted.cells import quoted
from gluetune.board.download_reader import Download, LabelledRow, label_text
from gluetune.board.hidden_test import HiddenTask, text_digest
from gluetune.board.schemas import TaskSummary
from gluetune.data.tables.cells import as_number, as_text
from gluetune.data.tables.reading import SUFFIXES, read_chunks
from gluetune.data.tables.table import Table
from gluetune.data.tables.writing import LIST_SEPARATOR
from gluetune.errors import UsageError
from gluetune.messages import first_few
from gluetune.tasks.task import Label

ACCEPTED = (*SUFFIXES, ".zip")
SEND_A_TABLE = "Send a table with the columns `id` and `prediction`, and a row for every test row."

_PICTURE = f"a picture, not a table. {SEND_A_TABLE}"
_UNPACK = "Unpack it and send the table itself, or send an ordinary zip."
#: What a file is, by its first bytes.
_SIGNATURES = {
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|....ftyp(hei|mif|avif)|II\*\0|MM\0\*": _PICTURE,
    rb"%PDF-": f"a PDF document, not a table. {SEND_A_TABLE}",
    rb"\x1f\x8b": f"compressed with gzip. {_UNPACK}",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": f"an archive, but not a zip. {_UNPACK}",
    rb'\{\s*"cells":': f"a notebook, not a table. {SEND_A_TABLE}",
}
_ZIPPED = (".zip", ".xlsx", ".xlsm", ".xls", ".ods")
_ID_COLUMNS = ("id", "idx", "index")
_CLASS_NUMBER = re.compile(r"(label_)?\d+(\.0+)?", re.IGNORECASE)
_PRINTED_LIST = re.compile(r"[\[({].*[\])}]")
#: Predictions are refused if they fit another split's labels so well that chance is less likely than this.
_CHANCE = 1e-8


def check_format(path: Path, name: str) -> None:
    """Refuse a file that is not a table or a zip, by its first bytes or else by the ending of `name`."""
    with path.open("rb") as file:
        start = file.read(64)
    suffix = PurePosixPath(name).suffix.casefold()
    cause = next((what for pattern, what in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL)), None)
    if cause is None and start.startswith(b"PK\3\4") and suffix in ACCEPTED and suffix not in _ZIPPED:
        cause = "a zip or a workbook under another ending. End its name in .zip or .xlsx, or save it as CSV."
    if cause is None and (mimetypes.types_map.get(suffix) or "").startswith("image/"):
        cause = _PICTURE
    if cause:
        raise UsageError("unknown_format", f"{name} is {cause}")
    if suffix not in ACCEPTED:
        raise UsageError(
            "unknown_format",
            f"{name} is not in a format that the board reads. Send a table or a zip whose name ends in "
            f"{', '.join(ACCEPTED)}.",
        )


class Diagnosis:
    """Explains what is wrong with an upload for one task. Each method returns a message, or None."""

    def __init__(self, download: Download, summary: TaskSummary, hidden: HiddenTask) -> None:
        self._download, self._summary, self._hidden = download, summary, hidden
        test_files = " and ".join(summary.test_files)
        self._advice = f"Predict the rows of {test_files} in the board's download, and keep their ids."

    def of_refused_table(self, path: Path, name: str, code: str) -> str | None:
        """Return a better reason than the reader's for a table that it refused with the error `code`."""
        if message := self._sent_back(path, name):
            return message
        if (table := _first_rows(path, name)) is None:
            return None
        message = self._other_texts(table) or self._other_ids(table)
        if message is None and code == "unknown_id":
            message = self._not_ids(table)
        if message is None and code in ("unknown_label", "bad_number", "missing_column"):
            message = self._no_predictions(table)
        if message is None and code == "unknown_label":
            message = self._numbers_for_names(table) or self._printed_lists(table)
        return message

    def of_readable_table(self, path: Path, name: str) -> str | None:
        """Return why a table with the right ids is about other rows, if its texts show that."""
        table = _first_rows(path, name)
        return self._other_texts(table) if table and len(table.columns) > 2 else None

    def of_predictions(self, predictions: Sequence[Sequence[Label]], name: str) -> str | None:
        """Return why predictions are for a labelled file of the same size, if they fit its labels.

        This catches a table that has no texts and numbers its rows from 0, on a board whose ids are plain
        numbers. The test rows were shuffled, so predictions for them fit another file's labels by
        chance alone.
        """
        if self._summary.id_prefix:
            return None
        for test_rows, predicted in zip(self._hidden.rows.values(), predictions, strict=True):
            for file, rows in self._labelled().items():
                if len(rows) != len(test_rows):
                    continue
                by_id = {row.id: row for row in rows}
                aligned = [by_id.get(test.id, row) for test, row in zip(test_rows, rows, strict=True)]
                if (
                    self._chance_of_fit(list(map(label_text, predicted)), [row.label for row in aligned])
                    < _CHANCE
                ):
                    return f"{name} holds predictions for {file}, whose labels they follow. {self._advice}"
        return None

    def _labelled(self) -> dict[str, list[LabelledRow]]:
        """Return the start of each file that could be mistaken for the test rows: one row more than those."""
        files = self._download.labelled_files(self._summary)
        if self._summary.is_benchmark:
            files.pop("train", None)  # It is far larger than the test split, and slow to read.
        return {
            file: self._download.rows(self._summary, split, self._summary.rows + 1)
            for split, file in files.items()
        }

    def _sent_back(self, path: Path, name: str) -> str | None:
        content = path.read_bytes()
        checksum = len(content), zlib.crc32(content)
        for file, known in self._download.checksums.items():
            if known == checksum:
                return f"{name} is {file} from the board's download, not your predictions. {SEND_A_TABLE}"
        return None

    def _other_texts(self, table: Table) -> str | None:
        """Recognise a table whose texts are another file's, or are the test rows' under other ids."""
        if (ids := _ids(table)) is None:
            return None
        pairs = {(row.id, row.digest) for rows in self._hidden.rows.values() for row in rows}
        file_of: dict[int | None, str | None] = {
            text_digest(max(row.texts.values(), key=len)): file
            for file, rows in self._labelled().items()
            for row in rows
        }
        file_of |= {digest: None for _, digest in pairs}
        # For each file, the rows that hold one of its texts but not the text of their own id.
        misplaced: dict[str | None, dict[int, int]] = defaultdict(dict)
        for index, (row_id, cells) in enumerate(zip(ids, table.rows, strict=True)):
            digests = {text_digest(text) for text in map(as_text, cells) if text.strip() != row_id}
            if pairs.isdisjoint((row_id, digest) for digest in digests):
                for digest in digests & file_of.keys():
                    misplaced[file_of[digest]][index] = digest
        digest_of = dict(pairs)
        # Rows may share a passage, so the right table has this many distinct texts.
        distinct = len({digest_of.get(row_id, row_id) for row_id in ids})
        for file, found in misplaced.items():
            # Distinct texts are counted too, because a text may equal a label's name, which many rows hold.
            if len(found) > len(table) / 2 and len(set(found.values())) > distinct / 2:
                if file:
                    return f"{table.name} holds the texts of {file}, not the test rows. {self._advice}"
                return (
                    f"{table.place(min(found))}: this text has another id on the board, as most do, "
                    f"because the board shuffled and renumbered its rows. {self._advice}"
                )
        return None

    def _other_ids(self, table: Table) -> str | None:
        """Recognise a table whose ids are those of the training or the validation rows."""
        test_ids = {row.id for rows in self._hidden.rows.values() for row in rows}
        unknown = set(_ids(table) or ()) - test_ids
        for file, rows in self._labelled().items():
            if len(unknown & {row.id for row in rows}) > min(len(table), len(rows)) / 2:
                return f"{table.name} holds the ids of {file}, not of the test rows. {self._advice}"
        return None

    def _not_ids(self, table: Table) -> str | None:
        """Recognise a table that has texts, or its own row numbers, where the ids should be."""
        ids = _ids(table) or []
        if self._summary.id_prefix and ids and all(map(str.isdecimal, ids)):
            return (
                f"{table.name} has row numbers in place of ids such as '{self._summary.id_prefix}0', so it "
                f"could be for any of the download's files. {self._advice}"
            )
        digests = {row.digest for rows in self._hidden.rows.values() for row in rows}
        digests |= {
            text_digest(text)
            for rows in self._labelled().values()
            for row in rows
            for text in row.texts.values()
        }
        if sum(text_digest(cell) in digests for cell in ids) > len(table) / 2:
            return f"{table.name} has texts, but no `id` column. {self._advice}"
        return None

    def _no_predictions(self, table: Table) -> str | None:
        """Recognise the test rows saved again, with nothing beside their ids and texts."""
        digests = {row.digest for rows in self._hidden.rows.values() for row in rows}
        if (
            len(table.columns) == 2
            and sum(text_digest(as_text(row[1])) in digests for row in table.rows) > len(table) / 2
        ):
            return f"{table.name} has the test rows' texts, but no `prediction` column. {SEND_A_TABLE}"
        return None

    def _numbers_for_names(self, table: Table) -> str | None:
        """Recognise class numbers or probabilities where the task wants the names of labels."""
        classes = self._summary.classes
        cells = [part for cell in _prediction_cells(table) for part in cell.split(LIST_SEPARATOR) if part]
        if not cells or any(as_number(label) is not None for label in classes):
            return None
        names = first_few(map(quoted, classes))
        if all(map(_CLASS_NUMBER.fullmatch, cells)):
            return (
                f"{table.name} has class numbers, such as {quoted(cells[0])}, in place of names. Write "
                f"names, since tools number the classes differently. The labels are {names}"
            ).removesuffix(".") + "."
        if all(as_number(cell) is not None for cell in cells):
            return (
                f"{table.name} has scores or probabilities, such as {quoted(cells[0])}, in place of labels. "
                f"Put each row's label in a `prediction` column. The labels are {names}"
            ).removesuffix(".") + "."
        return None

    def _printed_lists(self, table: Table) -> str | None:
        """Recognise labels that were saved as Python prints a list, as pandas does."""
        cells = _prediction_cells(table)
        if self._summary.kind != "multilabel" or not all(map(_PRINTED_LIST.fullmatch, cells)):
            return None
        return (
            f"{table.name} has lists as Python prints them. Put `{LIST_SEPARATOR}` between a row's labels, "
            f"as in {quoted(LIST_SEPARATOR.join(self._summary.classes[:2]))}, with no brackets."
        )

    def _chance_of_fit(self, predicted: Sequence[str], labels: Sequence[str]) -> float:
        """Return the binomial probability that shuffled predictions would agree with `labels` this often."""
        first, second = self._categories(predicted), self._categories(labels)
        counts = Counter(second)
        expected = sum(counts[each] for each in first) / len(first) ** 2
        agreeing = sum(a == b for a, b in zip(first, second, strict=True))
        return float(bdtrc(agreeing - 1, len(first), expected)) if agreeing else 1

    def _categories(self, labels: Sequence[str]) -> Sequence[Hashable]:
        """Return labels in a form that can be compared for equality. Numbers are split at their median."""
        if self._summary.kind != "number":
            return [frozenset(label.split(LIST_SEPARATOR)) for label in labels]
        numbers = [as_number(label) or 0 for label in labels]
        middle = median(numbers)
        return [number > middle for number in numbers]


def _first_rows(path: Path, name: str) -> Table | None:
    """Return the start of a table under the name `name`, or None if it cannot be read."""
    for header in (None, "none"):  # Two bare columns may leave it unclear whether there is a header.
        try:
            table = next(read_chunks(path, {"header": header} if header else {}, expect=["id", "prediction"]))
        except UsageError:
            continue
        table.name = name
        return table
    return None


def _prediction_cells(table: Table) -> list[str]:
    """Return the cells of the column that most likely holds the predictions."""
    column = table.find("prediction") or table.find("label") or table.columns[-1]
    return [cell.strip() for cell in table.texts(column)]


def _ids(table: Table) -> list[str] | None:
    """Return the cells of a table's id column. Of two unnamed columns, that is the first.

    An id that was saved as 7.0 still means row 7, so the table is not taken for one about other rows.
    """
    column = next(
        filter(None, map(table.find, _ID_COLUMNS)), table.columns[0] if len(table.columns) == 2 else None
    )
    return None if column is None else [cell.strip().removesuffix(".0") for cell in table.texts(column)]
