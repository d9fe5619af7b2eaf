"""Collective operations for data-parallel training under `torchrun`.

Outside `collective()`, a process counts as rank 0 of 1, so the same code serves a single process.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from itertools import compress
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gluetune.errors import RunError

_Item = TypeVar("_Item")
# The timeout is long because the other ranks wait while rank 0 reads data, trains stages or scores.
_TIMEOUT = timedelta(days=7)
_collective = ContextVar("collective", default=False)


@contextmanager
def process_group() -> Iterator[None]:
    """Join the process group for the duration of the block. CUDA tensors use NCCL, and others use gloo."""
    started_here = not dist.is_initialized()
    if started_here:
        nccl = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=_TIMEOUT)
    try:
        yield
    finally:
        if started_here:
            dist.destroy_process_group()


@contextmanager
def collective() -> Iterator[None]:
    """Mark a block that all the ranks run together, so each of them must make the same collective calls."""
    token = _collective.set(True)
    try:
        yield
    finally:
        _collective.reset(token)


def rank() -> int:
    return dist.get_rank() if _collective.get() else 0


def world_size() -> int:
    return dist.get_world_size() if _collective.get() else 1


def shard(rows: Sequence[_Item]) -> Sequence[_Item]:
    """Return this rank's part of `rows`."""
    return rows[rank() :: world_size()]


def all_reduce(values: Tensor) -> Tensor:
    """Return the sum of `values` over all the ranks."""
    if world_size() > 1:
        dist.all_reduce(values := values.detach().clone())
    return values


def all_reduce_gradients(parameters: Iterable[nn.Parameter]) -> None:
    """Sum each parameter's gradient over all the ranks, in place.

    A parameter that no rank used keeps no gradient, since even a zero gradient would move it under AdamW.
    """
    if world_size() == 1:
        return
    parameters = list(parameters)
    has_gradient = torch.tensor([int(parameter.grad is not None) for parameter in parameters])
    pending = []
    for parameter in compress(parameters, all_reduce(has_gradient).tolist()):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        pending.append(dist.all_reduce(parameter.grad, async_op=True))
    for work in pending:
        work.wait()


def broadcast(message: bytes = b"") -> bytes:
    """Send `message` from rank 0 to every rank, and return it."""
    length = torch.tensor(len(message))
    try:
        dist.broadcast(length, 0)
    except RuntimeError as error:  # The other ranks wait here whenever rank 0 works alone.
        raise RunError("process_lost", "Another of the run's processes stopped. See its message.") from error
    content = bytearray(message) or bytearray(int(length))
    if content:
        dist.broadcast(torch.frombuffer(content, dtype=torch.uint8), 0)
    return bytes(content)
