"""Following a run's losses, to stop it if it diverges and to say which way to move the rate."""

import math
from collections.abc import Mapping
from statistics import fmean, median, stdev

import torch
from torch import Tensor

from gluetune.core.interfaces import Findings
from gluetune.errors import RunError
from gluetune.messages import Notice, log
from gluetune.recipes.recipe import Recipe

_WINDOW, _OPENING_ROWS = 20, 16
# The margin spares a model that starts near zero loss.
_CEILING_FACTOR, _CEILING_MARGIN = 2.0, 0.5
_RATE_CHANGE = 3
_STANDARD_ERRORS = 2
#: A loss that stays below this has little left to lose.
_LEARNED = 0.1


class Watch:
    def __init__(self, recipe: Recipe, rate: float, tasks: int) -> None:
        self.losses: list[float] = []
        #: How many steps measured no difference between their probes.
        self.ties = 0
        self._rate = rate
        (self._step,) = recipe.pieces["step"]
        # Few steps set the starting level, because the very first update may be the one that diverges.
        self._opening = math.ceil(_OPENING_ROWS / recipe.batch_size) * tasks**2

    def see(self, loss: float) -> None:
        self.losses.append(loss)
        if self.ties == len(self.losses) == _WINDOW:
            log.warning(
                f"The probes have tied in all {_WINDOW} steps so far, so nothing moves. {self._wider}"
            )
        if not self._rate or len(self.losses) < self._opening + _WINDOW:
            return
        start, lately = self._start, median(self.losses[-_WINDOW:])
        if lately > _CEILING_FACTOR * start + _CEILING_MARGIN:
            raise RunError(
                "diverged",
                f"The loss rose from {start:.3g} to {lately:.3g} by step {len(self.losses):,}, so the run "
                f"was stopped. {self._lower}",
            )

    def report(self, findings: Findings) -> None:
        steps = len(self.losses)
        findings.figures[self._step] = {"tied_steps": self.ties}
        if self.ties > steps / 2:
            message = f"The probes tied in {self.ties:,} of {steps:,} steps. {self._wider}"
            findings.warnings.append(Notice("tied_probes", message))
        if not self._rate or (quarter := steps // 4) < _WINDOW:
            return
        first, last = self.losses[:quarter], self.losses[-quarter:]
        rise = fmean(last) - fmean(first)
        change = f"The training loss went from {fmean(first):.3g} to {fmean(last):.3g}."
        error = math.hypot(stdev(first), stdev(last)) / math.sqrt(quarter)
        if rise > _STANDARD_ERRORS * error:
            findings.warnings.append(Notice("loss_rose", f"{change} {self._lower}"))
        elif rise > -error and fmean(last) > _LEARNED and abs(fmean(last) - self._start) < self._start / 10:
            advice = f"Raise --lr from {self._rate:g}, --steps or --batch-size."
            findings.warnings.append(Notice("loss_flat", f"{change} {advice}"))

    @property
    def _start(self) -> float:
        return fmean(self.losses[: self._opening])

    @property
    def _lower(self) -> str:
        return f"Lower --lr from {self._rate:g}, to {self._rate / _RATE_CHANGE:.1g} or less."

    @property
    def _wider(self) -> str:
        return f"Raise {self._step}.scale, at first tenfold."

    def state(self) -> dict[str, Tensor]:
        return {"losses": torch.tensor(self.losses, dtype=torch.float64), "ties": torch.tensor(self.ties)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.losses, self.ties = state["losses"].tolist(), int(state["ties"])
