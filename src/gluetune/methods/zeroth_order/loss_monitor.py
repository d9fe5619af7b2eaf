"""Monitor the losses of a zeroth-order run, which is sensitive to its learning rate."""

import math
from collections.abc import Mapping
from statistics import fmean, median, stdev

import torch
from torch import Tensor

from gluetune.core.interfaces import Findings
from gluetune.errors import RunError
from gluetune.messages import Notice, log
from gluetune.recipes.recipe import Recipe

_WINDOW, _INITIAL_ROWS = 20, 16
# A run has diverged when its loss passes factor × start + margin. The margin allows for a start near zero.
_CEILING_FACTOR, _CEILING_MARGIN = 2.0, 0.5
_RATE_CHANGE = 3
_STANDARD_ERRORS = 2
# A flat loss below this value is no fault, since the model has already fitted the rows.
_LEARNED = 0.1


class LossMonitor:
    """Stops a run that diverges, and warns at the end if its learning rate or its ε looks wrong.

    Attributes:
        losses: The loss of each step so far.
        ties: How many steps measured no difference between their probes.
    """

    def __init__(self, recipe: Recipe, rate: float, tasks: int) -> None:
        self.losses: list[float] = []
        self.ties = 0
        self._rate = rate
        (self._step,) = recipe.pieces["step"]
        # Few steps set the starting level, because the very first update may be the one that diverges.
        self._initial_steps = math.ceil(_INITIAL_ROWS / recipe.batch_size) * tasks**2
        self._lower_rate_advice = f"Lower --lr from {rate:g}, to {rate / _RATE_CHANGE:.1g} or less."
        self._tie_advice = f"A tied step moves nothing. Raise {self._step}.scale, at first tenfold."

    def record(self, loss: float) -> None:
        """Add one step's loss, and raise RunError if the recent losses show that the run has diverged."""
        self.losses.append(loss)
        if self.ties == len(self.losses) == _WINDOW:
            log.warning(f"The probes tied in all {_WINDOW} steps so far. {self._tie_advice}")
        if not self._rate or len(self.losses) < self._initial_steps + _WINDOW:
            return
        start, recent = self._initial_loss, median(self.losses[-_WINDOW:])
        if recent > _CEILING_FACTOR * start + _CEILING_MARGIN:
            raise RunError(
                "diverged",
                f"The loss rose from {start:.3g} to {recent:.3g} by step {len(self.losses):,}, so the run "
                f"was stopped. {self._lower_rate_advice}",
            )

    def report(self, findings: Findings) -> None:
        """Add a warning to `findings` if most probes tied, or if the loss rose or stayed flat."""
        steps = len(self.losses)
        findings.figures[self._step] = {"tied_steps": self.ties}
        if self.ties > steps / 2:
            message = f"The probes tied in {self.ties:,} of {steps:,} steps. {self._tie_advice}"
            findings.warnings.append(Notice("tied_probes", message))
        if not self._rate or (quarter := steps // 4) < _WINDOW:
            return
        start, first, last = self._initial_loss, self.losses[:quarter], self.losses[-quarter:]
        rise = fmean(last) - fmean(first)
        change = f"The training loss went from {fmean(first):.3g} to {fmean(last):.3g}."
        error = math.hypot(stdev(first), stdev(last)) / math.sqrt(quarter)
        if rise > _STANDARD_ERRORS * error:
            findings.warnings.append(Notice("loss_rose", f"{change} {self._lower_rate_advice}"))
        elif rise > -error and fmean(last) > _LEARNED and abs(fmean(last) - start) < start / 10:
            advice = f"Raise --lr from {self._rate:g}, --steps or --batch-size."
            findings.warnings.append(Notice("loss_flat", f"{change} {advice}"))

    @property
    def _initial_loss(self) -> float:
        return fmean(self.losses[: self._initial_steps])

    def state(self) -> dict[str, Tensor]:
        return {"losses": torch.tensor(self.losses, dtype=torch.float64), "ties": torch.tensor(self.ties)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.losses, self.ties = state["losses"].tolist(), int(state["ties"])
