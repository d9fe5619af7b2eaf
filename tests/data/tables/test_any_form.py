"""What must hold in every form: rows read back unchanged, and damage gets a refusal."""

import json
import random
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gluetune.data.sources import open_dataset, stream_examples
from gluetune.data.tables.folders import split_files
from gluetune.errors import UsageError
from tests.support.forms import WRITERS, read, write_jsonl

seeded = settings(derandomize=True, max_examples=15, deadline=None, database=None)
CLASSES = ("billing", "C++", "Größe")
WORDS = ["café", "日本", "007", "NA", "=1+1", '"so"', "it's", "a,b", ";", "|", "@", "#1", "[x]", "{", "late"]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map(lambda words: " ".join(["The", *words]))
ODD_VALUES = [
    None,
    3,
    -0.5,
    True,
    "",
    "x",
    "[",
    [],
    {},
    [None],
    [[]],
    [{}],
    {"a": [1]},
    ["a", 1],
    1e400,
    10**400,
]


def labelled(label_sets):
    """Every class occurs alone, and the last rows repeat the first one's labels."""
    fixed = [[name] for name in CLASSES]
    return st.lists(label_sets, min_size=1, max_size=4).flatmap(
        lambda drawn: st.tuples(*(st.tuples(texts, st.just(labels)) for labels in 2 * (drawn + fixed)))
    )


@pytest.mark.parametrize("form", WRITERS)
@seeded
@given(labelled(st.sampled_from(CLASSES).map(lambda name: [name])))
def test_rows_with_one_label_read_back(tmp_path_factory, form, rows):
    path = WRITERS[form](tmp_path_factory.mktemp("rows"), rows, CLASSES)
    task, found, _ = read(path)
    assert (task.kind, task.classes) == ("class", CLASSES)
    assert sorted(found) == sorted((text, label) for text, (label,) in rows)
    assert {row.fields["text"] for row, _ in stream_examples(path, like=task)} == {text for text, _ in rows}
    assert read(path, like=task)[1] == found


@pytest.mark.parametrize("form", [form for form in WRITERS if form != "folder per class"])
@seeded
@given(labelled(st.sampled_from([CLASSES, CLASSES[:2], CLASSES[1:]]).map(list)))
def test_rows_with_several_labels_read_back(tmp_path_factory, form, rows):
    task, found, _ = read(WRITERS[form](tmp_path_factory.mktemp("rows"), rows, CLASSES))
    assert (task.kind, found) == ("multilabel", [(text, tuple(labels)) for text, labels in rows])


def damaged_bytes(content, draws):
    start, length = draws.randrange(len(content)), draws.choice([0, 1, 7, len(content)])
    junk = draws.choice([b"", b'"', b"\n", b"\r", b"\xff", b"\x81", b"\0", b"]", b",", b"\\ud800", b"[0, 1]"])
    return content[:start] + junk + content[start + length :]


def damaged_value(value, draws):
    """Replace or remove one value somewhere inside."""
    if not isinstance(value, dict | list) or not value or draws.random() < 0.1:
        return draws.choice(ODD_VALUES)
    key = draws.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if draws.random() < 0.1:
        del value[key]
    else:
        value[key] = damaged_value(value[key], draws)
    return value


@pytest.mark.parametrize("form", WRITERS)
def test_a_damaged_file_is_read_or_refused(tmp_path, form):
    rows = [(f"the text of row {n}", [CLASSES[n % 3]]) for n in range(6)]
    path = WRITERS[form](tmp_path, rows, CLASSES)
    task = read(path)[0]
    file = next(iter(split_files(path).values()))[-1] if path.is_dir() else path
    whole, draws, refusals = file.read_bytes(), random.Random(0), 0
    for attempt in range(120):
        if file.suffix in (".json", ".jsonl") and attempt % 3:
            records = [json.loads(line) for line in whole.splitlines()]
            at = draws.randrange(len(records))
            records[at] = damaged_value(records[at], draws)
            write_jsonl(file, records)
        else:
            file.write_bytes(damaged_bytes(whole, draws))
        try:
            open_dataset(path).splits()
        except UsageError:
            refusals += 1
        with suppress(UsageError):
            open_dataset(path, like=task, allow_unknown=True).splits()
        with suppress(UsageError):
            list(stream_examples(path, like=task))
    assert refusals


@settings(seeded, max_examples=150)
@given(
    st.lists(st.sampled_from(ODD_VALUES) | st.text("[]{}(),;:'\" 01a.-", max_size=8), min_size=1, max_size=4),
    st.sampled_from([{}, {"kind": "multilabel"}, {"kind": "class"}, {"kind": "number"}, {"classes": "a,b"}]),
)
def test_any_label_cells_are_read_or_refused(cells, options):
    with suppress(UsageError):
        task, _, _ = read([{"text": "some words", "label": cell} for cell in cells], **options)
        assert not set(task.classes) & {json.dumps(cell) for cell in cells if isinstance(cell, list | dict)}
