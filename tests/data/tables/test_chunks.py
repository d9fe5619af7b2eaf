"""Streamed tables come in chunks that are bounded in characters as well as in rows."""

import tracemalloc
from contextlib import contextmanager

import pandas as pd
import pytest

from gluetune.data.sources import stream_examples
from gluetune.data.tables import limits, text_file
from gluetune.data.tables import table as tables
from gluetune.errors import UsageError
from tests.support.forms import TEXTS, WRITERS, read, table, write_csv, write_lines

LONG_ROWS = [(f"row {n} {'word ' * 2000}end", ["ab"[n % 2]]) for n in range(600)]


def parquet(folder, rows, _):
    pd.DataFrame(rows, columns=["text", "label"]).to_parquet(folder / "rows.parquet")
    return folder / "rows.parquet"


STREAMED = {
    "CSV": lambda folder, rows, _: write_csv(
        folder / "rows.csv", [{"text": row, "label": "a"} for row, _ in rows]
    ),
    "lines": lambda folder, rows, _: write_lines(folder / "rows.txt", [row for row, _ in rows]),
    "Parquet": parquet,
    "generator": lambda _, rows, __: (f"{row}." for row, _ in rows),
} | {
    form: WRITERS[form]
    for form in ("Prodigy choice", "chat", "fastText", "folder per class", "parallel files")
}


@pytest.fixture
def like(monkeypatch):
    """Return a task to stream rows for, with every size scaled down."""
    monkeypatch.setattr(text_file, "_SAMPLE_BYTES", 50_000)
    monkeypatch.setattr(text_file, "_SAMPLE_CHARACTERS", 50_000)
    monkeypatch.setattr(tables, "CHUNK_CHARACTERS", 50_000)
    monkeypatch.setattr(limits, "CELL_CHARACTERS", 50_000)
    monkeypatch.setattr(limits, "LINE_CHARACTERS", 100_000)
    return read(table(text=TEXTS, label="ab"))[0]


@contextmanager
def within(most_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", STREAMED)
def test_long_rows_are_not_held_together(tmp_path_factory, like, form):
    few, many = (
        STREAMED[form](tmp_path_factory.mktemp("rows"), rows, "ab") for rows in (LONG_ROWS[:4], LONG_ROWS)
    )
    list(stream_examples(few, like=like))  # This imports what the reader needs.
    with within(2_000_000):  # The texts come to 6 MB.
        assert sum(1 for _ in stream_examples(many, like=like)) == len(LONG_ROWS)


@pytest.mark.parametrize("form", ["CSV", "lines", "chat", "fastText", "folder per class", "parallel files"])
def test_a_huge_cell_is_refused_before_it_is_read(tmp_path, like, form):
    source = STREAMED[form](tmp_path, [("a b " * 2_000_000, ["a"]), ("short", ["b"])], "ab")
    with within(3_000_000), pytest.raises(UsageError, match="which is the limit"):
        list(stream_examples(source, like=like))
