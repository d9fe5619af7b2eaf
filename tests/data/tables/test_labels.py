"""Vectors, lists, marks for a missing label, numbered classes and the positive class."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from gluetune.data.sources import open_dataset, stream_examples
from gluetune.errors import UsageError
from gluetune.tasks.metrics import METRICS, Answers
from tests.support.forms import CASES, TEXTS, offered, read, table, write_lines


def column(cells, name="label", **options):
    """Return the task of 60 rows that repeat `cells`, their labels, and the warnings."""
    task, rows, warnings = read(table(text=TEXTS, **{name: cells}), **options)
    return task, [label for _, label in rows], warnings


def once(odd, usual):
    return [odd, *(list(usual) * 60)[:59]]


@pytest.mark.parametrize(
    "spell",
    [
        list,
        lambda bits: [float(bit) for bit in bits],
        lambda bits: [bool(bit) for bit in bits],
        lambda bits: [str(bit) for bit in bits],
        str,
        lambda bits: str([bool(bit) for bit in bits]),
        lambda bits: str(np.array(bits)),
        lambda bits: str(np.array(bits, dtype=float)),
        lambda bits: str(np.array(bits, dtype=bool)),
        lambda bits: repr(np.array(bits, dtype=np.float32)),
        lambda bits: str(list(np.array(bits))),
        *(lambda bits, mark=mark: mark.join(map(str, bits)) for mark in [" ", ",", ", ", ";", "|"]),
        lambda bits: "{" + ",".join(map(str, bits)) + "}",
        lambda bits: "{" + ",".join("ft"[bit] for bit in bits) + "}",
    ],
)
def test_vectors_in_any_spelling(spell):
    task, labels, _ = column([spell(bits) for bits in [(0, 1, 0), (1, 0, 1), (0, 0, 0)]], classes="a,b,c")
    assert (task.kind, labels[:3]) == ("multilabel", [("b",), ("a", "c"), ()])


def test_lists_of_one_name_are_classes_even_if_all_are_alike():
    assert column([["a"], ["b"], []])[0].kind == column([["a"]])[0].kind == "class"


def test_one_hot_vectors_are_classes():
    task, labels, _ = column([[0, 1], [1, 0]])
    assert (task.kind, labels[:2]) == ("class", ["1", "0"])


def test_lists_of_class_numbers_are_not_vectors():
    assert column([[0, 1], [0, 1], [1]])[1][1:3] == [("0", "1"), ("1",)]
    assert column([[0, 1], [1, 2], [0, 2]])[1][:2] == [("0", "1"), ("1", "2")]


@pytest.mark.parametrize(
    "cell",
    [
        "['b', 'a']",
        "['b' 'a']",
        "('b', 'a')",
        "{'b', 'a'}",
        "[b, a]",
        "{b,a}",
        'c("b", "a")',
        "[np.str_('b'), np.str_('a')]",
        {"a": 1, "b": True},
    ],
)
def test_printed_lists_never_become_class_names(cell):
    assert column([cell, ["a"]])[1][:2] == [("a", "b"), ("a",)]


@pytest.mark.parametrize(
    "cell", [{"name": "a"}, "{'name': 'a'}", [["a"]], [{"name": "a"}], [0.2, 0.8], [0, 2, 0]]
)
@pytest.mark.parametrize("options", [{}, {"kind": "class"}, {"kind": "multilabel"}])
def test_other_objects_and_lists_are_refused(cell, options):
    with pytest.raises(UsageError) as refusal:
        column([cell], **options)
    assert refusal.value.code == "bad_label"


def test_names_in_brackets_are_names_among_names():
    assert column(["[deleted]", "(none of them)", "kept"])[0].classes == (
        "(none of them)",
        "[deleted]",
        "kept",
    )
    assert column(["[a]", "[b]"])[0].classes == ("a", "b")


@pytest.mark.parametrize(
    "mark", ["-", "?", "nan", "NaN", "NULL", "\\N", "<NA>", "#N/A", "#REF!", [], [None], ["-"]]
)
@pytest.mark.parametrize("usual", [["a", "b"], [1, 2], [0.5, 1.5]])
def test_marks_for_a_missing_label_leave_their_rows_out(mark, usual):
    _, labels, warnings = column([*usual, mark])
    assert (len(labels), len(set(labels)), "left out 20 rows" in warnings) == (40, 2, True)


def test_a_mark_is_a_class_beside_other_signs_or_when_declared():
    assert column(["+", "-"])[0].classes == ("+", "-")
    task, labels, warnings = column(["en", "nan"], classes="en,nan")
    assert (len(labels), warnings) == (60, "")
    assert len(column(["en", "nan"], like=task)[1]) == 60


@pytest.mark.parametrize(
    "cells", [["EU", "APAC", "NA"], ["a", "b", "N/A"], ["a", "b", "None"], [0, 1, 2] * 3 + [-1.0]]
)
def test_a_mark_that_may_be_a_class_stays_until_it_is_skipped(cells):
    task, labels, warning = column(cells)
    assert len(labels) == 60
    (options,) = offered(warning)
    without, kept, _ = column(cells, **options)
    assert (len(without.classes), len(kept)) == (len(task.classes) - 1, 60 - 60 // len(cells))
    assert column(cells, like=without)[1] == kept


@pytest.mark.parametrize("cells", [[-1, 1], [-1, 0, 1], [-2, -1, *range(9)]])
def test_negative_points_of_a_scale_get_no_warning(cells):
    assert column(cells)[2] == ""


def test_skipping_one_of_several_labels():
    task, labels, _ = column(["a; other", "OTHER", "a; b", "b"], skip_label="other")
    assert (task.classes, labels[:3]) == (("a", "b"), [("a",), ("a", "b"), ("b",)])


@pytest.mark.parametrize("empty", ["", []])
def test_rows_with_none_of_the_labels_can_be_left_out(empty):
    _, labels, warning = column([["a", "b"], ["a"], empty])
    assert (len(labels), len(column([["a", "b"], ["a"], empty], **offered(warning)[0])[1])) == (60, 40)


@pytest.mark.parametrize("name", ["category", "Diagnosis code"])
def test_dotted_codes_are_classes(name):
    task, labels, _ = column(["250.0", "401.9", "250.00"], name)
    assert (task.kind, labels[:3]) == ("class", ["250.0", "401.9", "250.00"])


@pytest.mark.parametrize(
    "foot", [["Total,60"], ["TOTAL:,60 rows", "Exported today,"], [",Grand total (60)"], ["Summe,7.5"]]
)
def test_a_total_row_is_no_example(tmp_path, foot):
    path = write_lines(tmp_path / "t.csv", ["text,label", "total,1", *(f"{text},0" for text in TEXTS), *foot])
    task, rows, warnings = read(path)
    assert (task.classes, len(rows), "left out row 63" in warnings) == (("0", "1"), 61, True)
    assert len(list(stream_examples(path, like=task))) == 61 + len(foot) - 1


def test_the_labels_of_rows_without_text_are_not_classes():
    assert read(table(text=["one", "two", ""], label="abc"))[0].classes == ("a", "b")


@pytest.mark.parametrize(
    ("cells", "name", "options", "outcomes"),
    [
        (once(2.5, [1, 2, 3]), "stars", {}, [("class", 59), ("number", 60), ("class", 60)]),
        (once("1;2", "123"), "label", {}, [("class", 59), ("multilabel", 60), ("class", 60)]),
        (once("1,2,3", "123"), "label", {}, [("class", 59), ("multilabel", 60), ("class", 60)]),
        (once(["a", "b"], [["a"], ["b"]]), "label", {}, [("class", 59), ("multilabel", 60)]),
        (once("a, c", "ab"), "label", {}, [("multilabel", 60), ("class", 60)]),
        (once([0, 0], [[0, 1], [1, 0]]), "label", {}, [("class", 59), ("multilabel", 60)]),
        (once({"a": 1, "b": 1}, [{"a": 1}, {"b": 1}]), "label", {}, [("class", 59), ("multilabel", 60)]),
        (["a", "b", "c", "a b", "b c"], "label", {}, [("multilabel", 60), ("class", 60)]),
        ([["O", "O", "PER"], ["O", "LOC", "O", "O"]], "labels", {}, [("multilabel", 60)]),
        (["010", "101"], "label", {}, [("multilabel", 60), ("class", 60)]),
        (["0,1", "1,1"], "label", {}, [("multilabel", 60), ("number", 60)]),
        (["3,10", "3", "10"], "label", {}, [("multilabel", 60), ("number", 60)]),
        (range(25), "target", {}, [("class", 60), ("number", 60)]),
        ([n / 7 for n in range(60)], "category", {}, [("class", 60), ("number", 60)]),
        (once("good", [0.5, 1.5]), "score", {}, [("number", 59), ("class", 60)]),
        (once([1, 0], [[0, 1, 1], [1, 0, 0]]), "label", {}, [("multilabel", 59)]),
        (once(["a", "b"], "ab"), "label", {"kind": "class"}, [("class", 59), ("multilabel", 60)]),
        (once("c d", "ab"), "label", {"classes": "a,b"}, [("class", 59)]),
        (once("NA", [0, 1]), "label", {"classes": "a,b"}, [("class", 59)]),
    ],
)
def test_each_remedy_of_a_refusal_works(cells, name, options, outcomes):
    with pytest.raises(UsageError, match=r"row \d+") as refusal:
        column(cells, name, **options)
    followed = [column(cells, name, **options | remedy) for remedy in offered(refusal.value)]
    assert [(task.kind, len(labels)) for task, labels, _ in followed] == outcomes


def test_numbers_that_could_start_at_0_or_at_1():
    assert column([0, 2], classes="a,b,c")[1][:2] == column([1, 3], classes="a,b,c")[1][:2] == ["a", "c"]
    with pytest.raises(UsageError, match="--classes 0=a,1=b,2=c or --classes 1=a,2=b,3=c"):
        column([1, 2], classes="a,b,c")
    assert column([1, 2], classes="b,c")[1][:2] == column([1, 2], classes="0=a,1=b,2=c")[1][:2] == ["b", "c"]
    assert column([1, 2], classes="1=a,2=b,3=c")[1][:2] == ["a", "b"]


def test_classes_may_spell_out_their_numbers(tmp_path):
    mapping = write_lines(tmp_path / "mapping.txt", ["4\tgood", "-1\tbad", "2\tfair"])
    for classes in ("4=good, -1 = bad,2=fair", mapping, {4: "good", -1: "bad", 2: "fair"}):
        task, labels, _ = column([-1, 4.0, "Fair", "4=good"], classes=classes)
        assert (task.classes, labels[:4]) == (("bad", "fair", "good"), ["bad", "good", "fair", "good"])
    assert column([2], like=task)[1][0] == "fair"
    assert column([2], like=task, classes="2=good,3=bad")[1][0] == "good"
    assert column(["1=x", "y"], classes="1=x,y")[0].classes == ("1=x", "y")
    with pytest.raises(UsageError, match="a different whole number"):
        column([1], classes="1=a,1=b")


def test_new_rows_may_be_numbered_otherwise_by_saying_so():
    task = column([1, 2, 3], classes="a,b,c")[0]
    assert column([0, 1, 2], like=task, classes="a,b,c")[1][:3] == ["a", "b", "c"]
    assert column([1, 2], like=task, classes="c,a")[1][:2] == ["c", "a"]
    assert column([1, 2, 5], like=task, classes="a,b,c", allow_unknown=True)[1][:3] == ["a", "b", "5"]


def test_vectors_are_read_as_in_training():
    vectors = [[0, 1, 1], [1, 0, 0]]
    assert column(vectors, like=column(vectors, classes="c,b,a")[0])[1][:2] == [("b", "a"), ("c",)]
    assert column(vectors, like=column(vectors)[0])[1][:2] == [("1", "2"), ("0",)]
    named = column(["a; b", "a", "c"])[0]
    with pytest.raises(UsageError, match=r"3 positions.*--classes"):
        column(vectors, like=named)
    assert column(vectors, like=named, classes="c,b,a")[1][:2] == [("a", "b"), ("c",)]


def test_a_name_with_a_comma_is_not_split_for_a_model_that_knows_it():
    task = column(["fees, or charges; login", "login"])[0]
    assert column(["fees, or charges"], like=task)[1][0] == ("fees, or charges",)


def test_an_unknown_class_is_kept_unless_most_rows_have_one():
    task = column("ab")[0]
    _, labels, warning = column("abc", like=task, allow_unknown=True)
    assert (labels[:3], "20 of the rows count as wrong (the first is row 3)" in warning) == (
        ["a", "b", "c"],
        True,
    )
    assert len(column("abc", like=task, **offered(warning)[0])[1]) == 40
    with pytest.raises(UsageError, match="Of the 60 rows, 40 have such a label"):
        column("axy", like=task, allow_unknown=True)
    with pytest.raises(UsageError, match="ascending order with --classes"):
        column([0, 1], like=task, allow_unknown=True)
    assert column([0, 1], like=task, classes="b,a")[1][:2] == ["b", "a"]


@pytest.mark.parametrize(
    ("cells", "options", "positive"),
    [
        ([1, 1, 0], {}, "1"),
        ([1, 1, -1], {}, "1"),
        ([True, True, False], {}, "True"),
        (["Yes", "Yes", "No"], {}, "Yes"),
        (["positive", "positive", "negative"], {}, "positive"),
        (["toxic", "toxic", "not toxic"], {}, "toxic"),
        (["a", "b", "b"], {}, "a"),
        (["a", "b"], {}, "b"),
        (["a", "b", "b"], {"classes": "a,b"}, "b"),
        (["a", "a", "b"], {"positive": "A"}, "a"),
        ([0, 1], {"classes": "a,b", "positive": 0}, "a"),
        (["a", "b", "c"], {}, None),
    ],
)
def test_the_positive_class(cells, options, positive):
    assert column(cells, **options)[0].positive_class == positive


def test_precision_is_that_of_the_positive_class():
    dataset = open_dataset(table(text=TEXTS, label="abb"))
    examples = dataset.split("all").examples
    scores = [
        METRICS["precision"].score(Answers(task, examples, ["a"] * 59 + ["b"]))
        for task in (
            dataset.task,
            open_dataset(table(text=TEXTS, label="a"), like=dataset.task, positive="b").task,
        )
    ]
    assert scores == [pytest.approx(100 * 20 / 59), 100]


@pytest.mark.parametrize(("cells", "message"), [("ab", "The choices are: a, b"), ("abc", "has 3 classes")])
def test_a_positive_class_that_cannot_be(cells, message):
    with pytest.raises(UsageError, match=message):
        column(cells, positive="z")


def stored(kind, classes, **columns):
    """Return a task as the first release stored it."""
    task = column("ab")[0]
    return replace(
        task, kind=kind, classes=classes, columns={**task.columns, **columns}, reading=None, positive=None
    )


def test_a_task_of_the_first_release_reads_tables_as_it_did(tmp_path):
    assert stored("class", ("fraud", "legit")).positive_class == "legit"
    assert len(column("ab-", like=stored("class", ("-", "a", "b")))[1]) == 60
    assert column([[0, 1, 0]], like=stored("multilabel", ("0", "1")))[1][0] == ("0", "1")
    assert column([1, 2], like=stored("class", tuple("abc")), classes="a,b,c")[1][:2] == ["b", "c"]
    objects = stored("class", ('{"a": 1.0}', '{"a": 0.0}'), label=("cats",))
    assert column([{"a": 1.0}], "cats", like=objects)[1][0] == '{"a": 1.0}'
    tabbed = stored("class", ("__label__a", "__label__b"), text=("column 2",), label=("column 1",))
    assert read(write_lines(tmp_path / "t.tsv", ["__label__a\tso good"]), like=tabbed)[1] == [
        ("so good", "__label__a")
    ]
    topics = stored("class", ("billing", "delivery", "login"))
    _, rows, warning = read(CASES / "prodigy.jsonl", like=topics)
    assert (len(rows), "Train again" in warning) == (60, True)
    assert read(CASES / "label-studio.json", like=topics)[1] == read(CASES / "plain.csv")[1]


def test_a_data_frame_with_arrays():
    frame = pd.DataFrame({"text": TEXTS[:2], "label": list(np.array([[1, 1, 0], [0, 0, 1]]))})
    assert [label for _, label in read(frame)[1]] == [("0", "1"), ("2",)]


def test_spaces_join_labels_only_where_the_words_are_labels():
    task, labels, _ = column(["3", "7", "9", "3 7", "7 9"], kind="multilabel")
    assert (task.classes, labels[3]) == (("3", "7", "9"), ("3", "7"))
    assert column(["3 9"], like=task)[1][0] == ("3", "9")
    for names in (["Fiction", "Science", "Science Fiction"], ["bad", "good", "very bad", "very good"]):
        assert column(names)[1][: len(names)] == names


def test_a_dash_beside_only_a_tick_is_the_other_class():
    assert column(["x", "-"])[1][:2] == ["x", "-"]


def test_class_numbers_that_numpy_saved():
    assert column([f"{number:.18e}" for number in (0, 1, 12)], classes="a,b,c")[1][:3] == ["a", "b", "c"]


def test_a_total_and_an_average_below_numbered_rows(tmp_path):
    rows = [f"{n},{text},{n % 5 + 0.5}" for n, text in enumerate(TEXTS)]
    path = write_lines(tmp_path / "t.csv", ["id,text,score", *rows, "60,Total,150", ",Average,2.5"])
    assert [text for text, _ in read(path)[1]] == TEXTS


@pytest.mark.parametrize("lines", [["id,text", "1,mean", "2,total"], ["label,text", "Total,3 items to pay"]])
def test_a_last_row_that_only_resembles_a_total_is_kept(tmp_path, lines):
    rows = stream_examples(write_lines(tmp_path / "t.csv", lines), like=column("ab")[0])
    assert [row.fields["text"] for row, _ in rows] == [line.split(",")[1] for line in lines[1:]]


def test_a_column_per_label_as_the_command_line_spells_it():
    assert read(table(text=TEXTS, a=[0, 1], b=[1, 1, 0], c="xy"), label=["a,b"])[0].classes == ("a", "b")


def test_a_constant_column_of_ones_is_no_label():
    assert read(table(text=TEXTS, project=[1], spam=[0, 1]))[0].columns["label"] == ("spam",)
    assert read(table(text=TEXTS, project=[1], a=[0, 1], b=[0]))[0].classes == ("a", "b")
    with pytest.raises(UsageError, match="--label"):
        read(table(text=TEXTS, drafts=[0], cancelled=[0]))


def test_a_few_long_remarks_are_no_rival_to_the_text():
    remarks = [f"{TEXTS[n]}, which spilled into the next cell" if n < 3 else "" for n in range(60)]
    assert read(table(v1="ab", v2=TEXTS, v3=remarks))[0].columns["text"] == ("v2",)


def test_a_refusal_lists_a_column_of_links_as_a_possible_text():
    with pytest.raises(UsageError, match="'url', 'type' is the text"):
        read(table(url=[f"https://example.org/{n}" for n in range(60)], type=["safe", "phishing"]))
