"""Which run a peak is counted for. The blocks are far larger than anything else that these runs allocate."""

import gc
import json
import platform
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch

import gluetune
from gluetune.core import devices
from gluetune.core.memory import keep_freed_gradients
from tests.support import runs

CPU = torch.device("cpu")
BLOCK_MB = 200


def block():
    return torch.ones(BLOCK_MB * 2**20, dtype=torch.uint8)


def resident_mb():
    return psutil.Process().memory_info().rss / 2**20


def idle_peak():
    devices.reset_peak_memory(CPU)
    return devices.peak_memory_mb(CPU)


@pytest.fixture(params=["this system", "a system that cannot reset its peak"])
def spike(request, monkeypatch, tmp_path):
    """Returns a function that holds a block for a moment."""
    if request.param == "this system" and sys.platform == "linux":
        return lambda: block().numel()
    monkeypatch.setattr("gluetune.core.memory._CLEAR_REFS", tmp_path / "absent" / "clear_refs")
    monkeypatch.setattr("gluetune.core.memory._lifetime_peak", lambda: 2**50)
    monkeypatch.setattr("gluetune.core.memory._METER._measurements", [])
    sampled, memory_info = threading.Semaphore(0), psutil.Process.memory_info

    def counted(process):
        sampled.release()
        return memory_info(process)

    def hold_until_sampled():
        held = block()
        with monkeypatch.context() as patches:
            patches.setattr(psutil.Process, "memory_info", counted)
            assert sampled.acquire(timeout=30) and sampled.acquire(timeout=30)
        while sampled.acquire(blocking=False):
            pass
        return held.numel()

    return hold_until_sampled


def test_a_run_does_not_inherit_the_peak_of_the_one_before(spike):
    devices.reset_peak_memory(CPU)
    spike()
    first = devices.peak_memory_mb(CPU)
    assert first - idle_peak() > BLOCK_MB / 2


@pytest.mark.parametrize("spike_is", ["before the stage", "in the stage", "after the stage"])
def test_a_run_includes_its_stage_and_the_stage_has_its_own_peak(spike, spike_is):
    high = idle_peak() + BLOCK_MB / 2

    def reach(place):
        if place == spike_is:
            spike()

    devices.reset_peak_memory(CPU)
    reach("before the stage")
    devices.reset_peak_memory(CPU)
    reach("in the stage")
    stage = devices.peak_memory_mb(CPU)
    reach("after the stage")
    assert devices.peak_memory_mb(CPU) > high
    assert (stage > high) == (spike_is == "in the stage")


def test_a_run_that_failed_leaves_no_peak_to_the_next(spike):
    high = idle_peak() + BLOCK_MB / 2
    devices.reset_peak_memory(CPU)
    spike()
    assert idle_peak() < high < devices.peak_memory_mb(CPU)


def test_a_run_that_raises_a_peak_that_cannot_be_reset_gets_that_exact_figure(monkeypatch, tmp_path):
    monkeypatch.setattr("gluetune.core.memory._CLEAR_REFS", tmp_path / "absent" / "clear_refs")
    monkeypatch.setattr("gluetune.core.memory._METER._measurements", [])
    monkeypatch.setattr("gluetune.core.memory._lifetime_peak", lambda: 2**40)
    devices.reset_peak_memory(CPU)
    monkeypatch.setattr("gluetune.core.memory._lifetime_peak", lambda: 2**41)
    assert devices.peak_memory_mb(CPU) == 2**21
    assert "peak memory" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_memory_that_glibc_kept_from_an_earlier_run_is_not_counted():
    before = idle_peak()
    keep_freed_gradients()
    block()
    assert resident_mb() > before + BLOCK_MB / 2 > idle_peak()


def test_an_earlier_model_that_awaits_the_garbage_collector_is_not_counted():
    before = idle_peak()
    gc.disable()
    try:
        cycle = [block()]
        cycle.append(cycle)
        del cycle
        assert resident_mb() > before + BLOCK_MB / 2 > idle_peak()
    finally:
        gc.enable()


def test_each_run_and_evaluation_records_its_own_peak(train, reviews, tmp_path):
    train(out="warm-up", steps=1)
    with runs.after_step(1, lambda _model: block()):
        large = train(out="large")
    low = large.cost.peak_memory_mb - BLOCK_MB / 2
    assert train(out="small").cost.peak_memory_mb < low
    block()
    gluetune.evaluate(large.path, reviews, out=tmp_path / "scored")
    assert json.loads((tmp_path / "scored" / "run.json").read_text())["cost"]["peak_memory_mb"] < low


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
def test_a_worker_does_not_inherit_the_peak_of_the_process_that_started_it():
    script = (
        "import psutil, torch; from gluetune.core import devices; cpu = torch.device('cpu'); "
        "devices.reset_peak_memory(cpu); "
        "print(devices.peak_memory_mb(cpu) - psutil.Process().memory_info().rss / 2**20)"
    )
    held = [block(), block()]
    excess = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    assert held and float(excess) < BLOCK_MB / 2
