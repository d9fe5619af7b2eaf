import json
import shlex
import stat
from datetime import UTC, datetime
from zipfile import ZipFile

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

import gluetune
from gluetune import UsageError, board
from gluetune.board.client import next_steps
from gluetune.board.deadlines import format_time, parse_deadline
from gluetune.board.models import Base
from gluetune.board.store import Board
from gluetune.data.sources import open_dataset
from gluetune.tasks.catalog import SUITES
from tests.support.boards import read_csv, write_csv, write_messages


def unpacked(made):
    with ZipFile(made.folder / "download.zip") as archive:
        archive.extractall(folder := made.folder.with_name(f"{made.folder.name}-download"))
    return folder


def test_a_lone_file_is_wholly_hidden_and_its_order_and_ids_tell_nothing(contest):
    made = contest()
    download = unpacked(made)
    assert [path.name for path in download.iterdir()] == ["test.csv"]
    rows = read_csv(download / "test.csv")
    assert list(rows[0]) == ["id", "text"]
    assert [row["id"] for row in rows] == [str(number) for number in range(333)]
    assert [row["text"] for row in rows] == [
        f"message number {row.source_id.split('-')[1]}" for row in made.rows
    ]
    assert 60 < sum(row.label == "ham" for row in made.rows[:166]) < 106
    assert len(made.public) == 100
    assert 30 < sum(row.public for row in made.rows[:166]) < 70
    assert [each.code for each in made.created.warnings] == ["few_public_rows"]
    assert stat.S_IMODE(made.folder.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("count", "options", "words"),
    [
        (103, {}, ["has only 31", "gain 16.1 points", "above 83.9 can never improve", "lower --private"]),
        (800, {}, ["has only 240", "gain 2.08 points", "give --private 0.6"]),
        (100, {"kind": "number", "metric": "mae"}, ["gain 16.7% of the standing error to stand. "]),
        (1000, {}, []),
    ],
)
def test_the_organiser_is_told_when_too_few_rows_are_public(tmp_path, count, options, words):
    rows = [{"text": f"message number {row}", "label": row % 2} for row in range(count)]
    messages = [each.message for each in board.create(tmp_path / "board", rows, **options).warnings]
    assert len(messages) == bool(words)
    assert all(word in messages[0] for word in words)


def test_without_a_seed_each_board_draws_afresh(contest):
    first, second = contest(seed=None), contest(seed=None)
    assert {row.source_id for row in first.public} != {row.source_id for row in second.public}
    assert [row.source_id for row in first.rows] != [row.source_id for row in second.rows]


@pytest.mark.parametrize(
    ("split", "files", "hidden"),
    [(None, ["test.csv", "train.csv", "validation.csv"], 30), ("validation", ["test.csv", "train.csv"], 20)],
)
def test_a_folder_hands_out_only_the_splits_before_the_hidden_one(contest, tmp_path, split, files, hidden):
    for name, count, first in (("train", 10, 0), ("validation", 20, 100), ("test", 30, 200)):
        write_messages(tmp_path / "mail" / f"{name}.csv", count, first)
    download = unpacked(contest(tmp_path / "mail", split=split))
    assert sorted(path.name for path in download.iterdir()) == files
    assert len(read_csv(download / "test.csv")) == hidden
    theirs = open_dataset(download)
    assert (len(theirs.split("train")), theirs.task.classes) == (10, ("ham", "spam"))
    assert not theirs.split("test").labelled


def test_training_rows_are_hidden_only_on_request(contest, tmp_path):
    write_messages(tmp_path / "mail" / "train.csv", 10)
    write_csv(tmp_path / "mail" / "test.csv", ["id", "text"], [["a", "one more message"]])
    with pytest.raises(UsageError, match="Only the train split of mail has labels"):
        contest(tmp_path / "mail")
    assert len(contest(tmp_path / "mail", split="train").rows) == 10


@pytest.mark.parametrize(
    ("header", "options", "shown"),
    [
        (("subject", "body"), {"text": ["subject", "body"]}, ["subject", "body"]),
        (("label", "id"), {"text": ["label", "id"], "id": "key"}, ["label_text", "id_text"]),
        (("the ask", "prediction"), {"text": 1, "text_pair": 2}, ["the ask", "prediction_text"]),
    ],
)
def test_the_printed_commands_read_the_download_as_the_boards_task(
    contest, cli, tmp_path, header, options, shown
):
    for name, numbers in (("train", range(30)), ("test", range(30, 60))):
        rows = [(f"first text {n}", f"second text {n}", n % 5, n) for n in numbers]
        write_csv(tmp_path / "rated" / f"{name}.csv", (*header, "stars", "key"), rows)
    made = contest(tmp_path / "rated", label="stars", kind="number", metric="mae", **options)
    download = unpacked(made)
    assert list(read_csv(download / "test.csv")[0]) == ["id", *shown]
    assert list(read_csv(download / "train.csv")[2].values()) == [
        "train-2",
        "first text 2",
        "second text 2",
        "2",
    ]
    _, _, *reading, _, metric, _, _ = shlex.split(next(next_steps(made.created, "URL", str(download))))
    checked = cli("check", *reading)[1]
    assert (checked["kind"], metric) == ("number", "mae")
    assert ([checked["text"], checked["text_pair"]] if "text_pair" in options else checked["text"]) == shown


def test_the_printed_commands_answer_each_of_several_tasks(contest, messages, made_up_data):
    made = contest([messages, "cb"], data_dir=made_up_data)
    assert list(next_steps(made.created, "URL", "my data")) == [
        "gluetune predict MODEL 'my data/messages/test.csv' --out mine/messages.csv",
        "gluetune train superglue/cb --data-dir 'my data' --validation 0.1 --out runs/CB",
        "gluetune predict runs/CB superglue/cb --data-dir 'my data' --split test --out mine/CB.csv",
        "gluetune board submit URL mine",
    ]


def test_hidden_rows_that_are_also_training_rows_are_left_out(contest, tmp_path):
    write_messages(tmp_path / "mail" / "train.csv", 10)
    write_messages(tmp_path / "mail" / "test.csv", 10, 7)
    (leak,) = (each for each in contest(tmp_path / "mail").created.warnings if each.code == "leak")
    assert leak.message.startswith("3 rows of mail are left out")


def test_groups_and_repeated_texts_stay_on_one_side_and_other_columns_stay_behind(contest, tmp_path):
    rows = [(f"=subject {n % 50}", f"body {n % 50}", f"c{n % 50 // 2}", "hint", n % 2) for n in range(100)]
    path = write_csv(tmp_path / "t.csv", ("subject", "body", "customer", "note", "label"), rows)
    made = contest(path, text=["subject", "body"], group="customer")
    sides = {(int(row.source_id) % 50 // 2, row.public) for row in made.rows}
    assert len(sides) == 25
    shown = read_csv(unpacked(made) / "test.csv")
    assert list(shown[0]) == ["id", "subject", "body"]
    assert all(row["subject"].startswith("'=") for row in shown)


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_a_suite_is_handed_out_in_its_official_layout(contest, made_up_data, suite):
    made = contest(suite.name, data_dir=made_up_data)
    download = unpacked(made)
    assert [each.task.name for each in made.hidden_test.tasks if each.diagnostic] == [
        d.name for d in suite.diagnostics
    ]
    assert not [
        path for path in download.rglob("*") if path.name.startswith(("dev", "val", "diagnostic-full"))
    ]
    for hidden in made.hidden_test.tasks:
        ours, theirs = (open_dataset(hidden.task.name, data_dir=each) for each in (made_up_data, download))
        if not hidden.diagnostic:
            assert theirs.split("train").examples == ours.split("train").examples
        for source, (name, rows) in zip(ours.splits(), hidden.rows.items(), strict=True):
            originals = {example.id: example for example in source.examples}
            for row, shown in zip(rows, theirs.split(name).examples, strict=True):
                original = originals.pop(row.source_id)
                assert (shown.id, shown.group, shown.label) == (row.id, row.group, None)
                assert shown.tags == row.example().tags
                assert (shown.fields, shown.choices, shown.spans) == (
                    original.fields,
                    original.choices,
                    original.spans,
                )
                assert row.label == original.label
            assert not originals
        assert not theirs.notices


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"private": 1}, "bad_option"),
        ({"private": 70}, "bad_option"),
        ({"per_day": 0}, "bad_option"),
        ({"closes": "2999-01-01 12:00"}, "bad_deadline"),
        ({"database": "mysql://localhost/x"}, "bad_database"),
        ({"database": "nonsense"}, "bad_database"),
        ({"metric": "pearson"}, "unfit_metric"),
        ({"split": "tset"}, "unknown_split"),
    ],
)
def test_a_mistake_leaves_nothing_behind(tmp_path, messages, options, code):
    with pytest.raises(UsageError) as caught:
        board.create(tmp_path / "board", messages, **options)
    assert caught.value.code == code
    assert not list(tmp_path.iterdir())


def test_tasks_that_cannot_share_a_board_are_refused(tmp_path, messages, made_up_data):
    with pytest.raises(UsageError, match="glue/rte and superglue/rte would share a file"):
        board.create(tmp_path / "a", ["glue/rte", "superglue/rte"], data_dir=made_up_data)
    with pytest.raises(UsageError, match="one suite alone"):
        board.create(tmp_path / "a", ["glue", messages])
    with pytest.raises(UsageError, match="has no labels"):
        board.create(tmp_path / "a", "glue/rte", split="test", data_dir=made_up_data)


def test_an_existing_board_is_never_replaced(contest, messages, database, tmp_path):
    made = contest(database=database)
    with pytest.raises(UsageError, match="already exists"):
        board.create(made.folder, messages)
    if database:
        with pytest.raises(UsageError, match="already has tables"):
            board.create(tmp_path / "other", messages, database=database)
    assert board.results(made.folder).rows == []


def test_the_migrations_make_the_models_tables(contest, database):
    with Board(contest(database=database).folder) as opened, opened.reading() as session:
        assert compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []


def test_a_newer_format_is_refused(contest, database):
    folder = contest(database=database).folder
    with Board(folder) as opened, opened.writing() as (session, _):
        session.execute(text("UPDATE alembic_version SET version_num = '99'"))
    with pytest.raises(UsageError, match="format 99"):
        board.results(folder)
    manifest = json.loads((folder / "board.json").read_text())
    (folder / "board.json").write_text(json.dumps(manifest | {"format": 2}))
    with pytest.raises(UsageError, match="newer gluetune"):
        board.results(folder)


def test_a_lost_database_is_named_and_not_made_afresh(contest):
    folder = contest().folder
    (folder / "board.sqlite").unlink()
    with pytest.raises(gluetune.UsageError, match="Restore it from a backup"):
        board.results(folder)
    assert not (folder / "board.sqlite").exists()


@pytest.mark.parametrize(
    ("given", "hour", "shown"),
    [
        ("2999-07-01 17:00 Europe/Berlin", 15, "1 Jul 2999, 17:00 Europe/Berlin"),
        (" 2999-07-01T17:00 europe/berlin ", 15, "1 Jul 2999, 17:00 Europe/Berlin"),
        ("2999-07-01 01:00 AoE", 13, "1 Jul 2999, 01:00 AoE"),
        ("2999-07-01T17:00+02:00", 15, "1 Jul 2999, 17:00 UTC+02:00"),
        ("2999-07-01 17:00 -03:00", 20, "1 Jul 2999, 17:00 UTC-03:00"),
        ("2999-07-01 17:00 UTC+2", 15, "1 Jul 2999, 17:00 UTC+02:00"),
        ("2999-07-01 17:30 UTC+05:30", 12, "1 Jul 2999, 17:30 UTC+05:30"),
        ("2999-07-01T17:00:00Z", 17, "1 Jul 2999, 17:00 UTC"),
        (datetime(2999, 7, 1, 17, tzinfo=UTC), 17, "1 Jul 2999, 17:00 UTC"),
    ],
)
def test_a_deadline_keeps_its_zone(given, hour, shown):
    deadline = parse_deadline(given)
    assert deadline.moment == datetime(2999, 7, 1, hour, tzinfo=UTC)
    assert format_time(*deadline) == shown


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("2999-07-01 17:00", "no time zone"),
        ("2999-07-01 UTC", "time of day"),
        ("2999-07-01 17:00 Europe/Atlantis", "known time zone"),
        ("2001-07-01 17:00 UTC", "has passed"),
        ("2099-10-25 02:30 Europe/Berlin", "clocks change"),
    ],
)
def test_an_unclear_deadline_is_refused(given, cause):
    with pytest.raises(UsageError, match=cause):
        parse_deadline(given)
