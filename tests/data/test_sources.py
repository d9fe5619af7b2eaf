import os
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from gluetune.data.sources import open_dataset, stream_examples
from gluetune.errors import UsageError
from gluetune.tasks.catalog import find
from gluetune.tasks.templates import render_text
from tests.support.hub_server import parquet, serving_hub

REAL_TABLES = Path(os.environ.get("GLUETUNE_DATA", "absent"), "own")
ROWS = [{"Post": "so very good to see you", "Mood": "Happy"}, {"Post": "so very bad", "Mood": "Sad {:(}"}]
LABELLED, UNLABELLED = "text,label\ngood,a\nbad,b\n", "text,source\nfine,web\nodd,web\n"


@pytest.fixture
def like():
    return open_dataset(ROWS).task


def labels(split):
    return [example.label for example in split.examples]


def test_a_lone_file(tmp_path, capsys):
    (tmp_path / "tickets.csv").write_text("ID;Text;Team;Label\nt7; as  typed ;north;a\nt3;007;south;b\n")
    dataset = open_dataset(tmp_path / "tickets.csv", keep=["team"], group="team")
    first, second = dataset.split("all").examples
    assert (dataset.task.name, dataset.scored) == ("tickets", ("all",))
    assert (first.id, first.fields, first.group) == ("t7", {"text": " as  typed "}, "north")
    assert (second.fields, second.tags) == ({"text": "007"}, {"team": "south"})
    told = capsys.readouterr().err
    assert all(part in told for part in ["separator ';'", "label from 'Label'", "--kind class"])


def test_ids_that_repeat_give_way_to_positions():
    examples = open_dataset([row | {"id": 5} for row in ROWS]).split("all").examples
    assert [example.id for example in examples] == ["0", "1"]


def test_prompts_hold_label_names_as_plain_text():
    dataset = open_dataset(ROWS)
    example, prompt = dataset.split("all").examples[0], dataset.task.prompts["masked"]
    assert render_text(prompt.template, example) == "so very good to see you It was[MASK]."
    assert [render_text(answer, example) for answer in prompt.answers] == [" Happy", " Sad {:(}"]


@pytest.mark.parametrize(
    ("files", "scored"),
    [
        ({"train.csv": LABELLED, "dev.csv": LABELLED, "test.csv": LABELLED}, "validation"),
        ({"my_train.csv": LABELLED, "val.csv": UNLABELLED, "Test.csv": LABELLED}, "test"),
        ({"train.csv": LABELLED, "test.csv": UNLABELLED}, "train"),
        ({"train.csv": LABELLED, "test.csv": "text,label\nfine,-1\n"}, "train"),
    ],
)
@pytest.mark.parametrize("need_labels", [True, False])
def test_the_split_that_a_folder_scores(tmp_path, files, scored, need_labels):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    dataset = open_dataset(tmp_path, labels=need_labels)
    assert dataset.scored == (scored,)
    assert dataset.task.classes == (("a", "b") if need_labels else ())


def test_a_task_has_the_classes_of_every_split():
    dataset = open_dataset(
        {"train": pd.DataFrame(ROWS), "dev": pd.DataFrame([{"Post": "so so", "Mood": "Meh"}])}
    )
    assert dataset.task.classes == ("Happy", "Meh", "Sad {:(}")
    assert labels(dataset.split("validation")) == ["Meh"]


def test_a_hub_set_has_its_own_class_names_and_is_fetched_as_needed(tmp_path):
    with serving_hub(tmp_path) as hub:
        for split, numbers in {"train": [0, 1], "test": [1, 1], "unsupervised": [-1, -1]}.items():
            rows = [{"text": f"review {n}", "label": number} for n, number in enumerate(numbers)]
            hub.publish("some/imdb", f"plain/{split}-00000-of-00001.parquet", parquet(rows, ["pos", "neg"]))
        dataset = open_dataset("hf://some/imdb")
        assert (dataset.task.classes, dataset.scored) == (("pos", "neg"), ("test",))
        assert labels(dataset.split("test")) == ["neg", "neg"]
        assert len(hub.downloads) == 2
        assert labels(dataset.split("unsupervised")) == [None, None]


def test_a_datasets_object():
    class Rows:
        def __init__(self):
            self.features = {"text": None, "y": SimpleNamespace(names=["True", "False"])}

        def __len__(self):
            return 2

        def __getitem__(self, rows):
            return {"text": ["good", "bad"][rows], "y": [1, 0][rows]}

    dataset = open_dataset(Rows())
    assert (dataset.task.classes, labels(dataset.split("all"))) == (("True", "False"), ["False", "True"])


def test_a_table_is_fitted_to_the_task_that_a_model_learned(like):
    rows = [{"text": "a decoy", "post": "the post", "label": "decoy", "MOOD": "HAPPY"}]
    dataset = open_dataset(rows, like=like)
    (example,) = dataset.split("all").examples
    assert dataset.task is like
    assert (example.fields, example.label) == ({"text": "the post"}, "Happy")
    with pytest.raises(UsageError, match="row 2: Unknown label 'Cross'"):
        open_dataset([ROWS[0], {"Post": "grr", "Mood": "Cross"}], like=like).split("all")


def test_a_table_is_fitted_to_a_benchmark():
    task = find("cb").task
    rows = [{"a": "it rains", "b": "it is wet", "label": 1}]
    with pytest.raises(UsageError, match="--text and --text-pair"):
        open_dataset(rows, like=task)
    with pytest.raises(UsageError, match="--classes"):
        open_dataset(rows, like=task, text="a", text_pair="b").split("all")
    dataset = open_dataset(rows, like=task, text="a", text_pair="b", classes="neutral,ENTAILMENT")
    (example,) = dataset.split("all").examples
    assert (example.fields, example.label) == (
        {"premise": "it rains", "hypothesis": "it is wet"},
        "entailment",
    )
    with pytest.raises(UsageError, match="choices or marked words"):
        open_dataset(rows, like=find("copa").task)


def test_streaming_gives_every_row_with_its_own_cells(tmp_path, like):
    (tmp_path / "new.csv").write_text("Post,Mood,When\nhello,Unseen,May\n,,June\n")
    assert [
        (row.id, row.fields["text"], cells) for row, cells in stream_examples(tmp_path / "new.csv", like=like)
    ] == [
        ("0", "hello", {"Post": "hello", "Mood": "Unseen", "When": "May"}),
        ("1", "", {"Post": "", "Mood": "", "When": "June"}),
    ]


def test_streaming_reads_no_further_than_it_must(like):
    endless = (f"text {n}" for n in count())
    (example, _), *_ = islice(stream_examples(endless, like=like), 2500, 2501)
    assert (example.id, example.fields) == ("2500", {"text": "text 2500"})


def test_streaming_strings_pairs_and_splits(like):
    assert [row.fields["text"] for row, _ in stream_examples(["", "12"], like=like)] == ["", "12"]
    ((pair, _),) = stream_examples([("one", "2")], like=replace(like, fields=("premise", "hypothesis")))
    assert pair.fields == {"premise": "one", "hypothesis": "2"}
    tickets = open_dataset("example/tickets")
    for split in (None, "train"):
        streamed = [
            row.fields for row, _ in stream_examples("example/tickets", like=tickets.task, split=split)
        ]
        assert streamed == [row.fields for row in tickets.split(split or "validation").examples]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("glue/sst3", {}, "Did you mean glue/sst2"),
        ("tickets", {}, "example/tickets"),
        ("trian.csv", {}, "no file trian.csv. Did you mean train.csv"),
        (".", {}, "several train files"),
        ("empty", {}, "no train, validation or test file"),
        ("hf://imdb", {}, "hf://owner/name"),
        ("sst2", {"text_pair": "b", "text": [], "classes": "a,b"}, "leave out --text-pair. For"),
        (3, {}, "not a table"),
    ],
)
def test_refusals(tmp_path, monkeypatch, source, options, message):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("train.csv").touch()
    Path("train.tsv").touch()
    with pytest.raises(UsageError, match=message):
        open_dataset(source, **options)


@pytest.mark.skipif(not REAL_TABLES.is_dir(), reason="needs the real tables in $GLUETUNE_DATA/own")
@pytest.mark.parametrize(
    ("name", "kind", "classes", "sizes", "letters"),
    [
        ("intents", "class", 150, [7500, 3000, 4500], ""),
        ("poems", "class", 4, [892, 105, 104], ""),
        ("emotions", "multilabel", 28, [5426, 5427], "’"),
        ("nachrichten.csv", "class", 9, [1028], "äöüß–"),
    ],
)
def test_real_tables(name, kind, classes, sizes, letters):
    dataset = open_dataset(REAL_TABLES / name)
    splits = list(map(dataset.split, dataset.readers))
    assert (dataset.task.kind, len(dataset.task.classes), list(map(len, splits))) == (kind, classes, sizes)
    assert set(letters) <= {letter for example in splits[0].examples for letter in example.fields["text"]}
    assert [notice.code for notice in dataset.notices] == ["assumed_encoding"] * name.endswith(".csv")
