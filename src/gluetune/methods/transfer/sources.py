"""A transfer method's sources: choosing them, reading what they learned, and reporting their weights."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file
from torch import Tensor

from gluetune.core.forward import Where
from gluetune.core.interfaces import Findings, Lesson, Part
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.methods.peft import PromptOptions
from gluetune.methods.survey import survey
from gluetune.recipes.stages import Source, Stage, StageRunner
from gluetune.runs.folder import RunFolder, damaged
from gluetune.tasks.task import Example

Array = NDArray[np.float32]

#: The source tasks of the papers, which also use SQuAD.
_DEFAULT_SOURCES = ("glue/mnli", "glue/qnli", "glue/qqp", "glue/sst2", "superglue/record")
_PROMPT_METHODS = ("prompt-tuning", "spot", "mpt")
_WEIGHTS = "source weights"


def choose_sources(runner: StageRunner, limit: int | None = None) -> Sequence[Source]:
    """Return the sources that --source names, or else up to `limit` of the papers' source tasks.

    The defaults leave out the run's own tasks, unless that would leave none.
    """
    targets = {target.name for target in runner.targets}
    defaults = (runner.source(name) for name in _DEFAULT_SOURCES if name not in targets)
    return runner.given or list(defaults)[:limit] or runner.targets


def source_names(sources: Sequence[Source]) -> list[str]:
    return [source.name for source in sources]


def trained_method(run: RunFolder) -> tuple[str, dict[str, Any]]:
    """Return the names of a run's parts, joined by +, and the options of the first part."""
    parts = run.read().recipe["pieces"].get("part", {})
    return "+".join(parts), next(iter(parts.values()), {})


def check_runs(sources: Iterable[Source], methods: Collection[str], **wanted: Any) -> None:
    """Refuse a source that is a finished run of none of `methods`, or of other options than `wanted`."""
    for run in [source.run for source in sources if source.run]:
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
    check_runs([source], _PROMPT_METHODS, length=options.length)
    return source if source.run else Stage("prompt-tuning", [source], prompt_options(options))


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


def report_weights(findings: Findings, names: Sequence[str], weights: Iterable[float]) -> None:
    """Add the sources' weights to the run's report. Any weights beyond the named sources are left out."""
    findings.figures["source_weights"] = dict(zip(names, weights, strict=False))


class ReportsSourceWeights(Part):
    """A part whose source weights depend on the input, and which reports their mean on training rows."""

    _rows: Sequence[Example] = ()

    def record_weights(self, weights: Tensor, where: Where) -> None:
        """Keep the `weights` that this pass used, `[rows, choices]`, whose first columns are the sources'."""
        where.note((self, _WEIGHTS), weights.detach())

    def finish(self, model: Model, lesson: Lesson) -> None:
        self._rows = lesson.rows.examples

    @torch.no_grad()
    def report(self, model: Model, findings: Findings) -> None:
        if seen := [weights for run in survey(model, self._rows) for weights in run.notes[self, _WEIGHTS]]:
            report_weights(findings, self.options.sources, torch.cat(seen).float().mean(0).tolist())
