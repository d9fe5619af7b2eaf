"""Files that entrants send by mistake are refused for their real cause, at no cost, in every container."""

import gzip
from random import Random

import pytest

from gluetune import UsageError, board
from gluetune.board import creation
from gluetune.board.store import Board
from gluetune.board.uploads import read_upload
from gluetune.data.tables.writing import write_table
from tests.support.boards import as_zip, write_csv, write_splits

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


@pytest.fixture
def tickets(served, tmp_path, monkeypatch):
    """Makes a board whose splits have one size. With `older`, they share their ids, as they once did."""
    monkeypatch.setattr(creation, "REJECTIONS_PER_HOUR", 1000)

    def make(*others, older=False):
        if older:
            monkeypatch.setattr(creation, "_with_distinct_ids", lambda _, rows, __: rows)
            monkeypatch.setattr(creation, "_id_prefix", lambda _: "")
        return served([write_splits(tmp_path / "tickets"), *others])

    return make


@pytest.fixture
def table(tmp_path):
    def encode(rows, suffix="csv"):
        write_table(path := tmp_path / f"table.{suffix}", rows)
        return path.read_bytes()

    return encode


def refusals(made, content, name="mine.csv"):
    """Return the messages for a file that is sent alone, and in a zip under its own name and the task's."""
    suffix = name.partition(".")[2]
    zips = [as_zip({name: content}), as_zip({f"out/Tickets.{suffix}": content, "notes.txt": "Hello"})]
    replies = [made.send(content, filename=name), *(made.send(each, filename="a.zip") for each in zips)]
    assert [reply.status_code for reply in replies] == [400] * 3
    assert made.account()["remaining_in_total"] == 50
    return [reply.json()["error"]["message"] for reply in replies]


@pytest.mark.parametrize("older", [False, True], ids=["new board", "older board"])
def test_predictions_for_a_labelled_split_are_refused(tickets, table, older):
    made = tickets(older=older)
    for file in ("validation.csv", "train.csv"):
        rows = made.downloaded(file)
        assert (rows[0]["id"] == "0") == older
        guesses = [{"id": row["id"], "text": row["text"], "prediction": "billing"} for row in rows]
        # A good model's predictions, with no texts, and numbered from 0 by the entrant's own script.
        bare = [{"id": n, "prediction": row["label"] if n % 5 else "billing"} for n, row in enumerate(rows)]
        for wrong in (guesses, bare, bare[::-1]):
            for suffix in ("csv", "jsonl", "xlsx", "parquet") if wrong is guesses else ("csv",):
                for message in refusals(made, table(wrong, suffix), f"mine.{suffix}"):
                    cause = f" {file}, " if older or wrong is guesses else "has row numbers in place of ids"
                    assert cause in message and "Predict the rows of test.csv" in message
    right = [{**row, "prediction": "billing"} for row in made.downloaded("test.csv")]
    assert made.send(as_zip({"mine.csv": table(right)}), filename="a.zip").json()["number"] == 1


def test_renumbered_guesses_for_the_validation_rows_are_refused_however_weak(tickets, table):
    made = tickets()
    rows = made.downloaded("validation.csv")
    for kept in ((), ("label",)):
        guesses = [
            {"id": n, **{name: row[name] for name in kept}, "prediction": "billing"}
            for n, row in enumerate(rows)
        ]
        assert all("in place of ids such as 'test-0'" in each for each in refusals(made, table(guesses)))
    assert "id,prediction\ntest-0,billing\n" in made.http.get("/rules").text


def test_a_table_without_ids_is_told_so(tickets, table):
    made = tickets()
    for file in ("validation.csv", "test.csv"):
        guesses = [{"text": row["text"], "prediction": "billing"} for row in made.downloaded(file)]
        assert all("has texts, but no `id` column" in each for each in refusals(made, table(guesses)))
    for message in refusals(made, b'["billing", "returns"]', "mine.json"):
        assert message.endswith('Write each row as {"id": ..., "prediction": ...}.')


def test_bare_guesses_for_the_validation_rows_are_known_by_their_ids(tickets, table):
    made = tickets()
    guesses = [{"id": row["id"], "prediction": "billing"} for row in made.downloaded("validation.csv")]
    assert all("holds the ids of validation.csv" in message for message in refusals(made, table(guesses)))


def test_the_unshuffled_rows_are_refused_in_a_zip_or_a_folder_of_several_tasks(
    tickets, table, messages, tmp_path
):
    made = tickets(messages, older=True)
    texts = [row["text"] for row in made.downloaded("tickets/test.csv")]
    unshuffled = sorted((int(row.source_id), text) for row, text in zip(made.rows, texts, strict=True))
    files = {
        "tickets.csv": table([{"idx": n, "text": text, "prediction": "billing"} for n, text in unshuffled]),
        "messages.csv": table([{"id": n, "prediction": "ham"} for n in range(333)]),
    }
    error = made.send(as_zip(files), filename="a.zip").json()["error"]
    assert error["code"] == "other_ids" and error["message"].startswith("a.zip/tickets.csv, row 2: this text")
    (folder := tmp_path / "mine").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with pytest.raises(UsageError, match="has another id"):
        board.baseline(made.folder, "Unshuffled", folder)


def test_unshuffled_rows_are_recognised_when_many_share_a_passage(served, table, tmp_path):
    rows = [
        (f"A long passage about the town of {'abcdefghij'[n // 8] * 5}.", f"Is it {n}?", ("no", "yes")[n % 2])
        for n in range(80)
    ]
    source = write_csv(tmp_path / "tickets.csv", ("passage", "question", "label"), rows)
    made = served(source, text=["passage", "question"])
    unshuffled = [{"id": n, "passage": row[0], "prediction": row[2]} for n, row in enumerate(rows)]
    assert all("this text has another id" in message for message in refusals(made, table(unshuffled)))
    right = [{**row, "prediction": "no"} for row in made.downloaded("test.csv")]
    assert made.send(table(right)).json()["number"] == 1


@pytest.mark.parametrize("kind", ["class", "multilabel", "number"])
def test_right_predictions_are_never_taken_for_another_splits(
    contest, database, table, tmp_path, monkeypatch, kind
):
    """The labels are skewed and sorted, and so agree between the splits as often as they can."""
    monkeypatch.setattr(creation, "_id_prefix", lambda _: "")  # Only older boards rely on this test of fit.
    random = Random(0)
    for split in ("train", "test"):
        labels = sorted(random.choices([0, 1, 7], [12, 3, 1], k=80))
        cells = [f"t{label};all" if kind == "multilabel" else label for label in labels]
        rows = [(f"text {random.getrandbits(40):x}", cell) for cell in cells]
        write_csv(tmp_path / "skewed" / f"{split}.csv", ("text", "label"), rows)
    for seed in range(4):
        made = contest(tmp_path / "skewed", kind=kind, seed=seed)
        path = tmp_path / "mine.csv"
        with Board(made.folder) as opened:
            for answers in ([row.label for row in made.rows], [made.rows[0].label] * 80):
                write_table(path, [{"id": n, "prediction": label} for n, label in enumerate(answers)])
                assert read_upload(opened, path, path.name)
            write_table(
                path,
                [{"id": n, "prediction": row["label"]} for n, row in enumerate(made.downloaded("train.csv"))],
            )
            with pytest.raises(UsageError, match=r"holds predictions for train\.csv"):
                read_upload(opened, path, path.name)


def test_each_usual_mistake_is_named(tickets, table, monkeypatch):
    monkeypatch.setattr(creation, "_id_prefix", lambda _: "")  # Most boards have plain numbers as ids.
    made = tickets()
    test_rows = made.downloaded("test.csv")

    def column(name, cell):
        return table([{"id": row["id"], name: cell(n)} for n, row in enumerate(test_rows)])

    cases = {
        "is a picture": [PNG, b"\xff\xd8\xff\xe0" + bytes(99)],
        "is compressed with gzip": [gzip.compress(column("prediction", lambda _: "billing"))],
        "is a PDF document": [b"%PDF-1.7\n"],
        "is a zip or a workbook under another ending": [table(test_rows, "xlsx")],
        "has class numbers, such as '0', in place of names": [
            column("prediction", lambda n: n % 3),
            column("label", lambda n: n % 3),
            column("prediction", lambda n: n % 3).partition(b"\n")[2],
        ],
        "has class numbers, such as 'LABEL_0'": [column("prediction", lambda n: f"LABEL_{n % 3}")],
        "has scores or probabilities": [column("confidence", lambda n: 0.5 + n / 1000)],
        "no `prediction` column": [
            table(test_rows[::-1]),
            table([{"id": row["id"]} for row in test_rows]),
            table([row | {"notes": "-"} for row in test_rows]),
        ],
        "is test.csv from the board's download": [table(test_rows)],
        "is train.csv from the board's download": [table(made.downloaded("train.csv"))],
        "has no id '0.0'": [table([row | {"id": f"{row['id']}.0", "pred": "billing"} for row in test_rows])],
        "Unknown label '7'": [column("prediction", lambda n: 7 if n == 50 else "billing")],
    }
    for cause, files in cases.items():
        for content in files:
            for message in refusals(made, content):
                assert cause in message and " --" not in message and "gluetune-" not in message


def test_whole_files_of_the_wrong_kind_are_named(tickets, served, made_up_data):
    made, suite = tickets(), served("superglue", data_dir=made_up_data)
    gzipped = gzip.compress(b"id,prediction\n")
    cases = [
        (made, "Screenshot.PNG", PNG, "Screenshot.PNG is a picture"),
        (made, "chart.svg", b"<svg/>", "chart.svg is a picture"),
        (made, "mine.csv.gz", gzipped, "mine.csv.gz is compressed with gzip"),
        (made, "model.bin", b"\x80\x02", "model.bin is not in a format that the board reads"),
        (made, "a.zip", as_zip({"mine.csv.gz": gzipped}), "a.zip lacks tickets.csv. It holds mine.csv.gz."),
        (
            made,
            "a.zip",
            as_zip({"a/t.csv": "", "b/t.csv": ""}),
            "a.zip lacks tickets.csv. It holds a/t.csv, b/",
        ),
        (made, "data.zip", (made.folder / "download.zip").read_bytes(), "data.zip is the board's download"),
        (suite, "data.zip", (suite.folder / "download.zip").read_bytes(), "data.zip is the board's download"),
    ]
    for target, name, content, start in cases:
        assert target.send(content, filename=name).json()["error"]["message"].startswith(start)
    assert made.account()["remaining_in_total"] == 50


def test_labels_that_pandas_saved_as_lists_are_told_the_separator(served, table, tmp_path):
    rows = [(f"text {Random(n).getrandbits(40):x}", ("red;blue", "red")[n % 2]) for n in range(30)]
    made = served(write_csv(tmp_path / "tickets.csv", ("text", "label"), rows), kind="multilabel")
    lists = [{"id": n, "prediction": str(["red", "blue"][: n % 3])} for n in range(30)]
    assert all("between a row's labels, as in 'blue;red'" in each for each in refusals(made, table(lists)))
