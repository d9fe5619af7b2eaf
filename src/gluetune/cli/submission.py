"""The `gluetune submission` command."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

import gluetune
from gluetune.cli import flags, printing
from gluetune.cli.flags import Flag, Output, command

if TYPE_CHECKING:
    from gluetune.analysis.submitted.packing import SubmittedFile

_FLAGS = {
    "out": Flag(str, "FILE.zip", "The archive to write.", required=True),
    "arm": Flag(str, "NAME", "Use only this arm's runs, named as `compare` names it."),
    "fill": Flag(str, "majority", "Answer a task that has no run with its commonest training label."),
    "split": Flag(str, "test|validation", "By default, test. `score` can judge an archive of validation."),
    "data_dir": flags.DATA["data_dir"],
}
# A run finds its own revision of its base model.
_RUNTIME = {name: flag for name, flag in flags.RUNTIME.items() if name != "revision"}


@command(_FLAGS | flags.OVERWRITE_FILE | _RUNTIME | flags.API)
def submission(
    suite: Annotated[str, typer.Argument(metavar="SUITE", help="glue or superglue.")],
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="RUN_OR_FOLDER...", help="Runs, or folders of them.")
    ] = None,
    **given: Any,
) -> Output:
    """Write the zip that GLUE's or SuperGLUE's server expects, and check it."""
    result = gluetune.submission(suite, *runs or (), **given)
    printing.warn(result.warnings)
    lines = printing.table([["file", "rows", "validation", "from"], *map(_row, result.files)])
    verdict = "Its names, ids, counts and label words are checked."
    if not result.complete:
        verdict = "Its rows are not the official ones, so it suits a board, but not the official server."
    lines.append(f"Wrote {result.out} ({result.split} rows). {verdict}")
    return Output(result.to_json(), "\n".join(lines))


def _row(file: "SubmittedFile") -> list[str]:
    """Return the cells that say which run predicted one file of the archive."""
    rule = f" (the best of {file.chosen_from} on validation)" if file.chosen_from > 1 else ""
    score = "" if file.score is None else printing.figure(file.score)
    return [file.name, f"{file.n:,}", score, (file.run or "the majority answer") + rule]
