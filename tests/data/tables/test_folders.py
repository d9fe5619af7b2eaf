"""Folders that hold a class in each subfolder, or texts and labels in separate files."""

import pandas as pd
import pytest

from gluetune.data.sources import open_dataset
from gluetune.data.tables.folders import split_files
from gluetune.errors import UsageError
from tests.support.forms import read, write_lines

ROWS = [("so dull, so long", "neg"), ('"so" warm', "pos")]
TEXTS, LABELS = zip(*ROWS, strict=True)


@pytest.fixture
def folder(tmp_path):
    def fill(files):
        for name, lines in files.items():
            write_lines(tmp_path / name, [lines] if isinstance(lines, str) else lines)
        return tmp_path

    return fill


def files_read(folder):
    return {
        split: [path.relative_to(folder).as_posix() for path in files]
        for split, files in split_files(folder).items()
    }


def test_imdbs_layout(folder):
    reviews = {f"{split}/{label}/0_1.txt": text for split in ("train", "test") for text, label in ROWS}
    extras = {
        "README": "Read me",
        "train/urls_pos.txt": "a link",
        "train/pos/.DS_Store": "",
        "train/unsup/0_0.txt": "odd",
    }
    imdb = folder(reviews | extras)
    dataset = open_dataset(imdb)
    assert (list(dataset.readers), dataset.scored, dataset.task.classes) == (
        ["train", "test"],
        ("test",),
        LABELS,
    )
    assert read(imdb)[1] == read(imdb / "train")[1] == ROWS
    assert sorted(file for files in files_read(imdb).values() for file in files) == sorted(
        [*reviews, "train/unsup/0_0.txt"]
    )


def test_newsgroups_have_no_suffix_and_several_lines(folder):
    news = folder(
        {
            "news-train/sci.med/101": ["From: a", "", "Aches"],
            "news-train/rec.autos/102": "Cars",
            "news-train/rec.autos/a.png": "",
        }
    )
    _, rows, warnings = read(news)
    assert rows == [("Cars", "rec.autos"), ("From: a\n\nAches", "sci.med")]
    assert "not read (rec.autos/a.png)" in warnings


def test_classes_may_have_the_names_of_splits(folder):
    tickets = folder(
        {f"{label}/{n}.txt": "a ticket" for label in ("dev", "sales", "training") for n in range(2)}
    )
    assert open_dataset(tickets).task.classes == ("dev", "sales", "training")


def test_a_test_folder_without_classes_is_unlabelled(folder):
    files = {f"train/{label}/1.txt": text for text, label in ROWS} | {
        "test/1.txt": "new",
        "test/2.txt": "newer",
    }
    dataset = open_dataset(folder(files))
    assert [(row.id, row.label) for row in dataset.split("test").examples] == [
        ("1.txt", None),
        ("2.txt", None),
    ]


def test_files_in_a_one_byte_encoding_get_one_warning(folder):
    root = folder({"a/1.txt": "", "b/1.txt": ""})
    for path in root.rglob("*.txt"):
        path.write_bytes("Grüße".encode("cp1252"))
    _, rows, warnings = read(root)
    assert (rows[1], warnings.count("line 1 has 'Grüße'")) == (("Grüße", "b"), 1)


@pytest.mark.parametrize(
    ("texts", "labels", "split"),
    [
        ("val_text.txt", "val_labels.txt", "validation"),
        ("X_train.txt", "y_train.txt", "train"),
        ("train.txt", "train_labels.txt", "train"),
        ("train.txt", "train.labels", "train"),
        ("train.text", "train.label", "train"),
        ("train/seq.in", "train/label", "train"),
        ("texts.txt", "labels.txt", "all"),
    ],
)
def test_parallel_files(folder, texts, labels, split):
    root = folder({texts: TEXTS, labels: [*LABELS, ""], "mapping.txt": "0\tneg"})
    assert read(root)[1] == ROWS
    assert files_read(root) == {split: [texts, labels]}


def test_parallel_tables_from_pandas(tmp_path):
    frame = pd.DataFrame(ROWS * 3, columns=["review", "sentiment"], index=[9, 4, 7, 1, 3, 8])
    frame["review"].to_csv(tmp_path / "X_train.csv")
    frame["sentiment"].to_csv(tmp_path / "y_train.csv")
    assert read(tmp_path)[1] == ROWS * 3
    frame["sentiment"].sort_index().to_csv(tmp_path / "y_train.csv")
    with pytest.raises(UsageError, match="different orders"):
        read(tmp_path)


def test_parallel_files_must_be_equally_long(folder):
    with pytest.raises(UsageError, match=r"train_labels.txt has 2 rows, and .*train_text.txt has more"):
        open_dataset(folder({"train_text.txt": [*TEXTS, "one more"], "train_labels.txt": LABELS}))


@pytest.mark.parametrize(
    "files",
    [
        {"train.txt": [f"{text}\t{label}" for text, label in ROWS], "train_labels.txt": LABELS[::-1]},
        {"cooking.train": [f"__label__{label} {text}" for text, label in ROWS], "cooking.bin": ""},
        {
            "train/part-0.tsv": ["text\tlabel", *(f"{text}\t{label}" for text, label in ROWS)],
            "train/notes.txt": "A note",
        },
    ],
)
def test_a_split_that_holds_its_own_labels(folder, files):
    root = folder(files)
    assert read(root)[1] == ROWS
    assert files_read(root) == {"train": [next(iter(files))]}


@pytest.mark.parametrize(
    "files",
    [
        {
            f"{name}/{file}.txt": "a line"
            for name in ("irony", "hate")
            for file in ("train_text", "train_labels", "mapping")
        },
        {"2023/rows.csv": "text,label", "2024/rows.csv": "text,label"},
        {"notes/1.txt": "only one class"},
    ],
)
def test_other_folders_of_folders_are_refused(folder, files):
    with pytest.raises(UsageError, match="no folder of text files for each class"):
        open_dataset(folder(files))


def test_a_header_in_plain_parallel_files_is_no_row(folder):
    assert read(folder({"reviews.txt": ["review", *TEXTS], "labels.txt": ["Label", *LABELS]}))[1] == ROWS


def test_parallel_files_whose_columns_pandas_numbered(tmp_path):
    pd.Series(TEXTS).to_csv(tmp_path / "X_train.csv", index=False)
    pd.Series([0, 1]).to_csv(tmp_path / "y_train.csv", index=False)
    with pytest.raises(UsageError, match="--header 1"):
        read(tmp_path)
    assert read(tmp_path, header=1)[1] == list(zip(TEXTS, "01", strict=True))


def test_parallel_files_must_agree_on_ids_of_different_names(folder):
    texts = {"texts.csv": ["tweet_id,text", "7,so dull", "9,so warm"]}
    assert read(folder(texts | {"labels.csv": ["id,label", "7.0,neg", "9.0,pos"]}))[1][1] == (
        "so warm",
        "pos",
    )
    with pytest.raises(UsageError, match="different orders"):
        read(folder(texts | {"labels.csv": ["id,label", "9,pos", "7,neg"]}))


def test_mail_whose_names_end_in_a_checksum(folder):
    assert read(folder({f"{label}/00001.{'7c5f' * 8}": text for text, label in ROWS}))[1] == ROWS
