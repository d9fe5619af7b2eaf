import csv
import gc
import io
import json
import re
import sys
import tracemalloc
import zipfile
from itertools import islice

import pandas as pd
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from gluetune.data.tables import limits, text_file
from gluetune.data.tables.cells import as_number
from gluetune.data.tables.reading import read_chunks, read_table
from gluetune.errors import UsageError

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
WORDS = ["Größe", "café", "007", "1.50", "NA", "=1+1", '"', '"so"', ",", ";", "|", "–", " ", "late parcel"]
texts = st.lists(st.sampled_from([*WORDS, "\t", "\n"]), min_size=1, max_size=5).map("".join)
rows = st.lists(st.tuples(texts, st.sampled_from(["billing", "returns"])), min_size=3, max_size=8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, options)

    return read


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"strings_to_formulas": False}) as workbook:
        for name, grid in sheets.items():
            sheet = workbook.add_worksheet(name)
            for number, row in enumerate(grid):
                sheet.write_row(number, 0, row)
    return path


def write_ods(path, grid, *, row_repeats=1, cell_repeats=1):
    cell = (
        '<table:table-cell table:number-columns-repeated="{}" office:value-type="string"><text:p>{}</text:p>'
    )
    body = "".join(
        f'<table:table-row table:number-rows-repeated="{row_repeats}">'
        + "".join(cell.format(cell_repeats, text) + "</table:table-cell>" for text in row)
        + '<table:table-cell table:number-columns-repeated="16000"/></table:table-row>'
        for row in grid
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f'<doc><table:table table:name="S">{body}</table:table></doc>')
    return path


@seeded
@given(
    rows,
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([[], [["Tickets in May"], []], [["Exported", "2024-05-01"], ["", ""]]]),
    st.sampled_from([["text", "label"], [" TEXT", "Label "]]),
)
def test_delimited_files_in_any_form_give_the_same_rows(
    folder, rows, separator, encoding, ending, quoting, title, header
):
    with (folder / "t.csv").open("w", encoding=encoding, newline="") as stream:
        writer = csv.writer(stream, delimiter=separator, lineterminator=ending, quoting=quoting)
        writer.writerows([*title, header, *rows[:2], [], *rows[2:], ["", ""]])
    table = read_table(folder / "t.csv")
    assert [name.lower() for name in table.columns] == ["text", "label"]
    assert table.rows == rows
    assert table.row_numbers[:3] == [len(title) + number for number in (2, 3, 5)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("corner", ["#", "%", "€"])
def test_the_first_character_does_not_decide_the_encoding(tmp_path, corner, encoding):
    (tmp_path / "t.csv").write_text(f"{corner},text,label\n1,Café,a\n2,Thé,b\n", encoding)
    table = read_table(tmp_path / "t.csv")
    assert (table.columns[0], table.texts("text")) == (corner, ["Café", "Thé"])


@seeded
@given(rows, st.sampled_from(["records", "columns", "index", "split", "lines", "parquet", "xlsx", "frame"]))
def test_typed_formats_give_the_same_rows(folder, rows, form):
    source = frame = pd.DataFrame(rows, columns=["text", "label"])
    if form == "parquet":
        frame.to_parquet(source := folder / "t.parquet")
    elif form == "xlsx":
        rows = [(f"<{text}>", label) for text, label in rows]
        source = write_workbook(folder / "t.xlsx", Data=[["Title"], [], ["text", "label"], *rows])
    elif form == "lines":
        frame.to_json(source := folder / "t.jsonl", orient="records", lines=True)
    elif form != "frame":
        frame.to_json(source := folder / "t.json", orient=form, indent=1)
    table = read_table(source)
    assert (table.columns, table.rows) == (("text", "label"), rows)


@seeded
@given(st.lists(st.text(st.characters(exclude_categories=["Cs"]), max_size=20), min_size=1, max_size=5))
def test_any_utf8_is_read_as_utf8(folder, cells):
    lines = [json.dumps({"text": cell}, ensure_ascii=False) for cell in cells]
    (folder / "t.jsonl").write_bytes("\n".join(lines).encode())
    assert read_table(folder / "t.jsonl").cells("text") == cells


def test_what_german_excel_saves_keeps_its_letters_and_says_so(read):
    table = read("Nr;Text;Note\n1;Grüße – à la carte, 5 €;1,5\n2;Übel;4,0\n".encode("cp1252"))
    assert table.rows[0] == ("1", "Grüße – à la carte, 5 €", "1,5")
    assert table.notes == ["assuming --encoding cp1252", "separator ';'"]


def test_another_encoding_is_refused_until_it_is_named(read):
    content = "text,label\nこんにちは、元気ですか,a\n".encode("shift_jis")
    with pytest.raises(UsageError, match="--encoding"):
        read(content)
    assert read(content, encoding="shift_jis").rows[0][0] == "こんにちは、元気ですか"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("sample_bytes", range(200, 206))
def test_the_sample_may_end_anywhere(read, monkeypatch, encoding, sample_bytes):
    monkeypatch.setattr(text_file, "_SAMPLE_BYTES", sample_bytes)
    monkeypatch.setattr(text_file, "_SAMPLE_CHARACTERS", sample_bytes)
    table = read(("text\tlabel\n" + '"größer\nnäher"\ta\n' * 50).encode(encoding), "t.tsv")
    assert table.rows == [("größer\nnäher", "a")] * 50


@pytest.mark.parametrize("sample_bytes", range(200, 203))
def test_a_json_document_on_one_long_line_stays_utf8(read, monkeypatch, sample_bytes):
    monkeypatch.setattr(text_file, "_SAMPLE_BYTES", sample_bytes)
    rows = [{"text": "日本語" * 20}] * 10
    table = read(json.dumps(rows, ensure_ascii=False, separators=(",", ":")), "t.json")
    assert table.cells("text") == ["日本語" * 20] * 10


@pytest.mark.parametrize(
    "cells",
    [['"opens', "plain", 'closes"'], ['"Jaws" again', 'a 5" disk', '"'], ['"Quoted whole"', "plain", "too"]],
)
def test_bare_quote_marks_in_tsv_are_text(read, cells):
    assert read("text\tlabel\n" + "".join(f"{cell}\tx\n" for cell in cells), "t.tsv").cells(1) == cells


@pytest.mark.parametrize(
    ("content", "columns", "count"),
    [
        ("0\tthe rain falls\t1\n1\tthe sun, at last\t0\n", ("column 1", "column 2", "column 3"), 2),
        ("good,text\nbad,other\nfine,text\n", ("column 1", "column 2"), 3),
        ("Antwort,Note\nsehr gut,1\nnaja,4\n", ("Antwort", "Note"), 2),
        (",text,label,,\n0,good,a,,\n1,bad,b,,\n", ("column 1", "text", "label"), 2),
        ("text\nhello, world\nyes, please\nno, thanks\n", ("text",), 3),
        ("sep=;\ntext;label\ngood;a\ntext;label\nbad;b\n", ("text", "label"), 2),
        ("text,text,label\na,b,c\n", ("text", "text (2)", "label"), 1),
    ],
)
def test_the_header_is_found(read, content, columns, count):
    table = read(content)
    assert (table.columns, len(table)) == (columns, count)


def test_an_unclear_header_is_settled_by_its_flag(read):
    content = "What did you think of it,Mood\n" + "".join(f"answer {n},{'ab'[n % 2]}\n" for n in range(8))
    with pytest.raises(UsageError, match="--header 1 or --header none"):
        read(content)
    assert (len(read(content, header=1)), len(read(content, header="none"))) == (8, 9)


def test_a_key_that_comes_late_is_a_column(read):
    table = read('{"text": "a"}\n' * 1500 + '\n{"text": "b", "label": 1}\n', "t.jsonl")
    assert (table.rows[0], table.rows[-1], table.row_numbers[-1]) == (("a", None), ("b", 1), 1502)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"hello, you\n\n[urgent] yes, now\n", [("hello, you",), ("",), ("[urgent] yes, now",)]),
        (b"id,text\n1,hello\n", [("1", "hello")]),
        (b'{"text": "hello"}\n', [("hello",)]),
    ],
)
def test_standard_input(monkeypatch, content, expected):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert read_table("-").rows == expected


def test_sheets(tmp_path):
    data = [["text", "label"], ["good", 1]]
    path = write_workbook(tmp_path / "t.xlsx", Notes=[["Read me"], ["first"]], Data=data)
    assert (read_table(path).rows, read_table(path).notes) == ([("good", 1)], ["sheet 'Data'"])
    path = write_workbook(tmp_path / "t.xlsx", May=data, June=[data[0], ["bad", 0]])
    with pytest.raises(UsageError, match=r"'May', 'June'.*--sheet"):
        read_table(path)
    assert read_table(path, {"sheet": "june"}).rows == read_table(path, {"sheet": "2"}).rows == [("bad", 0)]
    assert read_table(write_ods(tmp_path / "t.ods", data)).rows == [("good", "1")]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("t.csv", "", {}, "no rows"),
        ("t.csv", "text,label\n", {}, "no rows"),
        ("t.csv", "text,label\nfine,a\nhello, world,b\n", {}, "row 3 has 3 cells"),
        ("t.csv", 'text,label\nfine,a\n"open,b\nnext,a\n', {}, "row 3: a quote mark"),
        ("t.csv", "text,label\na,b\n", {"header": 9}, "--header"),
        ("t.csv", "text,label\na,b\n", {"separator": "::"}, "--separator"),
        ("t.csv", "text,label\na,b\n", {"encoding": "utf-9"}, "--encoding"),
        ("t.csv", b"text,label\n\xe9,b\n", {"encoding": "utf-8"}, "not utf-8 text"),
        ("t.csv", "a," * 30_000, {}, "20,000 columns"),
        ("t.jsonl", '{"text": "a"}\n{"text": \n', {}, "line 2 is not valid JSON"),
        ("t.jsonl", '{"text": "a"}\n3\n', {}, "row 2 is 3"),
        ("t.jsonl", '{"text": "\\ud83d"}', {}, "half of a character"),
        ("t.jsonl", '{"text": ' + "[" * 101 + "]" * 101 + "}", {}, "100 deep"),
        ("t.csv", "text,label\na,b\n".encode("utf-16-le"), {}, "--encoding"),
        ("t.json", "[{}]", {}, "no rows"),
        ("t.json", "[" * 100_000, {}, "100 deep"),
        ("t.xml", "<rows/>", {}, "is XML, which gluetune does not read"),
        ("t.txt", '<?xml version="1.0"?>\n<rows/>', {}, "is XML"),
        ("t.yml", "- text: good\n", {}, "is YAML"),
        ("t.arff", "@relation mail\n", {}, "is ARFF"),
        ("t.csv", "% A remark.\n\n@RELATION mail\n@data\ngood,a\n", {}, "is ARFF"),
        ("t.csv.gz", "", {}, "Unpack it"),
        ("t.json", '[["text", "label"], ["good", "a"]]', {}, "row 1 is"),
        ("t.xlsx", "text,label\n", {}, "cannot be read as a workbook"),
        ("t.parquet", "text,label\n", {}, "cannot be read as Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(read, name, content, options, message):
    with pytest.raises(UsageError, match=message):
        read(content, name, **options)


@pytest.mark.parametrize(
    ("name", "template"), [("t.csv", "text,label\n{},a\n"), ("t.jsonl", '{{"text": "{}"}}\n')]
)
def test_the_limit_on_a_cell(read, monkeypatch, name, template):
    monkeypatch.setattr(limits, "CELL_CHARACTERS", 200_000)
    assert len(read(template.format("a" * 200_000), name).rows[0][0]) == 200_000
    with pytest.raises(UsageError, match=r"row \d: a cell has more than 200,000"):
        read(template.format("a" * 200_001), name)


def test_workbooks_are_measured_before_they_are_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SHEET_CELLS", 10_000)
    far = write_workbook(tmp_path / "far.xlsx", Data=[["text"], *[[]] * 200, [*[""] * 200, "stray"]])
    repeated = write_ods(tmp_path / "repeated.ods", [["a"]], row_repeats=200, cell_repeats=200)
    for path in (far, repeated):
        with pytest.raises(UsageError, match="10,000 cells"):
            read_table(path)
    monkeypatch.setattr(limits, "WORKBOOK_BYTES", 1000)
    with pytest.raises(UsageError, match="unpacks to more than"):
        read_table(far)


def test_chunks_take_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "_SAMPLE_BYTES", 10_000)
    monkeypatch.setattr(text_file, "_SAMPLE_CHARACTERS", 10_000)
    (tmp_path / "t.csv").write_text("text,label\n" + f"{'word ' * 100},a\n" * 20_000)
    chunks = read_chunks(tmp_path / "t.csv")
    count = sum(map(len, islice(chunks, 1)))
    tracemalloc.start()
    count += sum(map(len, chunks))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 20_000
    assert peak < 3_000_000


def test_numbers_as_people_write_them():
    spellings = ["-1234.5", "-1234,5", "-1,234.5", "-1.234,5", "−1 234,5", "(1234.5)", "1234.5-", "-1.2345e3"]
    assert {as_number(spelling) for spelling in spellings} == {-1234.5}
    assert {as_number(text) for text in ["", "nan", "inf", "1e999", "1,2,3", "1_0", "3 stars"]} == {None}


@pytest.mark.parametrize(
    ("lines", "line"),
    [
        (["label,text", 'a,"fine', 'and long"', 'b,"opens', "a,plain", 'b,closes"', "a,last"], 4),
        (["id;text;label", '1;"opens;a', "2;plain; or so;b", '3;closes";a', "4;last;b"], 2),
        (["text,label", '"Hello,', 'it is late",a', '"Dear Sir, Madam', "Thanks, Ann", 'Bye",b'], None),
        (["id,text,label", '1,"Hello, you', 'well, then, bye",a', "2,last,b"], None),
    ],
)
def test_quote_marks_that_swallow_rows_are_told_from_cells_of_several_lines(read, lines, line):
    found = [re.search(r"on line (\d+)", notice.message)[1] for notice in read("\n".join(lines)).notices]
    assert found == ([str(line)] if line else [])


def test_standard_input_stays_open(monkeypatch):
    monkeypatch.setattr("sys.stdin", stream := io.TextIOWrapper(io.BytesIO(b"text,label\nso good,a\n")))
    assert read_table("-").rows == [("so good", "a")]
    gc.collect()
    assert not stream.closed
