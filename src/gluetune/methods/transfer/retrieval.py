"""What SPoT trains first, and how it finds the sources that resemble a task."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from gluetune.errors import UsageError
from gluetune.messages import log
from gluetune.methods.basic import MixtureOptions
from gluetune.methods.transfer.options import SpotOptions
from gluetune.methods.transfer.sources import Array, chosen, names, prompt_from, prompt_of, prompt_options
from gluetune.recipes.stages import Source, Stage, StageRunner, Start
from gluetune.runs.folder import RunFolder

_TOP, _TOP_OF_MIXTURE = 3, 12


def spot(options: SpotOptions, lab: StageRunner) -> Start:
    sources = chosen(lab, most=1 if options.retrieval == "none" else None)
    prompts = {source: prompt_from(source, options) for source in sources}
    if options.retrieval == "none":
        if len(sources) == 1:
            return _start(lab.train([*prompts.values()]), sources, [1.0])
        for run in filter(None, (source.run for source in sources)):
            raise UsageError(
                "bad_source",
                f"spot learns several sources as one mixture, and --source {run.path} is already trained. "
                "Give its task, or choose among the runs with --set spot.retrieval=average.",
            )
        return _from_mixture(sources, options, lab)
    alike = _most_alike(sources, options, lab)
    top = list(alike)
    if options.retrieval == "mixture":
        return _from_mixture(list(dict.fromkeys([*top, *lab.targets])), options, lab)
    if options.retrieval == "average":
        return _start(lab.train([prompts[source] for source in top]), top, shares(list(alike.values())))
    if len(top) > 1:
        own = prompt_options(options)
        trials = lab.train([Stage("spot", lab.targets, own, [prompts[each]], "trial") for each in top])
        top = [top[int(np.argmax([_mean_score(trial) for trial in trials]))]]
    return _start(lab.train([prompts[top[0]]]), top, [1.0])


def similarity(first: Array, second: Array, kind: Literal["mean", "token"]) -> float:
    """Of two prompts, each `[length, width]`."""
    if kind == "mean":
        first, second = first.mean(0, keepdims=True), second.mean(0, keepdims=True)
    first, second = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (first, second))
    return float((first @ second.T).mean())


def shares(similarities: Sequence[float]) -> list[float]:
    """In proportion, with no softmax. A negative one counts as 0, and if all are, they share alike."""
    kept = np.maximum(similarities, 0.0)
    return (kept / kept.sum()).tolist() if kept.any() else [1 / len(kept)] * len(kept)


def _most_alike(sources: Sequence[Source], options: SpotOptions, lab: StageRunner) -> dict[Source, float]:
    """Every early prompt starts from the same draw, so they differ only by what their tasks taught."""
    own = prompt_options(options)
    early = [
        Stage("prompt-tuning", tasks, own, kind="early", steps=options.early_steps)
        for tasks in (lab.targets, *([source] for source in sources))
    ]
    target, *others = map(prompt_of, lab.train(early))
    alike = [similarity(target, other, options.similarity) for other in others]
    ranked = sorted(zip(sources, alike, strict=True), key=lambda pair: -pair[1])
    log.info("Likeness to the task: %s.", ", ".join(f"{source.name} {value:.3f}" for source, value in ranked))
    return dict(ranked[: options.top or (_TOP_OF_MIXTURE if options.retrieval == "mixture" else _TOP)])


def _from_mixture(sources: Sequence[Source], options: SpotOptions, lab: StageRunner) -> Start:
    (run,) = lab.train([Stage("prompt-tuning", sources, prompt_options(options))])
    sizes = [min(own.data["train"].n, MixtureOptions().cap) for own in run.read().learned]
    return _start([run], sources, shares(sizes))


def _mean_score(trial: RunFolder) -> float:
    scores = [own.result.score if own.result else None for own in trial.read().learned]
    return float(np.mean([-np.inf if score is None else score for score in scores]))


def _start(runs: Sequence[RunFolder], sources: Sequence[Source], weights: Sequence[float]) -> Start:
    return Start(runs, names(sources), {"weights": list(weights)})
