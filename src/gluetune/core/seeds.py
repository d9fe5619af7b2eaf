"""Derive each random stream from the seed and a purpose, so that none depends on what ran before."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_CPU = torch.device("cpu")


def derive(*purpose: object) -> int:
    """Return a 63-bit seed that is a hash of `purpose`, as in `derive(seed, "dropout", step)`."""
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest()) >> 1


def generator(*purpose: object, device: torch.device = _CPU) -> torch.Generator:
    """Return a torch generator on `device`, seeded with `derive(*purpose)`."""
    return torch.Generator(device).manual_seed(derive(*purpose))


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed torch's global generators, which dropout and initialisers use, and restore them afterwards."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield
