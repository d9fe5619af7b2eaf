"""Choosing the source tasks of a transfer method, and reading what their runs learned."""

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

#: The source tasks of the papers, which also use SQuAD.
_DEFAULT_SOURCES = ("glue/mnli", "glue/qnli", "glue/qqp", "glue/sst2", "superglue/record")
_PROMPT_METHODS = ("prompt-tuning", "spot", "mpt")


def choose_sources(runner: StageRunner, limit: int | None = None) -> Sequence[Source]:
    """Return the sources that --source names, or else up to `limit` of the papers' source tasks.

    The defaults leave out the run's own tasks, unless that would leave none.
    """
    targets = {target.name for target in runner.targets}
    defaults = (runner.source(name) for name in _DEFAULT_SOURCES if name not in targets)
    return runner.given or list(defaults)[:limit] or runner.targets


def source_names(sources: Sequence[Source]) -> list[str]:
    return [source.name for source in sources]


def finished_runs(sources: Sequence[Source]) -> list[RunFolder]:
    """Return the runs of those sources that were given as finished runs, and not as tasks."""
    return [source.run for source in sources if source.run]


def trained_method(run: RunFolder) -> tuple[str, dict[str, Any]]:
    """Return the names of a run's parts, joined by +, and the options of the first part."""
    parts = run.read().recipe["pieces"].get("part", {})
    return "+".join(parts), next(iter(parts.values()), {})


def check_run(run: RunFolder, methods: Collection[str], **wanted: Any) -> None:
    """Refuse a source run that was not trained by one of `methods`, or not with the `wanted` options."""
    method, options = trained_method(run)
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
    """Return the options that a source's prompt tuning takes over from the final run."""
    return options.model_dump(include=set(PromptOptions.model_fields))


def prompt_stage(source: Source, options: PromptOptions) -> Stage | Source:
    """Return the stage that tunes a prompt on `source`, or the source itself if it is a suitable run.

    SPoT, ATTEMPT and MPT all ask for the same stage, so they share their cached prompts.
    """
    if source.run is None:
        return Stage("prompt-tuning", [source], prompt_options(options))
    check_run(source.run, _PROMPT_METHODS, length=options.length)
    return source


def arrays(run: RunFolder, prefix: str = "") -> dict[str, Array]:
    """Return the run's saved weights whose names begin with `prefix`, keyed by the rest of their names."""
    try:
        saved = load_file(run.weights)
    except (OSError, SafetensorError) as error:
        raise damaged(run.weights, "it is missing or cannot be read") from error
    return {name.removeprefix(prefix): array for name, array in saved.items() if name.startswith(prefix)}


def saved_prompt(run: RunFolder) -> Array:
    """Return the soft prompt that a run learned, `[length, width]`. For mpt, it is the first task's."""
    method, _ = trained_method(run)
    saved = arrays(run, f"{method}.")
    return saved["shared"] * np.outer(saved["u.0"], saved["v.0"]) if method == "mpt" else saved["prompt"]
