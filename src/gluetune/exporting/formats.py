"""The formats, what each needs installed, and which of them a run can take."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Literal, get_args

from gluetune.errors import UsageError, missing_extra
from gluetune.methods import registry
from gluetune.recipes.recipe import Recipe
from gluetune.tasks.task import Task

Format = Literal["transformers", "peft", "onnx"]
FORMATS: tuple[Format, ...] = get_args(Format)

#: By format, why a run cannot take it.
Obstacles = Mapping[Format, str]

_UNTRACEABLE = ("tree-lstm", "mv-rnn", "mpad")
_EXTRAS = {"peft": ("peft",), "onnx": ("onnx", "onnxruntime", "onnxscript")}


def require_extra(format: Format) -> None:
    for module in _EXTRAS.get(format, ()):
        if find_spec(module) is None:
            raise missing_extra(format, f"--format {format}", module)


def recipe_obstacles(recipe: Recipe, task: Task, *, encoder_decoder: bool) -> Obstacles:
    """Those that are known before any weights load."""
    ((readout, options),) = recipe.pieces["readout"].items()
    if reason := _beyond_one_pass(readout, options.get("chunks", 1), task):
        return dict.fromkeys(FORMATS, reason)
    for name, spec in registry.every_spec().items():
        if "experts" in spec.has and name in recipe.pieces.get("part", {}):
            return dict.fromkeys(FORMATS, "it routes each token among experts, and no stock model does")
    if recipe.model in _UNTRACEABLE:
        return dict.fromkeys(FORMATS, f"{recipe.model} builds another graph for each text")
    if readout in ("tfidf", "word-head"):
        return dict.fromkeys(("transformers", "peft"), "it has no transformer")
    if readout == "setfit" or options["pooling"] == "mean":
        reason = "its head reads the mean of the tokens, and a stock classifier's does not"
        return dict.fromkeys(("transformers", "peft"), reason)
    obstacles: dict[Format, str] = {}
    if "q8bert" in recipe.pieces.get("part", {}):
        obstacles |= dict.fromkeys(("transformers", "peft"), "a stock model does not round its activations")
    if "lora" not in recipe.pieces.get("part", {}):
        obstacles["peft"] = "that format is for runs of --method lora"
    elif "layer-cut" in recipe.pieces["part"]:
        obstacles["peft"] = "an adapter would be loaded onto the base model with all its blocks"
    if encoder_decoder:
        obstacles["onnx"] = "the stock head of an encoder-decoder cannot be traced into a graph"
    return obstacles


def _beyond_one_pass(readout: str, chunks: int, task: Task) -> str | None:
    """Every format is one pass over a row that ends in one linear layer."""
    if task.kind in ("choice", "entity"):
        return f"{task.name} needs a pass for each of a row's own choices"
    if readout == "entailment":
        return "it needs a pass for each class (+head learns them all in one)"
    if readout not in ("head", "setfit", "tfidf", "word-head"):
        return f"its answers come from the {readout} readout, not from a linear layer (+head gives it one)"
    if chunks > 1:
        return "it averages several windows of a long text (head.chunks=1 reads one)"
    return None


def check_fits(format: Format, obstacles: Obstacles, method: str) -> None:
    if format not in obstacles:
        return
    others = [other for other in FORMATS if other not in obstacles]
    remedy = (
        f"It can take --format {' or '.join(others)}."
        if others
        else "It can take no format. Serve it with `gluetune.load` or `gluetune predict`."
    )
    raise UsageError(
        "cannot_export", f"This {method} run cannot be exported to {format}: {obstacles[format]}. {remedy}"
    )
