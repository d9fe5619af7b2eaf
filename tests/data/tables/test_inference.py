"""Which columns are the text and the label, and what kind of answer the label is."""

import pytest

from gluetune.data.sources import open_dataset
from gluetune.errors import UsageError
from tests.support.forms import TEXTS, table


def labels(dataset, count):
    return [example.label for example in dataset.split("all").examples[:count]]


@pytest.mark.parametrize(
    ("cells", "kind", "expected"),
    [
        (["0.2", "3.8", "5.0"], "number", [0.2, 3.8, 5.0]),
        (["1,5", "2", "4,5", "1", "5"], "number", [1.5, 2.0, 4.5]),
        (["1,234", "0,5"], "number", [1.234, 0.5]),
        ([0.0, 1.0], "class", ["0", "1"]),
        (["0.0", "1.0"], "class", ["0", "1"]),
        ([1, 2, 3, 4, 5], "class", ["1", "2"]),
        (list(range(0, 600, 10)), "number", [0.0, 10.0]),
        (["01", "02"], "class", ["01", "02"]),
        ([" None ", "NA", "cafe\u0301"], "class", ["None", "NA", "café"]),
        (["Billing, refunds", "Shipping"], "class", ["Billing, refunds"]),
        ([["b", "a"], [], ["a"]], "multilabel", [("a", "b"), (), ("a",)]),
        (["b; a", "a", ""], "multilabel", [("a", "b"), ("a",), ()]),
        (["['b', 'a']", "[]"], "multilabel", [("a", "b"), ()]),
        (["1,2,3", "2"], "multilabel", [("1", "2", "3"), ("2",)]),
    ],
)
def test_the_kind_follows_the_values(cells, kind, expected):
    dataset = open_dataset(table(text=TEXTS, label=cells))
    assert (dataset.task.kind, labels(dataset, len(expected))) == (kind, expected)


def test_the_kind_can_be_overridden():
    task = open_dataset(table(text=TEXTS, label=[1, 2, 5]), kind="number").task
    assert (task.kind, task.bounds, task.metrics, task.prompts) == ("number", (1, 5), ("spearman",), {})


def test_a_blank_is_reported_and_does_not_change_the_task():
    rows = [{"text": text, "label": label} for text, label in zip("abc d", [0, 1, None, 1, 0.0], strict=True)]
    dataset = open_dataset(rows)
    assert [example.id for example in dataset.split("all").examples] == ["0", "1", "4"]
    assert dataset.task.classes == ("0", "1")
    assert [notice.message for notice in dataset.notices] == [
        "the list: left out 1 row with no text (row 4).",
        "the list: left out 1 row with no label (row 3).",
    ]


def test_a_column_for_each_label():
    dataset = open_dataset(
        table(id=range(60), comment=TEXTS, toxic=[1, 0, 0], insult=["TRUE", "TRUE", "FALSE"])
    )
    assert (dataset.task.classes, dataset.task.metrics) == (("toxic", "insult"), ("macro_f1",))
    assert labels(dataset, 3) == [("toxic", "insult"), ("insult",), ()]


@pytest.mark.parametrize(
    "classes",
    [("no", "Yes"), ("ham", "spam"), ("not_entailment", "entailment"), ("-1", "2", "10"), ("L2", "l10", "M")],
)
def test_the_order_of_classes(classes):
    assert open_dataset(table(text=TEXTS, label=classes[::-1])).task.classes == classes


def test_classes_give_the_order_and_name_numbers(tmp_path):
    (tmp_path / "classes.txt").write_text("worse, much\nsame\nbetter\n")
    dataset = open_dataset(table(text=TEXTS, label=[1, -1, 0]), classes=str(tmp_path / "classes.txt"))
    assert labels(dataset, 3) == ["better", "worse, much", "same"]
    dataset = open_dataset(table(text=TEXTS, label=["a", "B", "b"]), classes="b,a,c")
    assert (dataset.task.classes, labels(dataset, 3)) == (("b", "a", "c"), ["a", "b", "b"])


def test_nearly_equal_class_names_are_reported():
    (notice,) = open_dataset(table(text=TEXTS, label=["returns", "Returns.", "C", "C++"])).notices
    assert "name: 'returns' and 'Returns.'. If" in notice.message


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        (
            {"Nr": range(60), "Datum": ["2024-05-01", "2024-05-02"], "Ressort": "ab", "Artikel": TEXTS},
            {},
            {"text": ("Artikel",), "label": ("Ressort",)},
        ),
        (
            {"hypothesis": TEXTS, "Premise": TEXTS, "genre": "xy", "gold_label": "ab"},
            {},
            {"text": ("Premise",), "text_pair": ("hypothesis",), "label": ("gold_label",)},
        ),
        (
            {"subject": TEXTS, "details": TEXTS, "team": "xy", "queue": "ab"},
            {"text": ["SUBJECT", "2"], "group": 3},
            {"text": ("subject", "details"), "group": ("team",), "label": ("queue",)},
        ),
    ],
)
def test_columns(columns, options, expected):
    assert open_dataset(table(**columns), **options).task.columns == expected


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"subject": TEXTS, "details": TEXTS, "label": "ab"}, {}, "'subject', 'details' is the text.*--text"),
        ({"text": TEXTS, "team": "cd", "queue": "ab"}, {}, "'team', 'queue' is the label.*--label"),
        ({"id": range(60), "text": TEXTS}, {}, "no column of labels"),
        ({"text": TEXTS, "label": [""]}, {}, "no row has a label"),
        ({"text": TEXTS, "label": "ab"}, {"label": "lable"}, "Did you mean label"),
        ({"text": TEXTS, "label": "ab"}, {"text": 3}, "position from 1 to 2"),
        ({"text": TEXTS, "label": "ab"}, {"text": 1, "label": 1}, "both text and label"),
        ({"text": TEXTS, "label": "ab"}, {"kind": "number"}, "row 1: the label 'a' is not a number"),
        ({"text": TEXTS, "label": "ab"}, {"kind": "regression"}, "Unknown kind"),
        ({"text": TEXTS, "label": "abc"}, {"classes": "a,b"}, "row 3: Unknown label 'c'"),
        ({"text": TEXTS, "label": "ab"}, {"classes": "missing.txt"}, "a file that exists"),
        ({"text": TEXTS, "label": [["a", "b"]]}, {"kind": "class"}, "--kind multilabel"),
        ({"text": TEXTS, "label": ["3,10", "3", "10"]}, {}, "--kind multilabel, .* --kind number"),
        ({"text": TEXTS, "target": range(25)}, {}, "--kind class, .* --kind number"),
        ({"text": TEXTS, "label": ["1,234", "2.5"]}, {}, "thousands or decimals"),
        ({"text": TEXTS, "label": [f"{n}%" for n in range(60)]}, {}, "'0%' is not a number"),
        ({"text": TEXTS, "label": "ab", "key": "xy"}, {"id": "key"}, "row 3: the id 'x' was already used"),
    ],
)
def test_refusals(columns, options, message):
    with pytest.raises(UsageError, match=message):
        open_dataset(table(**columns), **options).split("all")


CODES = [f"{900 + n}XX" for n in range(60)]
NAMES = [
    f"{first}{last}"
    for first in "ABCDEF"
    for last in ["da", "ny", "ko", "li", "mo", "ra", "su", "ti", "vo", "xi"]
]


def sparse(cells):
    return [cell if n % 5 == 0 else "" for n, cell in enumerate((list(cells) * 60)[:60])]


@pytest.mark.parametrize(
    ("columns", "role", "meant"),
    [
        ({"zip": CODES, "label": "ab"}, "text", "zip"),
        ({"file": ["rows of May"], "label": "ab"}, "text", "file"),
        ({"story": sparse(TEXTS), "label": "ab"}, "text", "story"),
        ({"customer": NAMES, "story": sparse(TEXTS), "label": "ab"}, "text", "story"),
        ({"customer": NAMES, "story": TEXTS[:5], "label": "ab"}, "text", "story"),
        ({"text": TEXTS, "source": ["web"]}, "label", "source"),
        ({"text": TEXTS, "verdict": sparse("ab")}, "label", "verdict"),
        ({"text": TEXTS, "channel": "xyz", "verdict": sparse("ab")}, "label", "verdict"),
        ({"text": TEXTS, "product": "xyz", "Tags": sparse("ab")}, "label", "product"),
        ({"text": TEXTS, "product": "xyz", "category": ["all"]}, "label", "product"),
        ({"text": TEXTS, "zip": CODES[:25]}, "label", "zip"),
        ({"text": TEXTS, "customer": NAMES}, "label", "customer"),
    ],
)
def test_a_weak_guess_is_refused_until_the_column_is_named(columns, role, meant):
    with pytest.raises(UsageError, match=f"'{meant}'.*--{role}"):
        open_dataset(table(**columns))
    assert open_dataset(table(**columns), **{role: meant}).task.columns[role] == (meant,)


@pytest.mark.parametrize(
    ("columns", "text", "label"),
    [
        (
            {"zip": CODES, "story": TEXTS, "note": sparse(["call back", "done"]), "label": "ab"},
            "story",
            "label",
        ),
        ({"zip": CODES, "comment": sparse(TEXTS), "priority": ["P1", "P2"]}, "comment", "priority"),
        ({"surname": NAMES, "origin": "ab", "source": ["web"]}, "surname", "origin"),
        ({"text": TEXTS, "category": sparse("ab")}, "text", "category"),
    ],
)
def test_a_strong_guess_stands_beside_weak_columns(columns, text, label):
    assert open_dataset(table(**columns)).task.columns == {"text": (text,), "label": (label,)}
