"""AdaLoRA, which spreads a budget of ranks over the layers by their importance (Zhang et al. 2023)."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gluetune.core.forward import Clock, Pass
from gluetune.core.interfaces import Findings
from gluetune.core.model import Model
from gluetune.methods.peft import AdaLoraOptions
from gluetune.methods.peft.bridge import Bridge
from gluetune.methods.peft.bridge_options import PeftType


class AdaLora(Bridge):
    """Trains updates `P Λ Q`, and zeroes the least important entries of Λ as the budget falls.

    The layers and the rank allocator are the peft library's. As there, the regulariser is the mean of
    `‖PᵀP − I‖` and `‖QQᵀ − I‖`, which the paper squares and sums.
    """

    options: AdaLoraOptions  # type: ignore[assignment]

    def attach(self, model: Model) -> None:
        options = self.options
        settings = {
            "init_r": math.ceil(options.start * options.rank),
            "target_r": options.rank,
            "lora_alpha": options.alpha,
            "deltaT": options.interval,
            "total_step": 1,  # peft wants one now, and `after` sets the real one.
        }
        self._adapt(model, PeftType("ADALORA", settings, options.sites), {}, "adalora")

    @cached_property
    def _allocator(self) -> Any:
        """peft's allocator, whose running averages are made now, for a checkpoint to load into."""
        allocator = self.tuner.rankallocator
        for name, weight in self.tuner.model.named_parameters():
            if "lora_" in name:
                for averages in (allocator.ipt, allocator.exp_avg_ipt, allocator.exp_avg_unc):
                    averages[name] = torch.zeros_like(weight)
        return allocator

    def term(self, model: Model, run: Pass) -> Tensor:
        grams = []
        for layer in self.tuner.model.values():
            q, p = layer.lora_A["default"], layer.lora_B["default"]
            grams += [q @ q.T, p.T @ p]
        distances = (torch.stack(grams) - torch.eye(len(grams[0]), device=model.device)).norm(dim=(1, 2))
        return self.options.orthogonality * distances.mean().expand(len(run.batch))

    def transform_gradients(self, model: Model) -> None:
        # In the final phase the importances stay as they are, so the same ranks are kept in every step.
        if model.clock.step < model.clock.total - self._final_steps(model.clock):
            self._allocator.update_ipt(self.tuner.model)

    def after(self, model: Model, clock: Clock, forget: Callable[[nn.Parameter], None]) -> None:
        allocator, config = self._allocator, self._allocator.peft_config
        config.total_step, config.tfinal = clock.total, self._final_steps(clock)
        config.tinit = min(int(self.options.warmup * clock.total), clock.total - config.tfinal)
        budget, prunes = allocator.budget_schedule(clock.step + 1)
        if (prunes or clock.step + 1 == clock.total) and budget < allocator.init_bgt:
            allocator.mask_to_budget(self.tuner.model, budget)

    def _final_steps(self, clock: Clock) -> int:
        """Return the number of steps at the final budget. One step before them measures the importances."""
        return min(math.ceil(self.options.final * clock.total), clock.total - 1)

    def state(self) -> dict[str, Tensor]:
        averages = {"sensitivity": self._allocator.exp_avg_ipt, "uncertainty": self._allocator.exp_avg_unc}
        return {f"{kind}/{name}": each for kind in averages for name, each in averages[kind].items()}

    def report(self, model: Model, findings: Findings) -> None:
        layers = self.tuner.model.items()
        ranks = {name: int(layer.lora_E["default"].count_nonzero()) for name, layer in layers}
        findings.figures["adalora"] = {"ranks": ranks}
