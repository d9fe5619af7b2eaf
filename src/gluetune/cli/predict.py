"""The command `gluetune predict`."""

from typing import Any

import gluetune
from gluetune.cli import flags, printing
from gluetune.cli.flags import MODEL, TASK, Flag, Output, command

_FLAGS = {
    "top_k": Flag(int, "N", "Also give the next likeliest answers."),
    "out": Flag(
        str, "FILE", "A .csv, .tsv, .xlsx, .json, .jsonl or .parquet file. By default, CSV is printed."
    ),
}


@command(
    flags.SPLIT
    | flags.AS_TASK
    | _FLAGS
    | flags.OVERWRITE_FILE
    | flags.PROMPTING
    | flags.API
    | flags.RUNTIME
    | flags.DATA
)
def predict(model: MODEL, task: TASK, *, json: bool = False, out: str = "-", **given: Any) -> Output:
    """Answer each row of a task or a file. TASK may be - for standard input."""
    result = gluetune.predict(model, task, out=None if json and out == "-" else out, **given)
    printing.warn(result.warnings)
    return Output(result.to_json(), f"Wrote {result.n:,} rows to {result.out}." if result.out else "")
