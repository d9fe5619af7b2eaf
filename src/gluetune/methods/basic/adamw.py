"""The ordinary step: backpropagation, clipping and AdamW."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from gluetune.core.axes import Loss, Step
from gluetune.core.batch import Batch
from gluetune.core.passes import Clock
from gluetune.core.seeds import derive
from gluetune.methods.basic import AdamWOptions


class AdamW(Step):
    options: AdamWOptions

    def __init__(self, options: AdamWOptions, parameters: Mapping[str, nn.Parameter], rate: float, seed: int):
        super().__init__(options, parameters, rate, seed)
        groups = [
            {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": options.weight_decay},
            {"params": [p for p in parameters.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimiser = torch.optim.AdamW(groups, lr=rate, fused=True)

    def __call__(self, loss: Loss, batches: Sequence[Batch], clock: Clock) -> Tensor:
        rows = sum(map(len, batches))
        shares = []
        for index, batch in enumerate(batches):
            share = loss(batch, dropout=derive(self.seed, "dropout", clock.step, index)).sum() / rows
            share.backward()
            shares.append(share.detach())
        if self.options.clip:
            nn.utils.clip_grad_norm_(self.parameters.values(), self.options.clip)
        for group in self._optimiser.param_groups:
            group["lr"] = self.rate * self._share_of_rate(clock)
        self._optimiser.step()
        self._optimiser.zero_grad()
        return torch.stack(shares).sum()

    def _share_of_rate(self, clock: Clock) -> float:
        warmup = int(self.options.warmup * clock.total)
        if clock.step < warmup:
            return (clock.step + 1) / (warmup + 1)
        return (
            (clock.total - clock.step) / (clock.total - warmup) if self.options.schedule == "linear" else 1.0
        )

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{slot}": tensor
            for name, parameter in self.parameters.items()
            for slot, tensor in self._optimiser.state.get(parameter, {}).items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in state.items():
            name, _, slot = key.rpartition("/")
            parameter = self.parameters[name]
            self._optimiser.state[parameter][slot] = tensor.to(parameter.device, copy=True)
