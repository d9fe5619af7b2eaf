"""Reads what a run recorded about its training: the log, and its methods' findings such as expert routing."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError, model_validator

from gluetune.runs.folder import RunFolder, damaged
from gluetune.runs.record import Record
from gluetune.tasks.metrics import headline_metrics

_MAX_BINS = 60


class RoutingStep(BaseModel):
    """How one mixture-of-experts layer routed its tokens in one training step."""

    tokens: int
    #: Per expert, how many of them it took.
    load: list[int]
    added: list[int] = []
    removed: list[int] = []


class ExpertUsage(BaseModel):
    """How one layer of the saved model uses its experts, on a sample of the training rows."""

    live: list[int]
    #: Per expert, its fraction of the tokens and of the routing weight.
    load: list[float]
    weight: list[float]

    @model_validator(mode="after")
    def _covers_the_live_experts(self) -> Self:
        if max(self.live, default=0) >= min(len(self.load), len(self.weight)):
            raise ValueError("a live expert has no load or weight")
        return self


class BinnedLoad(NamedTuple):
    """The experts' load over training, averaged in bins of neighbouring steps."""

    #: The steps at the bins' edges, [bins + 1].
    edges: list[int]
    #: The fraction of the tokens that each expert took, [experts, bins].
    load: NDArray[np.float64]

    @classmethod
    def of(cls, steps: Mapping[int, RoutingStep]) -> Self:
        """Average one layer's routing by step into at most `_MAX_BINS` bins."""
        parts = [part.tolist() for part in np.array_split(list(steps), min(len(steps), _MAX_BINS))]
        load = [
            np.sum([steps[step].load for step in part], axis=0) / sum(steps[step].tokens for step in part)
            for part in parts
        ]
        return cls([0, *(part[-1] for part in parts)], np.array(load).T)


def expert_changes(steps: Mapping[int, RoutingStep]) -> dict[int, RoutingStep]:
    """Return the steps at which a layer added or removed experts."""
    return {step: routing for step, routing in steps.items() if routing.added or routing.removed}


class Findings(BaseModel):
    """The parts of a record's `findings`, which methods fill in, that the report can show."""

    source_weights: dict[str, float] = {}
    #: By layer.
    experts: dict[str, ExpertUsage] = {}


def read_findings(folder: RunFolder, record: Record) -> Findings:
    """Return the findings in a run's record, and refuse the record as damaged if they are malformed."""
    try:
        return Findings.model_validate(record.findings)
    except ValidationError as error:
        raise damaged(folder.record_file, f"its findings.{error.errors()[0]['loc'][0]} is wrong") from error


class _LogLine(BaseModel):
    """The fields of a line of the training log that the report shows."""

    step: int
    loss: float | None = None
    selection_score: float | None = None
    experts: dict[str, RoutingStep] = {}


class History(NamedTuple):
    """A run's losses, selection scores and expert routing, each by step."""

    losses: dict[int, float]
    selection_scores: dict[int, float]
    #: By layer, and then by step.
    routing: dict[str, dict[int, RoutingStep]]


def read_history(folder: RunFolder, record: Record) -> History:
    """Read a run's training log. A run without one has an empty history."""
    history = History({}, {}, {})
    lines = folder.log.read_bytes().splitlines() if folder.log.is_file() else []
    # The log negates an error such as `mae`, so that higher is always better.
    sign = 1 if headline_metrics(record.task, record.recipe.get("metric"))[0].higher_is_better else -1
    for number, line in enumerate(lines, 1):
        try:
            logged = _LogLine.model_validate_json(line)
        except ValidationError as error:
            raise damaged(folder.log, f"line {number} is not the record of a step") from error
        if logged.loss is not None:
            history.losses[logged.step] = logged.loss
        if logged.selection_score is not None:
            history.selection_scores[logged.step] = sign * logged.selection_score
        for layer, routed in logged.experts.items():
            if routed.tokens:
                history.routing.setdefault(layer, {})[logged.step] = routed
    return history
