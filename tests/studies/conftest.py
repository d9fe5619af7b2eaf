import json
import shutil

import pytest

from tests.support.tiny import BAD, GOOD


@pytest.fixture
def home(tmp_path, tiny, monkeypatch):
    """A folder with a model and a table of 64 rows, which is not the working directory."""
    monkeypatch.delenv("GLUETUNE_DATA", raising=False)
    (folder := tmp_path / "home").mkdir()
    shutil.copytree(tiny("bert"), folder / "bert")
    rows = [
        {"text": f"{'very ' * times}{word} {thing}", "label": label}
        for label, words in (("great", GOOD), ("terrible", BAD))
        for word in words
        for thing in ("film", "meal", "trip", "book")
        for times in (0, 1)
    ]
    (folder / "reviews.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture
def write(home):
    """Writes a study's file, with quick defaults, and returns its path."""

    def study_file(arms, *, tasks=("reviews.jsonl",), seeds=(1,), top="", train="steps = 3"):
        (file := home / "study.toml").write_text(
            f"format = 1\ntasks = {json.dumps(tasks)}\nseeds = {json.dumps(seeds)}\n{top}\n"
            f'[train]\nmodel = "bert"\nprecision = "fp32"\nbatch_size = 8\n{train}\n{arms}'
        )
        return file

    return study_file
