"""Replacing an export loses neither it nor any other file."""

import itertools
import json
import os
import shutil

import pytest

import gluetune
from gluetune import UsageError
from gluetune.exporting.folder import ExportFolder, write_manifest

EARLIER = {"README.md": "old card", "model.onnx": "old model", "model.onnx.data": "old weights"}
LATER = {"README.md": "new card", "model.onnx": "new model", "tokenizer.json": "new tokenizer"}


def export(folder, files):
    with ExportFolder(folder, overwrite=True).drafting() as draft:
        for name, text in files.items():
            (draft / name).write_text(text)
        write_manifest(draft, {"export": "onnx"})


def contents(folder):
    return {str(path.relative_to(folder)): path.is_dir() or path.read_text() for path in folder.rglob("*")}


@pytest.fixture
def out(tmp_path):
    export(tmp_path / "out", EARLIER)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    return tmp_path / "out"


def at_each_rename(monkeypatch, act):
    rename, count = os.rename, itertools.count()
    monkeypatch.setattr(os, "rename", lambda *paths: (act(next(count)), rename(*paths)))


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), PermissionError(13, "Permission denied")])
@pytest.mark.parametrize("moment", range(4))
def test_a_failure_or_a_stop_leaves_the_earlier_export(out, monkeypatch, failure, moment):
    def fail(count):
        if count == 2 * moment + 1:
            raise failure

    before = contents(out)
    at_each_rename(monkeypatch, fail)
    with pytest.raises((KeyboardInterrupt, UsageError)):
        export(out, LATER)
    assert contents(out) == before and list(out.parent.iterdir()) == [out]


def test_after_a_kill_at_any_moment_the_next_export_finds_the_earlier_one(out, tmp_path, monkeypatch):
    before = contents(out)
    with monkeypatch.context() as patch:
        at_each_rename(patch, lambda count: shutil.copytree(out, tmp_path / f"killed-{count}"))
        export(out, LATER)
    killed = list(tmp_path.glob("killed-*"))
    assert len(killed) == 8
    for folder in killed:
        with pytest.raises(UsageError, match="already holds an export"):
            ExportFolder(folder, overwrite=False).check_free()
        assert contents(folder) == before


def test_only_the_earlier_exports_files_go_and_a_mode_stays(out):
    (out / "model.onnx").chmod(0o600)
    export(out, LATER)
    assert contents(out).keys() == {*LATER, "notes.txt", "gluetune.json"}
    assert (out / "model.onnx").read_text() == "new model" and (
        out / "model.onnx"
    ).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("make", [lambda path: path.write_text("mine"), lambda path: path.mkdir()])
def test_a_file_that_no_export_wrote_is_never_replaced(out, make):
    make(out / "tokenizer.json")
    before = contents(out)
    with pytest.raises(UsageError, match=r"would replace tokenizer\.json"):
        export(out, LATER)
    assert contents(out) == before


def test_a_list_of_files_alone_is_no_export(out):
    (out / "gluetune.json").write_text(json.dumps({"files": ["notes.txt"]}))
    with pytest.raises(UsageError, match="is not an export"):
        export(out, LATER)
    assert (out / "notes.txt").exists()


def test_two_exports_do_not_share_a_folder(out):
    with pytest.raises(UsageError, match="Another export"), ExportFolder(out, overwrite=True).drafting():
        export(out, LATER)
    assert (out / "model.onnx").read_text() == "old model"


def test_a_runs_own_base_model_is_never_replaced(train, tmp_path):
    base = tmp_path / "base"
    gluetune.export(train(out="first", steps=1), format="transformers", out=base, limit=2)
    run = train(model=str(base), method="lora", steps=1)
    with pytest.raises(UsageError, match="cannot load without it"):
        gluetune.export(run, format="peft", out=base, overwrite=True, limit=2)
