"""A backbone, a readout per task, and the parts attached to them."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.batch import Batch, Encoded, Tokens, on
from gluetune.core.forward import Clock, Edit, Pass, Site, Weights, tracking_examples, widened
from gluetune.core.interfaces import Backbone, Part, Readout
from gluetune.core.seeds import seeded
from gluetune.core.substitution import Substitution

BACKBONE = "backbone."


def readout_prefix(further_task: str | None = None) -> str:
    """How the saved weights of a run's first readout begin, or those of a further task's."""
    return "readout." if further_task is None else f"readout:{further_task}."


class Model(nn.Module):
    """A model faces one of its tasks, at first the first: `readout` and `batch` are that task's."""

    def __init__(self, backbone: Backbone, *readouts: Readout, bf16: bool = False) -> None:
        super().__init__()
        self.backbone = backbone
        self.readouts = {readout.task.name: readout for readout in readouts}
        self._readouts = nn.ModuleList(readouts)
        self._faced = readouts[0].task.name
        self.bf16 = bf16
        self.parts: dict[str, Part] = {}
        self.num_virtual_tokens = 0
        #: That of the step in progress, or of the last.
        self.clock = Clock(0, 1)
        self.eval()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def readout(self) -> Readout:
        return self.readouts[self._faced]

    def facing(self, task: str | None) -> Self:
        """The same weights, turned to another of their tasks."""
        if task in (None, self._faced):
            return self
        turned = copy.copy(self)
        turned._faced = str(task)
        return turned

    def attach(self, name: str, part: Part) -> None:
        part.attach(self)
        self.parts[name] = part
        self.add_module(f"part:{name}", part.to(self.device).train(self.backbone.training))

    def reserve_prompt(self, slots: int, option: str) -> None:
        """Begin each source line with `slots` placeholders, for an edit of the embeddings to fill."""
        self.num_virtual_tokens += slots
        for readout in self.readouts.values():
            readout.leave_room(slots, option)

    def batch(self, rows: Sequence[Encoded], *, labelled: bool = False) -> Batch:
        examples = [row.example for row in rows]
        outputs = [row.outputs for row in rows]
        first_outputs = np.cumsum([0, *outputs])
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
        source = Tokens.join([row.source for row in rows], self.num_virtual_tokens)
        target = Tokens.join([row.target for row in rows]) if rows[0].target else None
        return Batch(self._faced, examples, source, target, np.repeat(np.arange(len(rows)), outputs), columns)

    def forward(
        self,
        batch: Batch,
        *,
        dropout: int | None = None,
        edits: Mapping[Site, Edit] | None = None,
        weights: Weights | None = None,
        commit: bool = False,
    ) -> Pass:
        """Run one pass. `edits` and `weights` hold for it alone."""
        run = Pass(batch, dropout, edits or {}, commit)
        if self.backbone.training != (dropout is not None):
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
            with tracking_examples(batch.output_example_index):
                run.outputs = widened(outputs)
                run.scores = self.readouts[batch.task](run.outputs, batch)
            for part in self.parts.values():
                run.scores = part.adjust_logits(run)
        return run

    def loss(
        self,
        batch: Batch,
        *,
        dropout: int | None,
        edits: Mapping[Site, Edit] | None = None,
        weights: Weights | None = None,
        commit: bool = False,
    ) -> Tensor:
        """[E], each example's task loss plus the parts' terms."""
        model = self.facing(batch.task)
        run = model(batch, dropout=dropout, edits=edits, weights=weights, commit=commit)
        share = math.prod(part.weigh(model, run) for part in self.parts.values())
        absent = not isinstance(share, Tensor) and share == 0  # A zero gradient would still move a weight.
        own = run.scores.new_zeros(len(batch)) if absent else share * model.readout.loss(run)
        return own + sum(part.term(model, run) for part in self.parts.values())

    def tensors(self) -> dict[str, Tensor]:
        """Every live tensor that could be saved, by its name in a run."""
        named: dict[str, Tensor] = {BACKBONE + name: value for name, value in self.backbone.weights().items()}
        for place, (task, readout) in enumerate(self.readouts.items()):
            named |= readout.state_dict(prefix=readout_prefix(task if place else None), keep_vars=True)
        for name, part in self.parts.items():
            named |= part.state_dict(prefix=f"{name}.", keep_vars=True)
        return named

    def trained(self) -> dict[str, nn.Parameter]:
        return {
            name: tensor
            for name, tensor in self.tensors().items()
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad
        }

    def trained_values(self) -> int:
        return sum(parameter.numel() for parameter in self.trained().values())

    @contextmanager
    def at(self, clock: Clock) -> Iterator[None]:
        """Inside, the parameters that sit this step out count as frozen."""
        self.clock = clock
        idle = [
            own
            for part in self.parts.values()
            for own in part.inactive_parameters(self, clock)
            if own.requires_grad
        ]
        for parameter in idle:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in idle:
                parameter.requires_grad_(True)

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
            if (live[name].shape, live[name].dtype) == (value.shape, value.dtype):
                live[name].copy_(value)  # Some products round differently at another address.
            else:
                live[name].data = value.to(live[name].device, copy=True)
            if name.startswith(BACKBONE):
                self.backbone.altered.add(name.removeprefix(BACKBONE))
