"""MPT: multitask prompt tuning (Wang et al. 2023).

Task k's prompt is a shared prompt times a rank-one matrix, `P* ∘ (u_k v_kᵀ)`. There are three stages:

    1. Prompt tuning learns a teacher prompt for each source task.
    2. `mpt-source` trains P* and the vectors on all the sources, distilling each teacher.
    3. `mpt` starts from P* and the mean vectors, and trains them on the target task.

Distillation adds `λ·(KL(teacher ‖ student) + the mean squared error of their last hidden states)`. The KL is
over the task's answers, where the paper's is over T5's whole vocabulary.
"""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from gluetune.core.forward import Pass, Where
from gluetune.core.interfaces import Findings, Lesson
from gluetune.core.model import BACKBONE, Model, readout_prefix
from gluetune.errors import UsageError
from gluetune.methods.peft.prompt import SoftPrompt, Text, initial_prompt
from gluetune.methods.transfer import MptOptions
from gluetune.methods.transfer.sources import (
    arrays,
    check_runs,
    choose_sources,
    prompt_stage,
    report_weights,
    saved_prompt,
    source_names,
    trained_method,
)
from gluetune.methods.transformer import transformer_of
from gluetune.recipes.stages import Source, Stage, StagedOptions, StageRunner, Start
from gluetune.runs.folder import RunFolder

# Multipliers of the learning rate for u and v. The paper uses 0.4 for them and 0.3 for the prompt. On T5 the
# prompt's rate suits its large embeddings, and would wreck vectors whose entries lie near 1.
_VECTOR_LR, _VECTOR_LR_ON_T5 = 4 / 3, 1 / 25


class DecomposedPrompt(SoftPrompt):
    """A soft prompt that is the shared P* times a rank-one matrix for each task.

    The vectors u and v start at 1, whereas those of the peft library start near 0.
    """

    options: MptOptions

    def attach(self, model: Model) -> None:
        self.reserve(model, self.options.length, "mpt.length")
        self.shared = nn.Parameter(initial_prompt(model, self.options.length, self.options.init))
        self._tasks = list(model.readouts)
        self.u = nn.ParameterList(torch.ones(self.shared.shape[0]) for _ in self._tasks)
        self.v = nn.ParameterList(torch.ones(self.shared.shape[1]) for _ in self._tasks)

    def rows(self, text: Text, where: Where) -> Tensor:
        task = self._tasks.index(where.run.batch.task)
        return self.shared * torch.outer(self.u[task], self.v[task])

    def lr_multipliers(self, model: Model) -> Mapping[nn.Parameter, float]:
        multiplier = self.options.vector_rate
        if multiplier is None:
            on_t5 = transformer_of(model).family.text_to_text
            multiplier = _VECTOR_LR_ON_T5 if on_t5 else _VECTOR_LR
        return {**super().lr_multipliers(model), **dict.fromkeys([*self.u, *self.v], multiplier)}


class Mpt(DecomposedPrompt):
    """The target stage, which starts from the sources' P* and their mean u and v, and trains all three."""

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
    """Holds one teacher's prompt and head. Prediction does not need them, so they are not saved."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = list(weights)
        for index, weight in enumerate(weights.values()):
            self.register_buffer(str(index), weight.detach().clone(), persistent=False)

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self.buffers(), strict=True))


class MptSource(DecomposedPrompt):
    """The source stage, which distils each task's teacher prompt into the decomposed prompt.

    A teacher is the same backbone with that task's own prompt and head, run without dropout.
    """

    def attach(self, model: Model) -> None:
        super().attach(model)
        transformer_of(model).watch_states(self._record_states)
        self.teachers = nn.ModuleList()
        for task in range(len(self._tasks)):
            prefixes = (BACKBONE, self._head_prefix(task))
            head = {name: weight for name, weight in model.trained().items() if name.startswith(prefixes)}
            self.teachers.append(_Teacher({"prompt": self.shared, **head}))

    def _head_prefix(self, task: int) -> str:
        """Return the prefix of the names of a task's head weights. The first task's has no task name."""
        return readout_prefix(self._tasks[task] if task else None)

    @torch.no_grad()
    def prepare(self, model: Model, lesson: Lesson) -> None:
        """Load each teacher's prompt and head from its prompt-tuning run."""
        for task, run in enumerate(lesson.sources):
            self._check_teacher(model.for_task(self._tasks[task]), run)
            saved = {"prompt": saved_prompt(run), **arrays(run)}
            for name, weight in self._teacher(task).items():
                learned = saved.get(name.replace(self._head_prefix(task), readout_prefix()))
                if learned is not None:
                    weight.copy_(torch.from_numpy(learned))

    def _check_teacher(self, model: Model, run: RunFolder) -> None:
        """Refuse a teacher whose kind of task or classes differ from those of its student's task."""
        theirs, ours = run.read().task, model.readout.task
        if (theirs.kind, theirs.classes) != (ours.kind, ours.classes):
            raise UsageError(
                "bad_source",
                f"--source {run.path} cannot teach {ours.name}, because it learned other labels. "
                "Give the task as the source instead.",
            )

    def _teacher(self, task: int) -> dict[str, Tensor]:
        return cast(_Teacher, self.teachers[task]).weights

    def _record_states(self, states: Tensor, where: Where) -> None:
        """Keep the last hidden states of a training pass, with the example of each, for distillation."""
        if where.run.batch.labelled:
            where.note((self, where.site.stack), states)
            where.note((self, where.site.stack, "example"), where.example)

    def term(self, model: Model, run: Pass) -> Tensor | float:
        weight = self.options.distillation
        return weight * sum(self.distillation(model, run)) if weight else 0.0

    def distillation(self, model: Model, run: Pass) -> tuple[Tensor, Tensor]:
        """Run the teacher, and return the KL of the logits and the error of the states, each `[examples]`."""
        values = self._teacher(self._tasks.index(run.batch.task))
        vectors = {*self.u, *self.v}

        def teacher_value(name: str, parameter: nn.Parameter) -> Tensor:
            if parameter in vectors:
                return torch.ones_like(parameter)
            return values.get("prompt" if parameter is self.shared else name, parameter)

        with torch.no_grad():
            teacher_run = model(run.batch, weights=teacher_value)
        temperature = self.options.temperature
        outputs = model.readout.answer.distance(run.scores / temperature, teacher_run.scores / temperature)
        states = torch.zeros_like(outputs)
        for stack in ("main", "decoder"):
            if (self, stack) in run.notes:
                student, teacher = (
                    torch.cat(run.notes[self, stack]),
                    torch.cat(teacher_run.notes[self, stack]),
                )
                errors = (student.to(states.dtype) - teacher.to(states.dtype)).square().mean(-1)
                example, zeros = torch.cat(run.notes[self, stack, "example"]), torch.zeros_like(states)
                states = states + zeros.scatter_reduce(0, example, errors, "mean", include_self=False)
        return outputs, states

    def state(self) -> dict[str, Tensor]:
        return dict(self.teachers.named_buffers())


def train_sources(options: MptOptions, runner: StageRunner) -> Start:
    """Train the teachers and the `mpt-source` stage, unless --source is one finished `mpt-source` run."""
    sources = choose_sources(runner)
    if len(sources) == 1 and (run := sources[0].run) and trained_method(run)[0] == "mpt-source":
        check_runs(sources, ["mpt-source"], length=options.length)
        return Start([run], [learned.task.name for learned in run.read().learned])
    teachers = _teachers(sources, options, runner)
    settings = options.model_dump(exclude=set(StagedOptions.model_fields))
    shared = Stage("mpt-source", sources, settings, after=teachers)
    return Start(runner.train([shared]), source_names(sources))


def train_teachers(options: MptOptions, runner: StageRunner) -> Start:
    """Train a teacher prompt for each task of an `mpt-source` run, in the order of the tasks."""
    sources = runner.given or runner.targets
    if len(sources) != len(runner.targets):
        raise UsageError(
            "bad_source",
            f"mpt-source needs a teacher for each of its {len(runner.targets)} task(s), and --source names "
            f"{len(sources)}. Give one per task in the same order, or none.",
        )
    return Start(runner.train(_teachers(sources, options, runner)), source_names(sources))


def _teachers(sources: Sequence[Source], options: MptOptions, runner: StageRunner) -> list[Stage | Source]:
    """Return a prompt-tuning stage for each source, and refuse a finished run with another readout."""
    check_runs(sources, ["prompt-tuning", "spot"])
    ((wanted, our_options),) = runner.recipe.pieces["readout"].items()
    for run in [source.run for source in sources if source.run]:
        ((readout, their_options),) = run.read().recipe["pieces"]["readout"].items()
        if (readout, their_options.get("pooling")) != (wanted, our_options.get("pooling")):
            raise UsageError(
                "bad_source",
                f"--source {run.path} cannot be a teacher for mpt, which needs this run's readout ({wanted}) "
                "and pooling. Give its task as the source instead.",
            )
    return [prompt_stage(source, options) for source in sources]
