"""No command destroys a file unasked, and a run that fails leaves the one that it was to replace."""

import errno
import os
import resource
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager

import pytest
from xlsxwriter import Workbook

import gluetune
from gluetune.data.tables.writing import write_table
from tests.support import runs
from tests.support.tables import messages, write_csv


@pytest.fixture
def table(tmp_path):
    return write_csv(tmp_path / "tickets.csv", messages(60))


@pytest.fixture
def run(table, tmp_path):
    return gluetune.train(table, method="tfidf", out=tmp_path / "model")


@pytest.fixture
def new(tmp_path):
    return write_csv(tmp_path / "new.csv", messages(6, start=100))


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_workbook_is_not_replaced_by_its_own_predictions(cli, run, tmp_path):
    with Workbook(book := tmp_path / "book.xlsx") as workbook:
        for name in ("Old", "New"):
            workbook.add_worksheet(name).write_column(0, 0, ["text", "the fee is wrong"])
    before = book.read_bytes()
    for more in ([], ["--overwrite"]):
        status, _ = cli("predict", run.path, book, "--sheet", "New", "--out", book, *more)
        assert (status, book.read_bytes()) == (2, before)


@pytest.mark.parametrize("link", [None, os.symlink, os.link], ids=["same", "symbolic", "hard"])
def test_an_input_or_a_training_file_is_never_a_target(cli, run, table, new, tmp_path, link):
    for protected in (table, new, run.path / "log.jsonl", run.path / "predictions" / "validation.jsonl"):
        target = tmp_path / f"link-{protected.name}" if link else protected
        if link and not (link is os.link and run.path in protected.parents):
            link(protected, target)
        elif link:
            continue  # Replacing another hard link to a run's file leaves the run's own as it is.
        before = protected.read_bytes()
        for more in ([], ["--overwrite"]):
            status, answer = cli("predict", run.path, new, "--out", target, *more)
            assert (status, protected.read_bytes()) == (2, before)
            assert answer["error"]["code"] == "bad_output"


def test_the_tables_of_an_ensembles_members_are_never_a_target(cli, run, new, tmp_path):
    table = write_csv(tmp_path / "later" / "tickets.csv", messages(60, start=200))
    other = gluetune.train(table, method="tfidf", out=tmp_path / "other")
    both = gluetune.ensemble(run, other, out=tmp_path / "both")
    assert cli("predict", both.path, new, "--out", table, "--overwrite")[1]["error"]["code"] == "bad_output"


def test_a_table_that_a_methods_option_named_is_never_a_target(cli, train, run, table, new, tmp_path):
    more = write_csv(tmp_path / "more.csv", messages(6, start=200))
    student = train(table, method="distill", teacher=run, options={"distill.unlabelled": str(more)})
    assert cli("predict", student.path, new, "--out", more, "--overwrite")[1]["error"]["code"] == "bad_output"


def test_a_split_of_a_folder_is_an_input_but_its_neighbour_is_not(cli, run, tmp_path):
    split = write_csv(tmp_path / "data" / "test.csv", messages(6, start=100))
    assert cli("predict", run.path, split.parent, "--out", split, "--overwrite")[0] == 2
    for _ in range(2):
        assert (
            cli("predict", run.path, split.parent, "--out", split.with_name("out.csv"), "--overwrite")[0] == 0
        )


@pytest.mark.parametrize("command", ["predict", "check", "compare", "compare.md", "published", "report.html"])
def test_any_other_file_needs_overwrite(cli, run, table, new, tmp_path, command):
    command, _, suffix = command.partition(".")
    inputs = {"predict": [run.path, new], "check": [table], "published": ["rte"]}.get(command, [run.path])
    (target := tmp_path / f"edited.{suffix or 'csv'}").write_text("a week of work")
    status, answer = cli(command, *inputs, "--out", target)
    assert (status, answer["error"]["code"], target.read_text()) == (2, "file_exists", "a week of work")
    assert cli(command, *inputs, "--out", target, "--overwrite")[0] == 0
    assert target.read_text("utf-8") != "a week of work"


def test_a_generated_page_and_an_empty_file_need_no_overwrite(cli, run, new, tmp_path):
    (tmp_path / "empty.csv").touch()
    assert cli("predict", run.path, new, "--out", tmp_path / "empty.csv")[0] == 0
    for _ in range(2):
        assert cli("report", run.path)[0] == cli("report", run.path, "--out", tmp_path / "page.html")[0] == 0


def test_a_replaced_file_keeps_its_mode_and_a_link_stays_a_link(tmp_path):
    (real := tmp_path / "real.csv").write_text("old")
    real.chmod(0o640)
    (link := tmp_path / "link.csv").symlink_to(real)
    write_table(link, [{"a": 1}])
    assert link.is_symlink() and real.read_text() == "a\n1\n"
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


@pytest.mark.parametrize("record", ['{"experiment": 7}', '{"format": "yolo"}', "not JSON"])
def test_another_tools_folder_is_not_overwritten(cli, table, tmp_path, record):
    (theirs := tmp_path / "theirs").mkdir()
    for name, text in (("run.json", record), ("log.jsonl", "{}"), ("weights.safetensors", "precious")):
        (theirs / name).write_text(text)
    before = contents(theirs)
    status, _ = cli("train", table, "--method", "tfidf", "--out", theirs, "--overwrite")
    assert (status, contents(theirs)) == (2, before)


def test_a_replacement_that_diverges_leaves_the_old_run(train):
    old = train()
    before = contents(old.path)
    with pytest.raises(gluetune.RunError, match="no score"):
        train(lr=1e30, overwrite=True)
    assert contents(old.path) == before


def test_a_stopped_replacement_resumes_while_the_old_run_still_answers(train):
    old, unbroken = train(method="lora"), train(seed=1, out="unbroken")
    (old.path / "notes.txt").write_text("mine")
    answers = old.predict(["good"])
    with runs.after_step(3, runs.crash), pytest.raises(runs.Crash):
        train(seed=1, overwrite=True, checkpoint_every=1)
    assert gluetune.load(old.path).predict(["good"]) == answers
    resumed = train(seed=1, resume=True)
    assert (resumed.path, resumed.resumed_from_step) == (old.path, 2)
    runs.assert_same_weights(resumed, unbroken)
    assert contents(resumed.path).keys() == {
        *contents(unbroken.path),
        (old.path / "notes.txt").relative_to(old.path),
    }


def test_a_replacement_that_dies_while_it_is_moved_in_is_finished_by_resume(train, monkeypatch):
    old, unbroken = train(method="lora"), train(seed=1, out="unbroken")
    replace = os.replace

    def die_at_the_record(source, target):
        if os.fspath(source).endswith("run.json"):
            raise runs.Crash
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(runs.Crash):
        patch.setattr(os, "replace", die_at_the_record)
        train(seed=1, overwrite=True)
    with pytest.raises(gluetune.UsageError, match="--resume"):
        gluetune.load(old.path)
    runs.assert_same_weights(train(seed=1, resume=True), unbroken)


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGHUP"])
def test_being_stopped_leaves_no_draft(tmp_path, ending):
    script = (
        f"import os, pathlib, signal\nending = signal.{ending}\nsignal.signal(ending, signal.SIG_DFL)\n"
        "from gluetune.data.tables.writing import write_table\n"
        "rows = ({'a': row == 9000 and os.kill(os.getpid(), ending)} for row in range(20_000))\n"
        "write_table(pathlib.Path('out.csv'), rows)"
    )
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert ended.returncode != 0 and list(tmp_path.iterdir()) == []


@contextmanager
def files_of_at_most(size):
    """The system then refuses to write more, as it does on a full disk."""
    usual, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_names_resume_which_then_works(train, tmp_path):
    unbroken = train(out="unbroken")
    with files_of_at_most(50_000), pytest.raises(gluetune.RunError, match="--resume") as failure:
        train()
    assert failure.value.code == "disk_full" and not list((tmp_path / "run").glob(".*"))
    runs.assert_same_weights(train(resume=True), unbroken)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx", "parquet"])
def test_a_full_disk_keeps_the_old_table(tmp_path, suffix):
    (target := tmp_path / f"out.{suffix}").write_text("old")
    with files_of_at_most(2000), pytest.raises(gluetune.RunError, match=os.strerror(errno.EFBIG)[:8]):
        write_table(target, messages(1000))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
