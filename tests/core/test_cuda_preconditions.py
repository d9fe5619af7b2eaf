"""torch's own Python code over a fake of its CUDA extension, which refuses what the real one refuses."""

from types import SimpleNamespace

import pytest
import torch

from gluetune.core import devices

SECOND = torch.device("cuda:1")
MB = 2**20


class FakeCuda:
    """Two GPUs, of which only the first has bf16. The allocator has no devices until CUDA is initialised."""

    def __init__(self):
        self.initialised, self.current = False, 0
        self.allocated, self.peaks = [0, 0], [0, 0]

    def initialise(self):
        self.initialised = True

    def allocate(self, index, size):
        self.initialise()
        self.allocated[index] += size
        self.peaks[index] = max(self.peaks[index], self.allocated[index])

    def reset_peak(self, index):
        self._check(index)
        self.peaks[index] = self.allocated[index]

    def stats(self, index):
        self._check(index)
        return {"allocated_bytes": {"all": {"current": self.allocated[index], "peak": self.peaks[index]}}}

    def exchange(self, index):
        previous, self.current = self.current, index
        return previous

    def _check(self, index):
        if not self.initialised:
            raise RuntimeError(f"Invalid device argument {index}: did you call init?")


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    extension = {
        "_cuda_resetPeakMemoryStats": fake.reset_peak,
        "_cuda_memoryStats": fake.stats,
        "_cuda_getDevice": lambda: fake.current,
    }
    for name, function in extension.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    for name, function in {
        "is_available": lambda: True,
        "is_initialized": lambda: fake.initialised,
        "_lazy_init": fake.initialise,
        "_exchange_device": fake.exchange,
        "_maybe_exchange_device": fake.exchange,
        "get_device_properties": lambda index: SimpleNamespace(major=(8, 7)[index]),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.cuda.memory, "is_initialized", lambda: fake.initialised)
    yield fake
    devices.bf16_is_fast.cache_clear()


@pytest.mark.parametrize("name", ["cuda", "cuda:0", "cuda:1"])
def test_a_first_run_is_measured_before_cuda_is_initialised(cuda, name):
    device = torch.device(name)
    devices.reset_peak_memory(device)
    cuda.allocate(device.index or 0, 5 * MB)
    assert devices.peak_memory_mb(device) == 5


def test_a_stage_on_a_gpu_does_not_erase_the_peak_of_its_run(cuda):
    def spike(size):
        cuda.allocate(1, size * MB)
        cuda.allocate(1, -size * MB)

    spike(90)
    devices.reset_peak_memory(SECOND)
    spike(50)
    devices.reset_peak_memory(SECOND)
    spike(20)
    assert [devices.peak_memory_mb(SECOND), devices.peak_memory_mb(SECOND)] == [20, 50]


def test_a_model_that_stays_on_the_host_reports_the_hosts_memory(cuda):
    devices.reset_peak_memory(SECOND)
    assert devices.peak_memory_mb(torch.device("cpu")) > 50


def test_bf16_is_judged_on_the_gpu_that_was_named(cuda):
    assert [devices.bf16_is_fast(torch.device("cuda", index)) for index in (0, 1)] == [True, False]
