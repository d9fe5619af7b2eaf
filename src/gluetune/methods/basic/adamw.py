"""The ordinary step: backpropagation, clipping and AdamW."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from gluetune.core import distributed
from gluetune.core.allocator import keep_freed_gradients
from gluetune.core.batch import Batch
from gluetune.core.forward import Clock
from gluetune.core.interfaces import Loss, Step
from gluetune.core.seeds import derive
from gluetune.methods.basic import AdamWOptions
from gluetune.methods.basic.sparse import update_rows

_OPTIMISERS: Mapping[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "sgd": partial(torch.optim.SGD, fused=True),
    "adamax": torch.optim.Adamax,
    "adagrad": torch.optim.Adagrad,
    "adadelta": partial(torch.optim.Adadelta, rho=0.95),
}


class AdamW(Step):
    options: AdamWOptions

    def __call__(self, loss: Loss, batches: Sequence[Batch], clock: Clock) -> Tensor | None:
        keep_freed_gradients()
        mean_loss = self.differentiate(loss, batches, clock)
        for part in self.model.parts.values():
            part.transform_gradients(self.model)
        for group in self._optimiser.param_groups:
            group["lr"] = self.rate * group["share"] * self._share_of_rate(clock)
            for table in (own for own in group["params"] if own.grad is not None and own.grad.is_sparse):
                update_rows(table, self._optimiser.state[table], group["lr"])
        self._optimiser.step()
        self._optimiser.zero_grad()
        return mean_loss

    def differentiate(self, loss: Loss, batches: Sequence[Batch], clock: Clock) -> Tensor | None:
        """Leave the gradient in each `.grad`, and return the mean loss."""
        rows = int(distributed.all_reduce(torch.tensor(sum(map(len, batches)))))
        mean_loss = torch.zeros((), device=self.model.device)
        for index, batch in enumerate(batches):
            share = loss(batch, dropout=self.dropout_seed(clock, index), commit=True).sum() / rows
            share.backward()
            mean_loss += share.detach()
        by_rows = self.options.optimiser == "adamw" and distributed.world_size() == 1
        for table in self.parameters.values():
            if table.grad is not None and table.grad.is_sparse:
                table.grad = table.grad.coalesce() if by_rows else table.grad.to_dense()
        distributed.all_reduce_gradients(self.parameters.values())
        if self.options.clip:
            self._clip()
        return distributed.all_reduce(mean_loss)

    def _clip(self) -> None:
        found = (own.grad for own in self.parameters.values() if own.grad is not None)
        if gradients := [own.values() if own.is_sparse else own for own in found]:
            norm = nn.utils.get_total_norm(gradients)
            torch._foreach_mul_(gradients, (self.options.clip / (norm + 1e-6)).clamp(max=1))

    def dropout_seed(self, clock: Clock, micro_batch: int) -> int:
        return derive(
            self.seed, "dropout", clock.step, micro_batch * distributed.world_size() + distributed.rank()
        )

    @cached_property
    def _optimiser(self) -> torch.optim.Optimizer:
        shares: dict[nn.Parameter, float] = {}
        for part in self.model.parts.values():
            shares |= part.lr_multipliers(self.model)
        alike = defaultdict(list)
        for parameter in self.parameters.values():
            alike[self.options.weight_decay * (parameter.ndim > 1), shares.get(parameter, 1.0)].append(
                parameter
            )
        groups = [
            {"params": own, "weight_decay": decay, "share": share} for (decay, share), own in alike.items()
        ]
        return _OPTIMISERS[self.options.optimiser](groups, lr=self.rate)

    def _share_of_rate(self, clock: Clock) -> float:
        warmup = int(self.options.warmup * clock.total)
        if clock.step < warmup:
            return (clock.step + 1) / (warmup + 1)
        return (
            (clock.total - clock.step) / (clock.total - warmup) if self.options.schedule == "linear" else 1.0
        )

    def forget(self, parameter: nn.Parameter) -> None:
        self._optimiser.state.pop(parameter, None)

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
            on_host = slot == "step" and not self._optimiser.defaults.get("fused")
            self._optimiser.state[parameter][slot] = tensor.to(
                "cpu" if on_host else parameter.device, copy=True
            )
