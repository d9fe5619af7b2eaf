"""The model that is trained: a backbone, a readout for each task, and the parts attached to them."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.batch import Batch, Encoded, Tokens, on
from gluetune.core.forward import Clock, Edit, Pass, Site, Weights, tracking_examples, upcast
from gluetune.core.interfaces import Backbone, Part, Readout
from gluetune.core.seeds import seeded
from gluetune.core.substitution import Substitution

BACKBONE = "backbone."


def readout_prefix(extra_task: str | None = None) -> str:
    """Return the prefix of a readout's keys in saved weights: the first task's, or an extra task's."""
    return "readout." if extra_task is None else f"readout:{extra_task}."


class Model(nn.Module):
    """A backbone with its readouts and parts. Calling it on a `Batch` returns a `Pass`.

    One task is current, at first the first one, and `readout` and `batch` refer to that task.

    Attributes:
        backbone: The network whose layers parts can find and edit.
        readouts: Each task's readout, by task name.
        parts: The attached parts, by method name.
        bf16: Whether the backbone runs under bf16 autocast.
        num_virtual_tokens: The length of the soft prompt, or 0.
        clock: The position of the step in progress, or of the last one.
    """

    def __init__(self, backbone: Backbone, *readouts: Readout, bf16: bool = False) -> None:
        super().__init__()
        self.backbone = backbone
        self.readouts = {readout.task.name: readout for readout in readouts}
        self._readouts = nn.ModuleList(readouts)
        self._current_task = readouts[0].task.name
        self.bf16 = bf16
        self.parts: dict[str, Part] = {}
        self.num_virtual_tokens = 0
        self.clock = Clock(0, 1)
        self.eval()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def readout(self) -> Readout:
        """The current task's readout."""
        return self.readouts[self._current_task]

    def for_task(self, task: str | None) -> Self:
        """Return a view of this model, with the same weights, whose current task is `task`."""
        if task in (None, self._current_task):
            return self
        view = copy.copy(self)
        view._current_task = str(task)
        return view

    def attach(self, name: str, part: Part) -> None:
        """Run `part.attach`, and register the part under `name`, which prefixes its saved weights."""
        part.attach(self)
        self.parts[name] = part
        self.add_module(f"part:{name}", part.to(self.device).train(self.backbone.training))

    def reserve_prompt(self, length: int, option: str) -> None:
        """Begin each source sequence with placeholders, for an edit of the embeddings to fill.

        Args:
            length: The number of placeholders.
            option: The option to name in the refusal if no room is left for the text.
        """
        self.num_virtual_tokens += length
        for readout in self.readouts.values():
            readout.leave_room(length, option)

    def batch(self, rows: Sequence[Encoded], *, labelled: bool = False) -> Batch:
        """Collate encoded examples of the current task into a micro-batch.

        Args:
            rows: The result of `model.readout.encode(examples)`.
            labelled: Whether to include the labels, which `loss` needs.
        """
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
        self.backbone.collate(source)
        target = Tokens.join([row.target for row in rows]) if rows[0].target else None
        output_example_index = np.repeat(np.arange(len(rows)), outputs)
        return Batch(self._current_task, examples, source, target, output_example_index, columns)

    def forward(
        self,
        batch: Batch,
        *,
        dropout: int | None = None,
        edits: Mapping[Site, Edit] | None = None,
        weights: Weights | None = None,
        commit: bool = False,
    ) -> Pass:
        """Run one forward pass.

        Args:
            batch: A micro-batch of E examples, of any of the model's tasks.
            dropout: The seed of the dropout masks, or None to turn dropout off.
            edits: Edits of layers for this pass only, by site.
            weights: `weights(name, parameter)` returns the value to use in place of each trained parameter.
            commit: Whether the pass may update buffers.

        Returns:
            The pass, whose `scores` are the logits, `[E, answers]`.
        """
        run = Pass(batch, dropout, edits or {}, commit)
        if self.backbone.training != (dropout is not None):
            self.train(dropout is not None)
        device = self.device
        with ExitStack() as context:
            if dropout is not None:
                context.enter_context(seeded(dropout, device))
            if weights is not None:
                context.enter_context(Substitution(self.trained(), weights))
            # Autocast is entered for each pass, because it caches its casts of the weights until it exits.
            with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
                outputs = self.backbone(run)
            with tracking_examples(batch.output_example_index):
                run.outputs = upcast(outputs)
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
        """Return each example's weighted task loss plus the parts' terms, `[E]`. See `Loss` for details."""
        model = self.for_task(batch.task)
        run = model(batch, dropout=dropout, edits=edits, weights=weights, commit=commit)
        weight = math.prod(part.weigh(model, run) for part in self.parts.values())
        # A zero gradient would still move weights under AdamW, so a loss of weight 0 is not computed.
        skipped = not isinstance(weight, Tensor) and weight == 0
        task_loss = run.scores.new_zeros(len(batch)) if skipped else weight * model.readout.loss(run)
        return task_loss + sum(part.term(model, run) for part in self.parts.values())

    def tensors(self) -> dict[str, Tensor]:
        """Return every live parameter and persistent buffer, under the name that it has in saved weights."""
        named: dict[str, Tensor] = {BACKBONE + name: value for name, value in self.backbone.weights().items()}
        for index, (task, readout) in enumerate(self.readouts.items()):
            named |= readout.state_dict(prefix=readout_prefix(task if index else None), keep_vars=True)
        for name, part in self.parts.items():
            named |= part.state_dict(prefix=f"{name}.", keep_vars=True)
        return named

    def trained(self) -> dict[str, nn.Parameter]:
        """Return the parameters that require a gradient, by name."""
        return {
            name: tensor
            for name, tensor in self.tensors().items()
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad
        }

    def lr_multipliers(self) -> dict[nn.Parameter, float]:
        """Return the learning-rate multipliers that the parts ask for. Where two differ, the later wins."""
        return dict(chain.from_iterable(part.lr_multipliers(self).items() for part in self.parts.values()))

    def trained_values(self) -> int:
        """Return the number of trained scalar values."""
        return sum(parameter.numel() for parameter in self.trained().values())

    @contextmanager
    def at(self, clock: Clock) -> Iterator[None]:
        """Set the clock for one step, and freeze the parts' inactive parameters until the block ends."""
        self.clock = clock
        inactive = [part.inactive_parameters(self, clock) for part in self.parts.values()]
        with ExitStack() as context:
            for parameter in list(chain.from_iterable(inactive)):
                if parameter.requires_grad:
                    parameter.requires_grad_(False)
                    context.callback(parameter.requires_grad_, True)
            yield

    def saved(self) -> dict[str, Tensor]:
        """Return the tensors that a run saves: all that prediction needs and the base checkpoint lacks."""
        return {
            name: tensor.detach()
            for name, tensor in self.tensors().items()
            if tensor.requires_grad
            or not name.startswith(BACKBONE)
            or name.removeprefix(BACKBONE) in self.backbone.altered
        }

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Load saved tensors by name. Raises KeyError or ValueError if they do not fit this model."""
        live = self.tensors()
        for name, value in saved.items():
            # An empty tensor is one whose size comes from the data, such as a vocabulary.
            if live[name].numel() and live[name].shape != value.shape:
                raise ValueError(f"{name} has shape {list(value.shape)}, not {list(live[name].shape)}")
            widens = (live[name].dtype, value.dtype) == (torch.float32, torch.float16)
            if live[name].shape == value.shape and (widens or live[name].dtype == value.dtype):
                live[name].copy_(value)  # In place, as some matmuls round differently at another address.
            else:
                live[name].data = value.to(live[name].device, copy=True)
            if name.startswith(BACKBONE):
                self.backbone.altered.add(name.removeprefix(BACKBONE))
