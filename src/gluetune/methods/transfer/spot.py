"""SPoT: soft prompt transfer (Vu et al. 2022).

Prompt tuning on the target task starts from a prompt that was learned on source tasks. By default the sources
are learned as one mixture. With retrieval, each task's prompt after a few steps serves as its task embedding,
and the sources are ranked by their cosine similarity to the target. The start is then the weighted average
`Σ α_r P_r` of the top sources' prompts, the one that tunes best, or a prompt learned on a mixture of them and
the target.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import nn

from gluetune.core.interfaces import Findings, Lesson
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.methods.basic import MixtureOptions
from gluetune.methods.peft.prompt import PromptTuning, initial_prompt
from gluetune.methods.transfer import SpotOptions
from gluetune.methods.transfer.sources import (
    Array,
    choose_sources,
    prompt_options,
    prompt_stage,
    report_weights,
    saved_prompt,
    source_names,
)
from gluetune.recipes.stages import Source, Stage, StageRunner, Start
from gluetune.runs.folder import RunFolder

_DEFAULT_TOP, _DEFAULT_TOP_FOR_MIXTURE = 3, 12


class Spot(PromptTuning):
    """Prompt tuning whose prompt starts as the weighted average of its sources' prompts."""

    options: SpotOptions

    def attach(self, model: Model) -> None:
        self.reserve(model, self.options.length, "spot.length")
        self.prompt = nn.Parameter(initial_prompt(model, self.options.length, self.options.init))

    @torch.no_grad()
    def prepare(self, model: Model, lesson: Lesson) -> None:
        if prompts := [saved_prompt(run) for run in lesson.sources]:
            weights = self.options.weights if len(prompts) > 1 else None
            self.prompt.copy_(torch.from_numpy(np.average(prompts, axis=0, weights=weights)))

    def report(self, model: Model, findings: Findings) -> None:
        report_weights(findings, self.options.sources, self.options.weights)


def train_sources(options: SpotOptions, runner: StageRunner) -> Start:
    """Choose the sources as `spot.retrieval` says, and train the prompts that the run starts from."""
    sources = choose_sources(runner, limit=1 if options.retrieval == "none" else None)
    prompts = {source: prompt_stage(source, options) for source in sources}
    if options.retrieval == "none":
        if len(sources) == 1:
            return _start(runner.train([*prompts.values()]), sources, [1.0])
        if trained := [source.run for source in sources if source.run]:
            raise UsageError(
                "bad_source",
                f"spot learns several sources as one mixture, and --source {trained[0].path} is already "
                "trained. Give its task, or choose among the runs with --set spot.retrieval=average.",
            )
        return _from_mixture(sources, options, runner)
    similarities = _retrieve(sources, options, runner)
    top = list(similarities)
    if options.retrieval == "mixture":
        return _from_mixture(list(dict.fromkeys([*top, *runner.targets])), options, runner)
    if options.retrieval == "average":
        weights = proportional_weights(list(similarities.values()))
        return _start(runner.train([prompts[source] for source in top]), top, weights)
    if len(top) > 1:
        settings = prompt_options(options)
        trials = runner.train([Stage("spot", runner.targets, settings, [prompts[s]], "trial") for s in top])
        top = [top[int(np.argmax([_mean_score(trial) for trial in trials]))]]
    return _start(runner.train([prompts[top[0]]]), top, [1.0])


def similarity(first: Array, second: Array, kind: Literal["mean", "token"]) -> float:
    """Return the cosine similarity of two prompts, each `[length, width]`.

    `mean` compares their mean vectors, and `token` averages over all pairs of their vectors.
    """
    if kind == "mean":
        first, second = first.mean(0, keepdims=True), second.mean(0, keepdims=True)
    first, second = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (first, second))
    return float((first @ second.T).mean())


def proportional_weights(similarities: Sequence[float]) -> list[float]:
    """Turn similarities into weights that are proportional to them and sum to 1.

    A negative similarity counts as 0. If none is positive, the weights are equal.
    """
    kept = np.maximum(similarities, 0.0)
    return (kept / kept.sum()).tolist() if kept.any() else [1 / len(kept)] * len(kept)


def _retrieve(sources: Sequence[Source], options: SpotOptions, runner: StageRunner) -> dict[Source, float]:
    """Return the sources that are most similar to the target task, best first, with their similarities.

    Every early prompt starts from the same values, so they differ only by what their tasks taught them.
    """
    settings = prompt_options(options)
    early = [
        Stage("prompt-tuning", tasks, settings, kind="early", steps=options.early_steps)
        for tasks in (runner.targets, *([source] for source in sources))
    ]
    target, *others = map(saved_prompt, runner.train(early))
    similarities = [similarity(target, other, options.similarity) for other in others]
    ranked = sorted(zip(sources, similarities, strict=True), key=lambda pair: -pair[1])
    log.info("Similarity to the task: %s.", ", ".join(f"{s.name} {value:.3f}" for s, value in ranked))
    default = _DEFAULT_TOP_FOR_MIXTURE if options.retrieval == "mixture" else _DEFAULT_TOP
    return dict(ranked[: options.top or default])


def _from_mixture(sources: Sequence[Source], options: SpotOptions, runner: StageRunner) -> Start:
    """Train one prompt on a mixture of the sources, whose weights are their shares of the mixture."""
    (run,) = runner.train([Stage("prompt-tuning", sources, prompt_options(options))])
    sizes = [min(learned.data["train"].n, MixtureOptions().cap) for learned in run.read().learned]
    return _start([run], sources, proportional_weights(sizes))


def _mean_score(trial: RunFolder) -> float:
    """Return a trial run's held-out score, averaged over its tasks. A missing score counts as the worst."""
    scores = [learned.result.score if learned.result else None for learned in trial.read().learned]
    return float(np.mean([-np.inf if score is None else score for score in scores]))


def _start(runs: Sequence[RunFolder], sources: Sequence[Source], weights: Sequence[float]) -> Start:
    return Start(runs, source_names(sources), {"weights": list(weights)})
