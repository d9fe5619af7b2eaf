"""What a worker is asked to train, and how it does."""

import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from gluetune.api.train import train_request
from gluetune.errors import GluetuneError, UsageError
from gluetune.messages import Notice
from gluetune.pipeline.destination import Destination
from gluetune.runs.record import SPLIT_VERSION
from gluetune.studies.rows import training_table
from gluetune.studies.settings import Settings, request_of

_BUSY_SECONDS = 120
_DISK_FULL = "The disk is full. Free some space, and repeat the command to go on from the last checkpoint."


@dataclass(frozen=True)
class Order:
    tasks: tuple[str | Path, ...]
    settings: Settings
    out: Path
    #: Score on this share of the training rows, in place of the reported ones, and keep no weights.
    held_share: float | None = None
    #: The reported rows must be cut from the training rows first.
    carved: bool = False
    #: Stop after a few steps, which have then been timed.
    pilot: bool = False
    split_version: int = SPLIT_VERSION


class Outcome(NamedTuple):
    seconds: float
    error: Notice | None = None
    #: The error lies in what was asked for.
    mistake: bool = False


class Pool(Protocol):
    """Somewhere to train."""

    #: How many runs it trains at once.
    size: int

    def submit(self, order: Order) -> None: ...

    def wait(self) -> tuple[Order, Outcome]:
        """The next order to end. Its `out` holds whatever it wrote."""


def perform(order: Order) -> Outcome:
    started = time.monotonic()
    try:
        _train(order)
    except GluetuneError as error:
        # A run's own remedy names flags of `train`, which a study does not have.
        message = _DISK_FULL if error.code == "disk_full" else error.message
        notice, mistake = Notice(error.code, message), isinstance(error, UsageError)
    except Exception as error:
        traceback.print_exception(error)
        notice, mistake = Notice("internal_error", f"{type(error).__name__}: {error}"), False
    else:
        return Outcome(time.monotonic() - started)
    return Outcome(time.monotonic() - started, notice, mistake)


def _train(order: Order) -> None:
    tasks: list[object] = list(order.tasks)
    settings = order.settings
    if order.carved:
        tasks[0], settings = training_table(order.tasks[0], settings, order.split_version)
    if order.held_share:
        settings = settings | {"validation": order.held_share}
    # A trial's few rows are better drawn by class, and a hash would pick rows that are already held out.
    split_version = 1 if order.held_share else order.split_version
    deadline, how = time.monotonic() + _BUSY_SECONDS, "resume"
    while True:
        try:
            destination = Destination(order.out, resume=how == "resume", overwrite=how == "overwrite")
            train_request(tasks, *request_of(settings), destination, time.monotonic(), split_version)
            break
        except UsageError as error:
            if error.code == "other_run" and how == "resume":  # Half-made before its files were moved.
                how = "overwrite"
            elif error.code == "run_busy" and time.monotonic() < deadline:
                time.sleep(1)  # The worker of a study that was killed is still saving its checkpoint.
            else:
                raise
    for weights in order.out.rglob("*.safetensors") if order.held_share else ():
        weights.unlink()
