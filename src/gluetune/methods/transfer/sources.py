"""Choosing sources, and reading what they learned."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from gluetune.errors import UsageError
from gluetune.methods.peft import PromptOptions
from gluetune.recipes.stages import Source, Stage, StageRunner
from gluetune.runs.folder import RunFolder, damaged

Array = NDArray[np.float32]

#: The papers also use SQuAD.
_USUAL = ("glue/mnli", "glue/qnli", "glue/qqp", "glue/sst2", "superglue/record")
_WITH_PROMPTS = ("prompt-tuning", "spot", "mpt")


def chosen(lab: StageRunner, most: int | None = None) -> Sequence[Source]:
    """What --source names, or else the papers' sources. A default is never the task itself."""
    targets = {target.name for target in lab.targets}
    return lab.given or [lab.source(name) for name in _USUAL if name not in targets][:most] or lab.targets


def names(sources: Sequence[Source]) -> list[str]:
    return [source.name for source in sources]


def part_of(run: RunFolder) -> tuple[str, dict[str, Any]]:
    """What a run trained, with its options."""
    parts = run.read().recipe["pieces"].get("part", {})
    return "+".join(parts), next(iter(parts.values()), {})


def check_run(run: RunFolder, methods: Collection[str], **wanted: Any) -> None:
    """Refuse a run of another method, or one whose options differ from those `wanted`."""
    method, options = part_of(run)
    if method not in methods:
        raise UsageError(
            "bad_source",
            f"--source {run.path} is a run of {run.read().recipe['method']}, and this method learns from "
            f"{' or '.join(methods)}. Give its task as the source instead.",
        )
    for key, value in wanted.items():
        if options[key] != value:
            what = "prompt length" if key == "length" else key
            raise UsageError(
                "bad_source",
                f"--source {run.path} has {what} {options[key]}, and this run has {value}. "
                f"Set this method's {key} to match with --set, or give the task as the source instead.",
            )


def prompt_options(options: PromptOptions) -> dict[str, Any]:
    return options.model_dump(include=set(PromptOptions.model_fields))


def prompt_from(source: Source, options: PromptOptions) -> Stage | Source:
    """One library of prompts serves SPoT, ATTEMPT and MPT."""
    if source.run is None:
        return Stage("prompt-tuning", [source], prompt_options(options))
    check_run(source.run, _WITH_PROMPTS, length=options.length)
    return source


def arrays(run: RunFolder, prefix: str = "") -> dict[str, Array]:
    """The run's tensors whose names begin with `prefix`, by the rest of their names."""
    try:
        saved = load_file(run.weights)
    except (OSError, SafetensorError) as error:
        raise damaged(run.weights, "it is missing or cannot be read") from error
    return {name.removeprefix(prefix): own for name, own in saved.items() if name.startswith(prefix)}


def prompt_of(run: RunFolder) -> Array:
    """`[length, width]`. That of an mpt run is multiplied out, for its first task."""
    method, _ = part_of(run)
    own = arrays(run, f"{method}.")
    return own["shared"] * np.outer(own["u.0"], own["v.0"]) if method == "mpt" else own["prompt"]
