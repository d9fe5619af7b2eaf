"""What `--epsilon` asks of a request, and what it keeps out of a run."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gluetune.data.tables.options import TableOptions
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.methods import plan
from gluetune.recipes.request import Request
from gluetune.recipes.spec import Spec
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Privacy
from gluetune.tasks.catalog import find as find_benchmark

#: In place of the training rows' hash, against which anyone could test a guess at a row.
NO_FINGERPRINT = "private"


def check_request(request: Request, named: Sequence[Spec], task: Any, table: TableOptions) -> None:
    """Refuse whatever would look at the private rows outside the mechanism."""
    if request.epsilon is None:
        if request.delta is not None:
            raise UsageError("bad_option", "--delta belongs to a privacy budget. Give --epsilon too.")
        return
    _check_step(request, named)
    reasons = {
        "--shots": request.shots and "it picks rows by their private labels. Use --limit",
        "--time-limit": request.time_limit and "the noise is set for a known number of steps. Use --epochs",
        "--select-on holdout": request.select_on == "holdout"
        and "private rows must not choose a checkpoint. Give public ones with --validation",
    }
    for option, reason in reasons.items():
        if reason:
            raise UsageError("not_private", f"{option} cannot go with --epsilon: {reason}.")
    is_benchmark = isinstance(task, str) and find_benchmark(task)
    if not (is_benchmark or table.get("classes") or table.get("kind") == "number"):
        raise UsageError(
            "needs_classes",
            "With --epsilon the label names cannot be read from the rows, since one row could reveal a name. "
            "Declare them with --classes A,B,C, or give --kind number.",
        )


def _check_step(request: Request, named: Sequence[Spec]) -> None:
    if plan.step_of(plan.completed(named)).name not in ("adamw", "dp-sgd"):
        raise UsageError(
            "bad_combination",
            f"--epsilon adds its noise to backpropagated gradients, so it cannot use {request.method}. "
            "Choose a method that has them, such as lora.",
        )
    if "adamw" in (*request.options, *(spec.name for spec in named)):
        raise UsageError(
            "bad_option", "With --epsilon the step is dp-sgd, which has adamw's options. Write that instead."
        )


def check_start(request: Request, fingerprint: str) -> None:
    if request.init_from is None:
        return
    earlier = RunFolder(Path(request.init_from)).read_trained()
    if any(rows.fingerprint == fingerprint for own in earlier.learned for rows in own.data.values()):
        raise UsageError(
            "not_private",
            f"{request.init_from} saw these same rows without privacy, so starting from it protects nothing. "
            "Start from a run on public rows.",
        )


@contextmanager
def reading_quietly() -> Iterator[None]:
    """What a reader says of a table, such as the labels that it found, comes from the rows."""

    def silence(_: logging.LogRecord) -> bool:
        return False

    log.addFilter(silence)
    try:
        yield
    finally:
        log.removeFilter(silence)


def in_words(privacy: Privacy, *, federated: bool) -> str:
    seen = "any client's uploads" if federated else "this run"
    return (
        f"Adding or removing any one training row changes the odds of what {seen} can show only within "
        f"ε = {privacy.epsilon:.2f} at δ = {privacy.delta:g}; validation rows are not protected."
    )
