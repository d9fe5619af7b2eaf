import json
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gluetune.data.tables.cells import as_text
from gluetune.data.tables.reading import read_table
from gluetune.data.tables.writing import check_writable, escape_cell, unescape_cell, write_table
from gluetune.errors import UsageError

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)
texts = st.text("=+-@'\"\t\r\n,;. 01aé", max_size=6)


@seeded
@given(texts)
def test_escaping_can_be_undone(text):
    assert unescape_cell(escape_cell(text)) == text


@seeded
@given(
    st.lists(texts, min_size=1, max_size=4),
    st.sampled_from(["csv", "tsv", "xlsx", "json", "jsonl", "parquet"]),
)
def test_what_is_written_reads_back(tmp_path_factory, cells, suffix):
    path = tmp_path_factory.getbasetemp() / f"written.{suffix}"
    write_table(path, ({"id": f"r{n}", "text": cell, "prediction": "-1"} for n, cell in enumerate(cells)))
    table = read_table(path)
    undo = unescape_cell if suffix in ("csv", "tsv", "xlsx") else str
    assert [as_text(undo(cell)) for cell in table.cells("text")] == cells
    assert set(map(as_text, table.cells("prediction"))) == {"-1"}


def test_text_is_never_a_formula_and_numbers_stay_numbers(tmp_path, capsys):
    row = {"=name": "=1+1", "b": "@x", "c": "-1", "d": -0.5, "e": "007", "f": ("+a", "b")}
    write_table(None, [row])
    assert capsys.readouterr().out == "'=name,b,c,d,e,f\n'=1+1,'@x,-1,-0.5,007,'+a;b\n"
    write_table(tmp_path / "t.xlsx", [row])
    assert read_table(tmp_path / "t.xlsx", {"header": 1}).rows == [("=1+1", "@x", -1, -0.5, "007", "+a;b")]
    with zipfile.ZipFile(tmp_path / "t.xlsx") as archive:
        assert b"<f>" not in archive.read("xl/worksheets/sheet1.xml")


def test_json_keeps_structure_and_has_no_nan(tmp_path):
    write_table(tmp_path / "t.jsonl", [{"labels": ("a", "b"), "p": {"a": 0.5}, "note": float("nan")}])
    assert json.loads((tmp_path / "t.jsonl").read_text()) == {
        "labels": ["a", "b"],
        "p": {"a": 0.5},
        "note": None,
    }


def test_parquet_takes_columns_that_start_empty_or_are_mixed(tmp_path):
    rows = [{"note": None, "labels": (), "mixed": [1, "a"][n % 2]} for n in range(10_000)]
    write_table(tmp_path / "t.parquet", [*rows, {"note": "late", "labels": ("a",), "mixed": 2}])
    assert read_table(tmp_path / "t.parquet").rows[-1] == ("late", ["a"], "2")


def test_a_failure_leaves_the_old_file(tmp_path):
    (path := tmp_path / "t.xlsx").write_text("old")
    with pytest.raises(UsageError, match="Row 3 does not fit a workbook"):
        write_table(path, [{"text": "short"}, {"text": "a" * 40_000}])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("t.docx", r"\.csv"), ("file/t.csv", "writable folder"), ("folder.csv", "is a folder")],
)
def test_a_bad_target_is_refused_beforehand(tmp_path, name, message):
    (tmp_path / "file").touch()
    (tmp_path / "folder.csv").mkdir()
    check_writable(tmp_path / "new" / "t.csv")
    with pytest.raises(UsageError, match=message):
        check_writable(tmp_path / name)
