"""The command `gluetune evaluate`."""

from typing import Any

import gluetune
from gluetune.cli import flags, printing
from gluetune.cli.flags import MODEL, TASK, Flag, Output, command

_LIMIT = {"limit": Flag(int, "N", "Score a sample of this many rows.")}


@command(
    flags.SPLIT
    | flags.AS_TASK
    | _LIMIT
    | flags.DATA_SEED
    | flags.BY
    | flags.METRIC
    | flags.KEPT
    | flags.RUNTIME
    | flags.DATA
)
def evaluate(model: MODEL, task: TASK, **given: Any) -> Output:
    """Score a run or any hub classifier on labelled rows."""
    result = gluetune.evaluate(model, task, **given)
    return Output(result.to_json(), "\n".join(printing.evaluation(result)))
