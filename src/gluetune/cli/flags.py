"""The flags, each declared once however many commands take it."""

import json
import os
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, NamedTuple

import typer

from gluetune.cli.failures import Stopped
from gluetune.messages import printable


class Flag(NamedTuple):
    type: Any
    metavar: str | None
    help: str
    required: bool = False


class Output(NamedTuple):
    json: dict[str, Any]
    text: str


Flags = dict[str, Flag]

TASK = Annotated[
    str,
    typer.Argument(metavar="TASK", help="A benchmark, example/tickets, a file, a folder or hf://owner/name."),
]
MODEL = Annotated[str, typer.Argument(metavar="MODEL", help="A run, a hub id or a model folder.")]

SPLIT = {"split": Flag(str, "NAME", "The split to use. By default, validation.")}
AS_TASK = {"as_task": Flag(str, "NAME", "Which task of a joint run answers, where TASK does not say.")}
METRIC = {"metric": Flag(str, "NAME", "The headline metric, in place of the task's own.")}
BY = {"by": Flag(str, "COLUMN", "Also score the rows of each value of this column.")}
DATA_SEED = {"data_seed": Flag(int, "N", "Draws splits and samples of rows. By default, 0.")}
PLUGIN = {"plugin": Flag(list[str], "FILE.py", "Run a file that adds methods. Repeatable.")}
OVERWRITE = {"overwrite": Flag(bool, None, "Replace the run in --out.")}
OVERWRITE_FILE = {"overwrite": Flag(bool, None, "Replace --out if it exists. An input is never replaced.")}
KEPT = {"out": Flag(str, "RUN", "Keep the score and the predictions as a run."), **OVERWRITE}
RUNTIME = {
    "batch_size": Flag(int, "N", "Rows per step or, in prediction, per pass."),
    "max_length": Flag(int, "N", "Tokens per row. By default, up to 512."),
    "device": Flag(str, "D", "cpu, cuda, cuda:1 or mps. By default, the best one here."),
    "precision": Flag(str, "auto|fp32|bf16", "By default, whichever is faster on the device."),
    "trust_remote_code": Flag(bool, None, "Let the model run code of its own."),
    "allow_pickle": Flag(bool, None, "Load weights that come only as a pickle."),
    **PLUGIN,
    "base_model": Flag(
        list[str], "FOLDER", "Where the model that a run was trained from is now. Repeatable."
    ),
}
DATA = {
    "data_dir": Flag(str, "FOLDER", "Holds glue/ and superglue/. By default GLUETUNE_DATA, or else the hub."),
    "text": Flag(list[str], "COLUMN", "A table's text, by name or position. Repeat it to join columns."),
    "text_pair": Flag(list[str], "COLUMN", "The second text of a pair."),
    "label": Flag(list[str], "COLUMN", "The label. Repeat it for one 0/1 column per label."),
    "id": Flag(str, "COLUMN", "Each row's id."),
    "group": Flag(str, "COLUMN", "Rows that share a value stay on one side of a split."),
    "classes": Flag(str, "A,B,C|FILE", "The label names, in order."),
    "positive": Flag(str, "CLASS", "Which of two classes precision, recall and F1 are about."),
    "skip_label": Flag(list[str], "VALUE", "Leave out the rows with this label. Repeatable."),
    "kind": Flag(str, "class|multilabel|number", "The kind of answer."),
    "sheet": Flag(str, "NAME", "A workbook's sheet."),
    "encoding": Flag(str, "NAME", "A text file's encoding."),
    "separator": Flag(str, "CHARACTER", "What separates a text file's columns."),
    "header": Flag(str, "ROW|none", "The row that names the columns."),
}
_JSON = {"json": Flag(bool, None, "Print one JSON object on standard output.")}


def command(flags: Flags) -> Callable[[Callable[..., Output]], Callable[..., None]]:
    """Give a function `flags` and `--json`. It receives only the flags that were used, as keywords."""

    def decorate(function: Callable[..., Output]) -> Callable[..., None]:
        own = signature(function).parameters

        def run(**values: Any) -> None:
            as_json = bool(values["json"])
            if "json" not in own:
                del values["json"]
            try:
                output = function(
                    **{name: value for name, value in values.items() if value not in (None, [])}
                )
            except KeyboardInterrupt as interruption:
                raise Stopped from interruption
            if (as_json or output.text) and os.environ.get("RANK", "0") == "0":  # Once, under torchrun.
                print(json.dumps(output.json, default=str) if as_json else printable(output.text))

        arguments = [
            parameter for parameter in own.values() if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
        ]
        parameters = [*arguments, *(_parameter(name, flag) for name, flag in (flags | _JSON).items())]
        run.__name__, run.__doc__ = function.__name__, function.__doc__
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _parameter(name: str, flag: Flag) -> Parameter:
    option = typer.Option(
        "--" + name.replace("_", "-"), metavar=flag.metavar, help=flag.help, show_default=False
    )
    default = Parameter.empty if flag.required else None
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[flag.type | None, option]
    )
