"""The processes that `torchrun` started, which share each step's rows. Alone, all of this does nothing."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as group
from torch import Tensor, nn

from gluetune.errors import RunError

_Item = TypeVar("_Item")
# The others wait while the first process reads data, trains sources or scores.
_TIMEOUT = timedelta(days=7)
_collective = ContextVar("together", default=False)


@contextmanager
def process_group() -> Iterator[None]:
    """Connect to the other processes. Tensors on a CUDA device go through NCCL, and the rest through gloo."""
    ours = not group.is_initialized()
    if ours:
        nccl = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        group.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=_TIMEOUT)
    try:
        yield
    finally:
        if ours:
            group.destroy_process_group()


@contextmanager
def collective() -> Iterator[None]:
    """Inside, every process must make the same calls. Outside, the first one works alone."""
    token = _collective.set(True)
    try:
        yield
    finally:
        _collective.reset(token)


def rank() -> int:
    return group.get_rank() if _collective.get() else 0


def world_size() -> int:
    return group.get_world_size() if _collective.get() else 1


def shard(rows: Sequence[_Item]) -> Sequence[_Item]:
    return rows[rank() :: world_size()]


def all_reduce(values: Tensor) -> Tensor:
    """The sum of each process's `values`."""
    if world_size() > 1:
        group.all_reduce(values := values.detach().clone())
    return values


def all_reduce_gradients(parameters: Iterable[nn.Parameter]) -> None:
    """A parameter that no process used keeps no gradient, since a zero one would move it under AdamW."""
    if world_size() == 1:
        return
    every = list(parameters)
    users = all_reduce(torch.tensor([int(parameter.grad is not None) for parameter in every])).tolist()
    pending = []
    for parameter in (parameter for parameter, count in zip(every, users, strict=True) if count):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        pending.append(group.all_reduce(parameter.grad, async_op=True))
    for work in pending:
        work.wait()


def broadcast(message: bytes = b"") -> bytes:
    """The first process's `message`, in every process."""
    length = torch.tensor(len(message))
    try:
        group.broadcast(length, 0)
    except RuntimeError as error:  # The others wait here whenever the first process works alone.
        raise RunError("process_lost", "Another of the run's processes stopped. See its message.") from error
    content = bytearray(message) or bytearray(int(length))
    if content:
        group.broadcast(torch.frombuffer(content, dtype=torch.uint8), 0)
    return bytes(content)
