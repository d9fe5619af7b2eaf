"""The script that reruns published rows, its plan, and the record that `published` shows."""

import csv
import importlib.util
import json
import shlex
from pathlib import Path

import pytest
from filelock import FileLock

import gluetune
from gluetune.analysis.published import listing
from gluetune.analysis.published.rows import Reproduction, published_rows
from gluetune.cli import run
from gluetune.errors import Interrupted
from gluetune.pipeline import scoring
from tests.docs.pages import ROOT

_spec = importlib.util.spec_from_file_location("reproduce", ROOT / "benchmarks/reproduce.py")
script = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(script)

PLAN = script.read_plan(script.PLAN)
PLANNED = [rerun for rerun in PLAN.values() if rerun.minutes]
SMALL_PLAN = """
["sst2/swem"]
minutes = 2
changes = "--set vectors.source=random"
departure = "The vectors are random."
cause = "They know nothing."

["sst2/towe"]
minutes = 1
changes = "--set towe.passes=0"
departure = "It cannot work."
"""


@pytest.fixture
def reproduce(add_stand_ins, tmp_path):
    """Runs the script on `SMALL_PLAN`, and returns its exit status and the record."""
    (tmp_path / "plan.toml").write_text(SMALL_PLAN)

    def call(*arguments):
        status = script.main([*arguments, "--plan", "plan.toml", "--record", "record.json", "--work", "work"])
        return status, json.loads(Path("record.json").read_text())

    return call


def test_a_change_replaces_the_setting_that_it_names():
    step = shlex.split("gluetune train rte --model a --steps 9 --set x.y=1 --set x.z=2 --allow-pickle")
    changed = script.changed(step, shlex.split("--epochs 1 --set x.z=3 --model b --limit 5"))
    assert (
        shlex.join(changed)
        == "gluetune train rte --model b --epochs 1 --set x.y=1 --set x.z=3 --allow-pickle --limit 5"
    )


def test_the_score_over_seeds_is_recorded_and_a_failing_row_stops_no_other(reproduce):
    status, record = reproduce("--seeds", "2")
    assert (status, list(record)) == (1, ["sst2/swem"])
    ours = record["sst2/swem"]
    results = [json.loads(file.read_text())["result"] for file in Path("work").glob("**/swem-test/run.json")]
    assert [(result["split"], result["n"]) for result in results] == [("test", 1821)] * 2
    assert ours["score"] == pytest.approx(sum(result["score"] for result in results) / 2, abs=0.01)
    assert ours["gap"] == pytest.approx(ours["score"] - 84.3, abs=0.011)
    assert (ours["seeds"], ours["departures"]) == ([0, 1], ["The vectors are random."])
    assert ours["cause"] == "They know nothing."
    assert "--set vectors.source=random && gluetune evaluate" in ours["command"]


def test_a_run_that_was_cut_off_goes_on_and_a_finished_one_is_not_repeated(reproduce, monkeypatch, caplog):
    def stop(*_):
        raise Interrupted("Stopped.", 15)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(scoring, "calibrate_and_predict", stop)
        reproduce("sst2/sw*")
    status, record = reproduce("sst2/swem")
    assert (status, list(record)) == (0, ["sst2/swem"])
    assert "Resuming from step 2" in caplog.text
    monkeypatch.setattr(script, "measure", None)
    assert reproduce("sst2/swem") == (0, record)


def test_a_row_that_another_copy_is_running_is_skipped_but_listed(reproduce, capsys):
    with FileLock("work/sst2/swem.lock"):
        assert reproduce("sst2/swem") == reproduce("--list") == (0, {})
    assert "2 rows are left, of about 3 minutes" in capsys.readouterr().out


def test_a_finishing_row_keeps_a_cause_that_was_recorded_while_it_ran(reproduce, monkeypatch):
    def measure(rerun, *_):
        given = {"score": 70, "interval": None, "seeds": [0], "gap": -9, "departures": [], "minutes": 1}
        other = Reproduction(command=PLAN["sst2/lstm"].command, cause="It was found meanwhile.", **given)
        Path("record.json").write_bytes(script.REPRODUCTIONS.dump_json({"sst2/lstm": other}))
        return Reproduction(command=rerun.command, **given)

    monkeypatch.setattr(script, "measure", measure)
    _, record = reproduce("sst2/swem")
    causes = {id: result["cause"] for id, result in record.items()}
    assert causes == {"sst2/lstm": "It was found meanwhile.", "sst2/swem": "They know nothing."}


def test_a_trial_is_shown_and_not_recorded(reproduce, capsys):
    assert reproduce("sst2/swem", "--try", "--lr 0.1") == (0, {})
    assert "`--lr 0.1`" in capsys.readouterr().out


def test_the_plan_says_how_each_changed_row_departs():
    assert len(PLANNED) >= 32
    for rerun in PLANNED:
        assert bool(rerun.changes) == bool(rerun.departure), rerun.row.id


@pytest.mark.slow
@pytest.mark.parametrize("rerun", [each for each in PLANNED if each.changes], ids=lambda rerun: rerun.row.id)
def test_a_changed_command_is_accepted(rerun, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GLUETUNE_DATA", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert cli(*rerun.steps()[0][1:])[1]["error"]["code"] == "missing_data"


def test_the_record_is_of_todays_commands_and_explains_its_large_gaps():
    for id, result in script.read_record(script.RECORD).items():
        rerun = PLAN[id]
        assert result.command in (rerun.command, rerun.unchanged().command), f"Rerun {id}."
        assert result.gap == pytest.approx(result.score - rerun.row.score, abs=0.011)
        assert not script.lacks_cause(result), f"Find the cause of the gap of {id}, and add it to the plan."


def test_published_shows_a_rerun_in_every_form(monkeypatch, tmp_path, capsys):
    rerun = Reproduction(
        score=61.25,
        interval=(55.0, 67.0),
        seeds=[0, 1],
        command="gluetune train glue/rte --model small",
        gap=-10.65,
        departures=["It is smaller."],
        cause="Size explains it.",
        minutes=3,
    )
    rows = [
        row.model_copy(update={"reproduced": rerun if row.id == "rte/ft" else None})
        for row in published_rows()
    ]
    monkeypatch.setattr(listing, "published_rows", lambda: rows)
    shown = {row["id"]: row["reproduced"] for row in gluetune.published("rte").to_json()["rows"]}
    assert (shown["rte/ft"]["score"], shown["rte/ft"]["seeds"], shown["rte/pt"]) == (61.25, [0, 1], None)

    for name in ("page.html", "table.csv"):
        assert len(gluetune.published(where="reproduced=*", out=tmp_path / name).rows) == 1
    (cells,) = csv.DictReader((tmp_path / "table.csv").read_text("utf-8-sig").splitlines())
    assert (cells["reproduced_score"], cells["reproduced_gap"]) == ("61.25", "-10.65")
    assert run(["published", "rte"]) == 0
    printed = capsys.readouterr().out
    assert "~61.2 (55.0 to 67.0) -10.7" in printed
    for text in (printed, (tmp_path / "page.html").read_text("utf-8")):
        assert rerun.command in text
        assert "It is smaller. Size explains it." in text


def test_rows_are_filtered_and_tabulated_by_their_reruns(monkeypatch):
    rows = [row.model_copy(update={"reproduced": None}) for row in published_rows() if row.command][:4]
    for row, gap, departures in zip(rows, (0.0, -3.0, -1.0), ([], [], ["It is smaller."]), strict=False):
        given = {"score": row.score + gap, "interval": None, "seeds": [0], "command": "", "minutes": 1}
        row.reproduced = Reproduction(gap=gap, departures=departures, **given)
    monkeypatch.setattr(listing, "published_rows", lambda: rows)

    def gaps(*where):
        return sorted(gluetune.published(where=where).to_pandas()["reproduced_gap"])

    assert gaps("reproduced_gap>=-2.5") == [-1, 0]
    assert gaps("reproduced_gap>=-2.5", "reproduced_departures=none") == [0]
    assert gaps("reproduced_departures=*smaller*") == [-1]
