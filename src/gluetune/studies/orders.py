"""What a worker is asked to train, and how it does."""

import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import gluetune
from gluetune.errors import GluetuneError, UsageError
from gluetune.messages import Notice
from gluetune.studies.rows import training_table
from gluetune.studies.settings import Settings, keywords

_BUSY_SECONDS = 120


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
        notice, mistake = Notice(error.code, error.message), isinstance(error, UsageError)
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
        tasks[0], settings = training_table(order.tasks[0], settings)
    if order.held_share:
        settings = settings | {"validation": order.held_share}
    deadline, how = time.monotonic() + _BUSY_SECONDS, "resume"
    while True:
        try:
            given: dict[str, Any] = {**keywords(settings), how: True}
            gluetune.train(*tasks, out=order.out, **given)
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
