"""One study through real workers and a real cluster, with processes killed on the way."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest

import gluetune
from gluetune.studies.design import read_design
from gluetune.studies.jobs import Job
from gluetune.studies.worker import Worker
from tests.support.ray_cluster import family, kill, two_nodes, until
from tests.support.runs import lines

pytestmark = pytest.mark.slow

# An added loss of nothing. Once a file named `hold` exists, the first run to reach its tenth step takes it
# and waits to be interrupted or killed, which is thus sure to happen midway. A timing run leaves it alone: on
# a fast machine it gets that far before it is cut short.
PLUGIN = """
import os, pathlib, signal, time, traceback
from gluetune.extend import Part, Spec, register

def is_timing_run():
    jobs = [frame.f_locals.get("job") for frame, _ in traceback.walk_stack(None)]
    return any(getattr(job, "timing_run", False) for job in jobs)

class Held(Part):
    calls = 0

    def state(self):
        return {{}}  # The count changes no weight, so a checkpoint is right without it.

    def term(self, model, run):
        self.calls += 1
        hold = pathlib.Path({hold!r})
        if self.calls == 10 and not is_timing_run():
            try:
                held = hold.rename(hold.with_name("held"))
            except FileNotFoundError:
                return run.scores.sum() * 0
            usual = signal.signal(signal.SIGINT, lambda *given: (usual(*given), held.unlink()))
            held.write_text(str(os.getpid()))
            while held.exists():
                time.sleep(0.02)
        return run.scores.sum() * 0

register(Spec(name="held", slot="term", build=Held))
"""
ARMS = """
[arms.full]
method = "full+held"
plugin = "held.py"
[arms.lora]
method = "lora"
init_from = "glue/rte"
tasks."reviews.jsonl".search."lora.rank" = [1, 2]
"""


class Driver:
    def __init__(self, file, out, *arguments, environment=None):
        command = [sys.executable, "-m", "gluetune", "study", file, "--out", out, "--json", *arguments]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill(self.process)
        self.process.stdout.close()

    def result(self):
        printed, _ = self.process.communicate(timeout=400)
        assert self.process.returncode == 0, printed
        return json.loads(printed)

    def held(self, hold):
        """The id of the process that waits at its tenth step."""
        note = hold.with_name("held")
        until(lambda: self.process.poll() is not None or (note.exists() and note.read_text()), 400)
        return int(note.read_text())


def predictions(out):
    files = out.glob("[!.]*/*/*/predictions/*")
    return {file.relative_to(out).as_posix(): lines(file) for file in files}


@pytest.fixture
def hold(tmp_path):
    return tmp_path / "hold"


@pytest.fixture
def file(write, home, hold, made_up_data):
    (home / "held.py").write_text(PLUGIN.format(hold=str(hold)))
    shared = f'steps = 12\ncheckpoint_every = 4\ndevice = "cpu"\ndata_dir = "{made_up_data}"'
    return write(ARMS, seeds=[1, 2], train=shared)


def test_the_predictions_are_the_same_wherever_and_however_it_ran(file, hold, tmp_path, capfd):
    local, restarted, remote = (tmp_path / name for name in ("local", "restarted", "remote"))
    assert not gluetune.study(file, out=local, devices="cpu,cpu").failed
    expected = predictions(local)
    assert len(expected) == 4
    assert len({json.dumps(rows) for rows in expected.values()}) == 4

    hold.touch()
    with Driver(file, restarted) as driver:
        driver.held(hold)
        with pytest.raises(gluetune.UsageError, match="Another study is running"):
            gluetune.study(file, out=restarted)
        orphans = family(driver.process)[1:]
        driver.process.kill()
        driver.process.wait()
        until(lambda: not any(map(is_alive, orphans)))
    assert len(predictions(restarted)) < 4
    capfd.readouterr()
    assert not gluetune.study(file, out=restarted).failed
    assert "Resuming from step" in capfd.readouterr().err
    assert predictions(restarted) == expected

    pytest.importorskip("ray")
    hold.touch()
    with ExitStack() as stack:
        cluster = stack.enter_context(two_nodes())
        driver = stack.enter_context(
            Driver(file, remote, "--ray", cluster.address, environment=cluster.environment)
        )
        victim = driver.held(hold)
        assert cluster.outward_sockets() == []
        assert victim in [member.pid for member in family(cluster.nodes["second"])]
        # The node works from copies: its record of the run names no file of the driver's.
        (begun,) = cluster.scratch("second").glob("gluetune-*/run/run.json")
        assert str(cluster.scratch("second")) in begun.read_text()
        assert str(tmp_path) not in begun.read_text()
        kill(cluster.nodes["second"])
        cluster.add("third")
        driver.result()
    assert predictions(remote) == expected
    assert str(cluster.scratch("head").parent) not in "".join(map(Path.read_text, remote.rglob("run.json")))
    here, there = (gluetune.load(out / "lora/reviews/seed-2") for out in (local, remote))
    assert here.predict(["good film"]) == there.predict(["good film"])


def test_a_run_whose_process_is_killed_goes_on_from_its_checkpoint(file, hold, tmp_path):
    settings = read_design(file).cells[0].candidates[0]
    job = Job((file.with_name("reviews.jsonl"),), settings, tmp_path / "run")
    hold.touch()
    with ThreadPoolExecutor() as threads, closing(Worker()) as worker:
        outcome = threads.submit(worker.run, job)
        note = hold.with_name("held")
        until(lambda: outcome.done() or (note.exists() and note.read_text()))
        assert not outcome.done(), outcome.result()
        psutil.Process(int(note.read_text())).kill()
        assert outcome.result().error is None
    assert [entry["step"] for entry in lines(job.out / "log.jsonl")] == list(range(1, 13))


def is_alive(process):
    return process.is_running() and process.status() != "zombie"
