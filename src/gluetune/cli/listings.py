from typing import Annotated, Any

import typer

import gluetune
from gluetune.cli import flags, printing
from gluetune.cli.flags import Output, command

_NAME = Annotated[str | None, typer.Argument(metavar="[NAME]", help="Show this one in full.")]


@command({})
def tasks(name: _NAME = None) -> Output:
    """List the benchmarks, or describe one."""
    found = gluetune.list_tasks(name)
    if len(found) == 1:
        lines = _details(found[0])
    else:
        lines = printing.table([task["name"], _joined(task["metrics"]), task["summary"]] for task in found)
    return Output({"tasks": found}, "\n".join(lines))


@command(flags.PLUGIN)
def methods(name: _NAME = None, **given: Any) -> Output:
    """List the methods, or describe one with its options."""
    found = gluetune.list_methods(name, **given)
    if name is None:
        text = "\n".join(
            printing.table([method["name"], method["slot"], method["summary"]] for method in found)
        )
    else:
        text = "\n\n".join("\n".join(_method(method)) for method in found)
    return Output({"methods": found}, text)


def _method(method: dict[str, Any]) -> list[str]:
    options = [
        [f"--set {method['name']}.{key}={_joined(option['default'], ',')}", option["description"] or ""]
        for key, option in method["options"].items()
    ]
    return _details(method | {"options": None}) + printing.table(options, "  ")


def _details(entry: dict[str, Any]) -> list[str]:
    return printing.table([key, _joined(value)] for key, value in entry.items() if value)


def _joined(value: Any, between: str = ", ") -> str:
    if isinstance(value, dict):
        value = [f"{key} {count:,}" for key, count in value.items()]
    return (
        between.join(map(str, value)) if isinstance(value, list) else "..." if value is None else str(value)
    )
