"""The commands `gluetune evaluate` and `gluetune prompts`."""

from typing import Annotated, Any

import typer

import gluetune
from gluetune.cli import flags, printing
from gluetune.cli.flags import MODEL, TASK, Flag, Output, command

_SHOTS = {
    "shots": Flag(int, "K", "Show a language model this many solved training rows first."),
    "seed": Flag(int, "N", "Seeds the choice of those rows. By default, 0."),
}
_ROWS = flags.SPLIT | flags.AS_TASK | flags.DATA_SEED
_MODEL = _SHOTS | flags.PROMPTING | flags.API | flags.RUNTIME | flags.DATA
_TASK_OR_SUITE = typer.Argument(metavar="TASK|SUITE", help="A task, or the suite glue or superglue.")


@command(
    {"limit": Flag(int, "N", "Score a sample of this many rows.")}
    | _ROWS
    | flags.BY
    | flags.METRIC
    | flags.KEPT
    | _MODEL
)
def evaluate(model: MODEL, task: Annotated[str, _TASK_OR_SUITE], **given: Any) -> Output:
    """Score a run, a classifier or a language model on labelled rows."""
    result = gluetune.evaluate(model, task, **given)
    return Output(result.to_json(), "\n".join(printing.evaluation(result)))


@command({"limit": Flag(int, "N", "Show a sample of this many rows. By default, 3.")} | _ROWS | _MODEL)
def prompts(model: MODEL, task: TASK, **given: Any) -> Output:
    """Show exactly what a model gets for a task's rows."""
    result = gluetune.prompts(model, task, **given)
    blocks = []
    for row in result.rows:
        answers = f"\n--- answers: {', '.join(map(repr, row.answers))}" if row.answers else ""
        blocks.append(f"--- row {printing.plain(row.id)}\n{row.prompt}{answers}")
    return Output(result.to_json(), "\n\n".join(blocks))
