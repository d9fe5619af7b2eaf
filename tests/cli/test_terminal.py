"""What reaches a pipe or a terminal."""

import io
import os
import subprocess
import sys

import pytest

import gluetune
from gluetune.cli import run as run_command
from tests.support.tables import messages, write_csv

ESCAPE = "\x1b]0;hello\x07\x1b[2J"


def piped(*arguments):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    command = [sys.executable, "-m", "gluetune", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, check=True).stdout.decode("utf-8")


def test_help_survives_a_windows_code_page():
    assert "δ" in piped("train", "--help")


def test_piped_predictions_are_utf_8_whatever_the_code_page(tmp_path):
    run = gluetune.train(messages(30), method="tfidf", out=tmp_path / "run")
    assert "fee 🙂" in piped("predict", run.path, write_csv(tmp_path / "new.csv", [{"text": "fee 🙂"}]))


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("command", ["train", "check", "predict", "evaluate"])
def test_escapes_in_labels_do_not_reach_a_terminal(tmp_path, monkeypatch, capsys, command):
    rows = [row | {"label": row["label"] + ESCAPE} for row in messages(30)]
    table, out = write_csv(tmp_path / "rows.csv", rows), tmp_path / "run"
    gluetune.train(table, method="tfidf", out=out)
    other_labels = write_csv(tmp_path / "other.csv", [row | {"label": ESCAPE + row["text"]} for row in rows])
    arguments = {
        "train": [table, "--method", "tfidf", "--out", out, "--overwrite"],
        "check": [table],
        "predict": [out, table],
        "evaluate": [out, other_labels],
    }
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    run_command([command, *map(str, arguments[command])])
    shown = terminal.getvalue() + capsys.readouterr().err
    assert "hello" in shown and "\x1b" not in shown and "\x07" not in shown
