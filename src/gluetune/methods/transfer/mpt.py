"""Multitask prompt tuning (Wang et al. 2023)."""

from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.forward import Pass, Where
from gluetune.core.interfaces import Findings, Lesson
from gluetune.core.model import BACKBONE, Model, readout_prefix
from gluetune.errors import UsageError
from gluetune.methods.peft.prompt import SoftPrompt, Text, initial_prompt
from gluetune.methods.transfer.options import MptOptions
from gluetune.methods.transfer.sources import arrays, prompt_of
from gluetune.methods.transfer.weighing import report_weights
from gluetune.methods.transformer import transformer_of
from gluetune.runs.folder import RunFolder

# The paper's 0.4 beside 0.3. A rate that suits T5's large embeddings would wreck vectors that lie near 1.
_VECTOR_SHARE, _VECTOR_SHARE_ON_T5 = 4 / 3, 1 / 25


class Decomposed(SoftPrompt):
    """Task k's prompt is `P* ∘ (u_k v_kᵀ)`. The vectors start at 1, where peft's start near 0."""

    options: MptOptions

    def attach(self, model: Model) -> None:
        self.reserve(model, self.options.length, "mpt.length")
        self.shared = nn.Parameter(initial_prompt(model, self.options.length, self.options.init))
        self._tasks = list(model.readouts)
        self.u, self.v = (
            nn.ParameterList(torch.ones(size) for _ in self._tasks) for size in self.shared.shape
        )

    def prompt(self, task: int) -> Tensor:
        return self.shared * torch.outer(self.u[task], self.v[task])

    def rows(self, text: Text, where: Where) -> Tensor:
        return self.prompt(self._tasks.index(where.run.batch.task))

    def lr_multipliers(self, model: Model) -> Mapping[nn.Parameter, float]:
        share = self.options.vector_rate
        if share is None:
            on_t5 = transformer_of(model).family.text_to_text
            share = _VECTOR_SHARE_ON_T5 if on_t5 else _VECTOR_SHARE
        return {**super().lr_multipliers(model), **dict.fromkeys([*self.u, *self.v], share)}


class Mpt(Decomposed):
    """Starts from the sources' P* and the means of their vectors, and trains all three."""

    @torch.no_grad()
    def prepare(self, model: Model, lesson: Lesson) -> None:
        for run in lesson.sources:
            self.shared.copy_(torch.from_numpy(arrays(run, "mpt-source.")["shared"]))
            for name, vectors in (("u", self.u), ("v", self.v)):
                mean = np.mean(list(arrays(run, f"mpt-source.{name}.").values()), axis=0)
                for vector in vectors:
                    vector.copy_(torch.from_numpy(mean))

    def report(self, model: Model, findings: Findings) -> None:
        names = self.options.sources
        report_weights(findings, names, (1 / len(names) for _ in names))


class _Teacher(nn.Module):
    """One task's values for the student's trained weights. Prediction needs none, so none is saved."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = list(weights)
        for place, weight in enumerate(weights.values()):
            self.register_buffer(str(place), weight.detach().clone(), persistent=False)

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self.buffers(), strict=True))


class MptSource(Decomposed):
    """Adds `λ (KL(teacher ‖ student) + mean squared gap between their last states)`.

    The teacher is the same backbone with the task's own prompt and head, and no dropout. The KL is over
    the task's answers, where the paper's is over T5's whole vocabulary.
    """

    def attach(self, model: Model) -> None:
        super().attach(model)
        transformer_of(model).watch_states(self._keep)
        self.teachers = nn.ModuleList()
        for task in range(len(self._tasks)):
            own = (BACKBONE, self._head_prefix(task))
            head = {name: weight for name, weight in model.trained().items() if name.startswith(own)}
            self.teachers.append(_Teacher({"prompt": self.shared, **head}))

    def _head_prefix(self, task: int) -> str:
        return readout_prefix(self._tasks[task] if task else None)

    @torch.no_grad()
    def prepare(self, model: Model, lesson: Lesson) -> None:
        for task, run in enumerate(lesson.sources):
            self._check_teacher(model.facing(self._tasks[task]), run)
            saved = {"prompt": prompt_of(run), **arrays(run)}
            for name, weight in self._teacher(task).items():
                learned = saved.get(name.replace(self._head_prefix(task), readout_prefix()))
                if learned is not None:
                    weight.copy_(torch.from_numpy(learned))

    def _check_teacher(self, model: Model, run: RunFolder) -> None:
        theirs, ours = run.read().task, model.readout.task
        if (theirs.kind, theirs.classes) != (ours.kind, ours.classes):
            raise UsageError(
                "bad_source",
                f"{run.path} cannot teach {ours.name}: it learned other answers. "
                "Give the task as the source instead.",
            )

    def _teacher(self, task: int) -> dict[str, Tensor]:
        return cast(_Teacher, self.teachers[task]).weights

    def _keep(self, states: Tensor, where: Where) -> None:
        if where.run.batch.labelled:
            where.note((self, where.site.stack), states)
            where.note((self, where.site.stack, "example"), where.example)

    def term(self, model: Model, run: Pass) -> Tensor | float:
        weight = self.options.distillation
        return weight and weight * sum(self.distillation(model, run))

    def distillation(self, model: Model, run: Pass) -> tuple[Tensor, Tensor]:
        """The terms for the outputs and for the states, each [E]."""
        values = self._teacher(self._tasks.index(run.batch.task))
        vectors = {*self.u, *self.v}

        def as_taught(name: str, own: nn.Parameter) -> Tensor:
            if own in vectors:
                return torch.ones_like(own)
            return values.get("prompt" if own is self.shared else name, own)

        with torch.no_grad():
            taught = model(run.batch, weights=as_taught)
        temperature = self.options.temperature
        outputs = model.readout.answer.distance(run.scores / temperature, taught.scores / temperature)
        states = torch.zeros_like(outputs)
        for stack in (stack for stack in ("main", "decoder") if (self, stack) in run.notes):
            ours, theirs = (torch.cat(each.notes[self, stack]).to(states.dtype) for each in (run, taught))
            example = torch.cat(run.notes[self, stack, "example"])
            gaps = (ours - theirs).square().mean(-1)
            states = states + torch.zeros_like(states).scatter_reduce(
                0, example, gaps, "mean", include_self=False
            )
        return outputs, states

    def state(self) -> dict[str, Tensor]:
        return dict(self.teachers.named_buffers())
