"""A backbone, a readout and the parts attached to them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.axes import Backbone, Part, Readout
from gluetune.core.batch import Batch, Encoded, Tokens, on
from gluetune.core.passes import Edit, Pass, Site, Weights
from gluetune.core.seeds import seeded
from gluetune.core.substitution import Substitution

BACKBONE = "backbone."


class Model(nn.Module):
    def __init__(self, backbone: Backbone, readout: Readout, *, bf16: bool = False) -> None:
        super().__init__()
        self.backbone = backbone
        self.readout = readout
        self.bf16 = bf16
        self.parts: dict[str, Part] = {}
        self.eval()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def attach(self, name: str, part: Part) -> None:
        part.attach(self)
        self.parts[name] = part
        self.add_module(f"part:{name}", part.to(self.device).train(self.training))

    def batch(self, rows: Sequence[Encoded], *, labelled: bool = False) -> Batch:
        examples = [row.example for row in rows]
        first_outputs = np.cumsum([0] + [row.outputs for row in rows])
        picks = [
            (index, pick.answer, first_outputs[index] + pick.row, pick.column)
            for index, row in enumerate(rows)
            for pick in row.picks
        ]
        weights = [pick.weight for row in rows for pick in row.picks]
        columns = {
            "picks": on(self.device, np.array(picks, dtype=np.int64).reshape(-1, 4).T),
            "pick_weights": on(self.device, np.array(weights, dtype=np.float32)),
        }
        if labelled:
            columns["gold"] = on(self.device, self.readout.answer.gold(examples).numpy())
        target = Tokens.join([row.target for row in rows]) if rows[0].target else None
        return Batch(examples, Tokens.join([row.source for row in rows]), target, columns)

    def forward(
        self,
        batch: Batch,
        *,
        dropout: int | None = None,
        edits: Mapping[Site, Edit] | None = None,
        weights: Weights | None = None,
    ) -> Pass:
        """Run one pass. `edits` and `weights` hold for it alone."""
        run = Pass(batch, dropout, edits or {})
        if self.training != (dropout is not None):
            self.train(dropout is not None)
        device = self.device
        with ExitStack() as context:
            if dropout is not None:
                context.enter_context(seeded(dropout, device))
            if weights is not None:
                context.enter_context(Substitution(self.trained(), weights))
            # Entered per pass, because autocast keeps its casts of the weights until it is left.
            with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
                outputs = self.backbone(run)
            run.scores = self.readout(outputs.to(torch.promote_types(outputs.dtype, torch.float32)), batch)
        return run

    def loss(self, batch: Batch, *, dropout: int | None, weights: Weights | None = None) -> Tensor:
        """[E], each example's task loss plus the parts' terms."""
        run = self(batch, dropout=dropout, weights=weights)
        return self.readout.loss(run) + sum(part.term(self, run) for part in self.parts.values())

    def tensors(self) -> dict[str, Tensor]:
        """Every live tensor that could be saved, by its name in a run."""
        named: dict[str, Tensor] = {BACKBONE + name: value for name, value in self.backbone.weights().items()}
        for prefix, module in {"readout": self.readout, **self.parts}.items():
            named |= module.state_dict(prefix=f"{prefix}.", keep_vars=True)
        return named

    def trained(self) -> dict[str, nn.Parameter]:
        return {
            name: tensor
            for name, tensor in self.tensors().items()
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad
        }

    def trained_values(self) -> int:
        return sum(parameter.numel() for parameter in self.trained().values())

    def saved(self) -> dict[str, Tensor]:
        """All that prediction needs and the base checkpoint lacks, frozen or not."""
        return {
            name: tensor.detach()
            for name, tensor in self.tensors().items()
            if tensor.requires_grad
            or not name.startswith(BACKBONE)
            or name.removeprefix(BACKBONE) in self.backbone.altered
        }

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Take the values of `saved`. Raises KeyError or ValueError where they are not this model's."""
        live = self.tensors()
        for name, value in saved.items():
            # An empty tensor is one whose size comes from the data, such as a vocabulary.
            if live[name].numel() and live[name].shape != value.shape:
                raise ValueError(f"{name} has shape {list(value.shape)}, not {list(live[name].shape)}")
            live[name].data = value.to(live[name].device, copy=True)
            if name.startswith(BACKBONE):
                self.backbone.altered.add(name.removeprefix(BACKBONE))
