"""What is particular to each labelling tool's exports."""

import json

import pandas as pd
import pytest

from gluetune.data.sources import open_dataset, stream_examples
from gluetune.errors import UsageError
from tests.support.forms import TEXTS, annotation, read, table, write_csv, write_jsonl, write_lines


def labels(source, **options):
    return [label for _, label in read(source, **options)[1]]


def tasks(*annotations, **data):
    return [
        {"id": n, "data": {"text": TEXTS[n], **data}, "annotations": each}
        for n, each in enumerate(annotations)
    ]


def control(name, **value):
    return {"from_name": name, "value": value}


def chat(*contents, roles=("user", "assistant")):
    return [{"role": roles[n % 2], "content": content} for n, content in enumerate(contents)]


def test_label_studio_settles_several_annotations():
    a, b = annotation("a"), annotation("b")
    export = tasks(
        [a, b, b],
        [annotation("b", was_cancelled=True), a],
        [b, b, annotation("a", ground_truth=True)],
        [a, b],
        [annotation("a", was_cancelled=True)],
        [annotation("a", last_action="rejected")],
        [],
    )
    _, rows, warnings = read(export)
    assert [label for _, label in rows] == ["b", "a", "a"]
    assert all(part in warnings for part in ["tied (row 4)", "rejected (rows 5, 6)", "no label (row 7)"])


def test_label_studio_never_learns_predictions_or_imported_labels():
    export = tasks([annotation("a")], [annotation("b")], [], label="imported")
    export[2]["predictions"] = [annotation("a")]
    like = read(table(text=TEXTS, label="ab"))[0]
    assert labels(export) == labels(export, like=like) == ["a", "b"]
    assert labels(export, label="data.label") == ["imported"] * 3


def test_label_studio_with_several_controls():
    def rated(stars, path):
        span = control("mood", choices=["glad"], start=0, end=4)
        return {"result": [control("stars", rating=stars), control("where", taxonomy=[path]), span]}

    export = tasks([rated(5, ["EU", "FR"]), rated(1, ["EU", "FR"]), rated(4, ["US"])], [rated(2, ["US"])])
    with pytest.raises(UsageError, match=r"which of 'stars', 'where' is the label.*--label"):
        open_dataset(export)
    assert labels(export, label="stars", kind="number") == [4.0, 2.0]
    assert labels(export, label="where") == ["EU / FR", "US"]


def test_label_studio_spans_are_refused_but_their_texts_can_be_predicted():
    export = tasks([{"result": [control("entities", labels=["ORG"], start=0, end=4)]}], [])
    with pytest.raises(UsageError, match="does not learn spans"):
        open_dataset(export)
    assert [text for text, _ in read(export, labels=False)[1]] == TEXTS[:2]


def test_label_studio_before_version_1_and_pairs_of_texts():
    export = [
        {"data": {"premise": "it rains", "hypothesis": "it is wet"}, "completions": [annotation(name)]}
        for name in "ab"
    ]
    assert open_dataset(export).task.columns == {
        "text": ("data.premise",),
        "text_pair": ("data.hypothesis",),
        "label": ("topic",),
    }


def test_label_studio_csv_has_a_row_per_annotation(tmp_path):
    answers = [
        (1, "a, or b"),
        (2, "c"),
        (2, '{"choices": ["d", "c"]}'),
        (2, '{"choices":["c","d"]}'),
        (3, ""),
    ]
    rows = [
        {
            "annotation_id": n,
            "annotator": n % 2,
            "id": task,
            "lead_time": 2,
            "review": TEXTS[task],
            "stars": '[{"rating": 4}]',
            "topic": topic,
        }
        for n, (task, topic) in enumerate(answers)
    ]
    path = write_csv(tmp_path / "export.csv", rows)
    task, found, warnings = read(path, label="topic")
    assert found == [(TEXTS[1], ("a, or b",)), (TEXTS[2], ("c", "d"))]
    assert "2 rows that only added an annotation" in warnings and "1 row with no label" in warnings
    assert labels(path, label="stars") == ["4"] * 3
    # `score` can then match what `predict` writes.
    split = open_dataset(path, like=task).split("all")
    assert {row.id for row, _ in stream_examples(path, like=task)} == {
        row.id for row in split.examples
    } | split.skipped


def test_label_studio_csv_does_not_prefer_an_imported_label_column():
    rows = table(annotation_id=range(60), annotator=[1, 2], id=range(60), text=TEXTS, label="xy", topic="abc")
    with pytest.raises(UsageError, match="'label', 'topic' is the label"):
        open_dataset(rows)


def test_doccano_before_version_1_3(tmp_path):
    votes = [[(7, "ann"), (8, "bob"), (8, "cem")], [(7, "ann")], []]
    lines = [
        {"id": n, "text": TEXTS[n], "annotations": [{"label": label, "user": user} for label, user in each]}
        for n, each in enumerate(votes)
    ]
    rows = [
        {"id": line["id"], "text": line["text"], **vote} for line in lines for vote in line["annotations"]
    ]
    for source in (lines, write_csv(tmp_path / "old.csv", rows)):
        assert read(source, classes="food,drink")[1] == [(TEXTS[0], "drink"), (TEXTS[1], "food")]
    lines[0]["annotations"] = [{"label": 7, "user": 1, "start_offset": 0, "end_offset": 4}]
    with pytest.raises(UsageError, match="not spans"):
        open_dataset(lines)


def test_doccano_1_4_calls_the_text_data_and_joins_labels_by_a_hash(tmp_path):
    rows = table(id=range(60), data=TEXTS, label=["C#", "C##Java", "", "Tier #1"], origin=TEXTS[::-1])
    _, found, _ = read(write_csv(tmp_path / "admin.csv", rows))
    assert found[:3] == [(TEXTS[0], ("C#",)), (TEXTS[1], ("C#", "Java")), (TEXTS[3], ("Tier #1",))]


def test_doccano_with_one_label_learns_its_absence():
    assert labels(table(id=range(60), text=TEXTS, label=[["spam"], []], Comments=[[]]))[:2] == [("spam",), ()]


def test_prodigy_with_one_label_has_accept_and_reject_for_classes():
    task, rows, _ = read(table(text=TEXTS, label=["INSULT"], answer=["accept", "accept", "reject", "ignore"]))
    assert (task.classes, task.positive_class, len(rows)) == (("accept", "reject"), "accept", 45)


def test_prodigy_merges_the_answers_about_one_text():
    answers = [
        (0, "a", "accept"),
        (0, "b", "accept"),
        (1, "a", "reject"),
        (1, "b", "reject"),
        (2, "a", "reject"),
    ]
    answers += [(3, "a", "accept"), (3, "a", "reject")]
    _, rows, warnings = read(
        [{"text": TEXTS[n], "label": label, "answer": answer} for n, label, answer in answers]
    )
    assert rows == [(TEXTS[0], ("a", "b")), (TEXTS[1], ())]
    assert "reject or ignore (row 5)" in warnings and "tied (row 6)" in warnings


def test_prodigy_choices_with_numbered_options():
    options = [{"id": 0, "text": "glad"}, {"id": 1, "text": "sad"}]
    rows = table(
        text=TEXTS, options=[options], accept=[[0], [1], [], [0]], answer=["accept"] * 3 + ["reject"]
    )
    assert labels(rows) == ["glad", "sad"] * 15


def test_a_column_of_answers_is_not_enough_to_make_a_table_prodigys():
    assert labels(table(text=TEXTS, answer=["yes", "no"], label="abc"))[:3] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("cats", "kind", "expected"),
    [
        ([{"b": 1.0, "a": 0.0}, {"a": 1.0, "b": 0.0}], "class", ["b", "a"]),
        ([{"a": True, "b": False}, {"a": False, "b": False}], "multilabel", [("a",), ()]),
        ([{"a": 1}, {"a": 0}], "multilabel", [("a",), ()]),
        ([{}, {"a": 1, "b": 1}, None, {"b": 1}], "multilabel", [("a", "b"), ("b",)]),
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_spacy_cats(tmp_path, cats, kind, expected, suffix):
    path, rows = tmp_path / f"rows{suffix}", table(text=TEXTS, cats=cats, label="xyz")
    if suffix == ".parquet":
        pd.DataFrame([row | {"cats": row["cats"] or None} for row in rows]).to_parquet(path)
    else:
        (write_csv if suffix == ".csv" else write_jsonl)(path, rows)
    task, found, _ = read(path)
    assert (task.kind, [label for _, label in found[:2]]) == (kind, expected)


def test_spacy_scores_are_not_labels():
    with pytest.raises(UsageError, match=r"row 1: .* cannot be a label"):
        open_dataset(table(text=TEXTS, cats=[{"a": 0.9, "b": 0.1}]))


@pytest.mark.parametrize(
    "line", ["__label__{} {}", "__label__{}\t{}", "{1} __label__{0}", " __label__{} {} __comment__easy one"]
)
@pytest.mark.parametrize("name", ["rows.txt", "rows.csv", "rows"])
def test_fasttext_lines(tmp_path, line, name):
    rows = [("good, very good", "1"), ("bad, and late", "2")]
    assert read(write_lines(tmp_path / name, [line.format(label, text) for text, label in rows]))[1] == rows


def test_fasttext_lines_without_a_label_are_left_out(tmp_path):
    _, rows, warnings = read(write_lines(tmp_path / "t.txt", ["not yet", "", "__label__a __label__b both"]))
    assert (rows, "1 row with no label (row 1)" in warnings) == ([("both", ("a", "b"))], True)


def test_a_table_with_fasttexts_prefix_stays_a_table(tmp_path):
    path = write_lines(tmp_path / "t.csv", ["label,text", "__label__a,so good", "__label__b,so bad"])
    assert read(path)[1] == [("so good", "__label__a"), ("so bad", "__label__b")]


@pytest.mark.parametrize(
    ("column", "turn", "roles"),
    [
        (
            "messages",
            lambda role, said: {"role": role, "content": [{"type": "text", "text": said}]},
            "user assistant",
        ),
        ("conversations", lambda role, said: {"from": role, "value": said}, "human gpt"),
        ("contents", lambda role, said: {"role": role, "parts": [{"text": said}]}, "user model"),
    ],
)
def test_chats_with_earlier_examples_and_without_an_answer(column, turn, roles):
    user, assistant = roles.split()
    shots = [turn("system", "Sort it."), turn(user, "an example"), turn(assistant, "a")]
    rows = [{column: [*shots, turn(user, "one"), turn(assistant, "b")]}, {column: [turn(user, "two")]}]
    task, found, _ = read(rows)
    assert found == [("one", "b")]
    assert [row.fields["text"] for row, _ in stream_examples(rows, like=task)] == ["one", "two"]


def test_chats_whose_answers_are_not_bare_labels():
    def chats(answers):
        return table(messages=[chat(text, each) for text, each in zip(TEXTS, answers, strict=False)])

    with pytest.raises(UsageError, match="free text"):
        open_dataset(chats(TEXTS))
    wrapped = chats(json.dumps({"intent": name}) for name in "ab")
    with pytest.raises(UsageError, match=r"--label, such as 'label\.intent'"):
        open_dataset(wrapped)
    assert labels(wrapped, label="label.intent")[:2] == ["a", "b"]


def test_dotted_names_reach_nested_fields(tmp_path):
    rows = [
        {"post": {"body": text}, "votes": [{"topic": "ab"[n % 2]}], "meta": {"by": n % 3}}
        for n, text in enumerate(TEXTS)
    ]
    with pytest.raises(UsageError, match=r"'post\.body'.*--text"):
        open_dataset(rows)
    options = {"text": "post.body", "label": "votes.0.topic", "group": "meta.by"}
    dataset = open_dataset(rows, keep=["meta.by"], **options)
    row = dataset.split("all").examples[1]
    assert (row.fields["text"], row.label, row.group, row.tags) == (TEXTS[1], "b", "1", {"meta.by": "1"})
    late = write_jsonl(tmp_path / "new.jsonl", [rows[0]] + [{"post": {}}] * 1500)
    assert [row.fields["text"] for row, _ in stream_examples(late, like=dataset.task)] == [TEXTS[0]] + [
        ""
    ] * 1500
    with pytest.raises(UsageError, match=r"Unknown column 'post\.title'"):
        open_dataset(rows, **options | {"text": "post.title"})


def test_chats_in_other_spellings(tmp_path):
    rows = table(
        conversation=[chat(text, "ab"[n % 2], roles=("User", "Chatbot")) for n, text in enumerate(TEXTS)]
    )
    expected = [(text, "ab"[n % 2]) for n, text in enumerate(TEXTS)]
    assert read(rows)[1] == read(write_csv(tmp_path / "printed.csv", rows))[1] == expected


def test_an_object_in_a_code_fence_is_no_class():
    rows = table(
        messages=[chat(TEXTS[n], f'```json\n{{"intent": "{name}"}}\n```') for n, name in enumerate("ab")]
    )
    with pytest.raises(UsageError, match=r"label\.intent"):
        open_dataset(rows)
    assert labels(rows, label="label.intent")[:2] == ["a", "b"]


def test_a_closing_question_that_every_chat_asks_is_not_the_text():
    rows = [{"messages": chat(text, "Read.", "Which team?", "ab"[n % 2])} for n, text in enumerate(TEXTS)]
    with pytest.raises(UsageError, match=r"in every row.*such as 'messages\.0\.content'\."):
        open_dataset(rows)
    assert read(rows, text="messages.0.content")[1][:2] == [(TEXTS[0], "a"), (TEXTS[1], "b")]


def test_label_studio_tasks_that_went_through_pandas(tmp_path):
    export = [
        task | {"project": 1, "total_annotations": 1} for task in tasks([annotation("a")], [annotation("b")])
    ]
    expected = [(TEXTS[0], "a"), (TEXTS[1], "b")]
    assert read(pd.json_normalize(export))[1] == read(write_csv(tmp_path / "t.csv", export))[1] == expected


def test_label_studios_choices_without_its_other_columns():
    assert labels(table(text=TEXTS, topic=["a", '{"choices": ["a", "b"]}']))[:2] == [("a",), ("a", "b")]


def test_the_addresses_of_uploaded_files_are_not_texts():
    export = [
        {"data": {"text": f"/data/upload/1/{n}-note.txt"}, "annotations": [annotation("ab"[n % 2])]}
        for n in range(4)
    ]
    with pytest.raises(UsageError, match=r"names files.*--text data\.text"):
        open_dataset(export)
    assert len(labels(export, text="data.text")) == 4


def test_hash_marks_join_labels_only_where_the_parts_are_labels():
    assert labels(table(id=range(60), text=TEXTS, label=["a", "b", "a#b"]))[:3] == [
        ("a",),
        ("b",),
        ("a", "b"),
    ]
    for names in (["FOOD#PRICE", "FOOD#TASTE", "WINE#PRICE"], ["C", "C#", "F#"]):
        assert labels(table(id=range(60), data=TEXTS, label=names))[:3] == names


@pytest.mark.parametrize("asked", [{}, {"label": ["RUDE", " RUDE ", "RUDE"]}])
def test_prodigys_yes_or_no(asked):
    rows = table(text=TEXTS, _input_hash=range(60), answer=["accept", "reject", "ignore"], **asked)
    _, found, warnings = read(rows)
    assert [label for _, label in found] == ["accept", "reject"] * 20
    assert "20 rows whose answer in Prodigy was ignore" in warnings
