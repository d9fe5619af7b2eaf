"""What the forward-only steps share. Each says how it draws a direction, and what it does along it."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from gluetune.core.batch import Batch
from gluetune.core.forward import Clock
from gluetune.core.interfaces import Findings, Loss, Step
from gluetune.core.seeds import derive
from gluetune.methods.zeroth_order import ProbingOptions
from gluetune.methods.zeroth_order.directions import Dense, Direction, Kept, Share
from gluetune.methods.zeroth_order.noise import Kind, Noise
from gluetune.methods.zeroth_order.probed_loss import ProbedLoss, ProbedMetric
from gluetune.methods.zeroth_order.reach import measure_reach
from gluetune.methods.zeroth_order.watch import Watch

# Noise for a tensor up to this size is drawn once a step and kept: biases, norms, adapters and prompts.
_KEPT_VALUES = 2**17
_FEWEST_TRIALS, _MOST_TRIALS = 8, 32
#: The default rate in units of reach², for this many rows a step and up to this many directions in a run.
STRIDE, _ROWS, _DIRECTIONS = 0.9, 16, 300


def patience(directions: int) -> float:
    """Each direction also moves the weights at random, which adds up. So a longer run takes smaller steps."""
    return min(1.0, _DIRECTIONS / directions) ** 0.25


class ForwardOnly(Step):
    """Every draw is a function of the seed, the step and the tensor's name, so all processes agree."""

    options: ProbingOptions

    @abstractmethod
    def direction(self, probe: ProbedLoss, step: int) -> Direction:
        """Δ, over the parameters in `moving`."""

    @abstractmethod
    def advance(self, probe: ProbedLoss, clock: Clock) -> float:
        """Probe, update, and return the loss."""

    @torch.no_grad()
    def __call__(self, loss: Loss, batches: Sequence[Batch], clock: Clock) -> Tensor:
        measured = self.advance(self.probe(loss, batches), clock)
        if any(part.state() or list(part.buffers()) for part in self.model.parts.values()):
            # No probe may change a buffer, so a part that has some gets a pass of its own.
            for batch in batches:
                loss(batch, dropout=None, commit=True)
        self._watch.see(measured)
        return torch.tensor(measured, dtype=torch.float64)

    def probe(self, loss: Loss, batches: Sequence[Batch]) -> ProbedLoss:
        if self.options.objective == "metric":
            return ProbedMetric(self.model, loss, batches, self.moving, self.recipe.metric)
        return ProbedLoss(self.model, loss, batches, self.moving)

    @property
    def moving(self) -> dict[str, nn.Parameter]:
        """The trained parameters that do not sit this step out."""
        return {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}

    def source(self, like: Tensor, *purpose: object, kind: Kind = "gaussian") -> Noise:
        return Noise(like, derive(self.seed, "direction", *purpose), kind)

    def noise(self, like: Tensor, *purpose: object, kind: Kind = "gaussian") -> Share:
        source = self.source(like, *purpose, kind=kind)
        return Kept(source()) if like.numel() <= _KEPT_VALUES or self.options.keep_noise else Dense(source)

    def gaussian(self, step: int) -> Direction:
        """z ~ N(0, I)"""
        return {name: self.noise(parameter, step, name) for name, parameter in self.moving.items()}

    def central_slope(self, probe: ProbedLoss, direction: Direction) -> tuple[float, float]:
        """g = (L₊ − L₋) / 2ε, and the mean of the two losses."""
        scale = self.options.scale
        ahead, behind = probe(direction, scale), probe(direction, -scale)
        return self.noted((ahead - behind) / (2 * scale)), (ahead + behind) / 2

    def noted(self, signal: float) -> float:
        """Count the step as a tie if its probes measured no difference."""
        self._watch.ties += signal == 0
        return signal

    def descend(self, direction: Direction, slope: float, weight_decay: float = 0.0) -> None:
        """θ ← θ − η (g Δ + λθ)"""
        for name, share in direction.items():
            self.decay(name, weight_decay)
            share.add_to(self.parameters[name], -self.rate_of(name) * slope)

    def decay(self, name: str, weight_decay: float) -> None:
        if weight_decay and self.parameters[name].ndim > 1:
            self.parameters[name].mul_(1 - self.rate_of(name) * weight_decay)

    def rate_of(self, name: str) -> float:
        return self.rate * self._shares_of_rate.get(self.parameters[name], 1.0)

    @torch.no_grad()
    def measure_rate(self, loss: Loss, batches: Sequence[Batch]) -> float:
        trials = min(_MOST_TRIALS, _FEWEST_TRIALS + self.recipe.steps)
        return self.rate_for(measure_reach(self.probe(loss, batches), self.direction, trials))

    def rate_for(self, reach: float) -> float:
        """The loss curves along a direction as 1 / reach², which bounds the rate. More rows allow more."""
        return STRIDE * reach**2 * math.sqrt(self.recipe.batch_size / _ROWS) * patience(self.recipe.steps)

    @cached_property
    def kept(self) -> dict[str, dict[str, Tensor]]:
        """By parameter, what the method carries from step to step."""
        return {name: {} for name in self.parameters}

    def forget(self, parameter: nn.Parameter) -> None:
        for name, own in self.parameters.items():
            if own is parameter:
                self.kept[name].clear()

    def state(self) -> dict[str, Tensor]:
        kept = {f"{name}/{slot}": tensor for name, own in self.kept.items() for slot, tensor in own.items()}
        return kept | self._watch.state()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._watch.restore(state)
        for key, tensor in state.items():
            name, _, slot = key.rpartition("/")
            if name:
                self.kept[name][slot] = tensor.to(self.parameters[name].device, copy=True)

    def report(self, findings: Findings) -> None:
        self._watch.report(findings)

    @cached_property
    def _watch(self) -> Watch:
        return Watch(self.recipe, self.rate, tasks=len(self.model.readouts))

    @cached_property
    def _shares_of_rate(self) -> dict[nn.Parameter, float]:
        parts = self.model.parts.values()
        return {own: share for part in parts for own, share in part.lr_multipliers(self.model).items()}
