"""Running a teacher on the student's tokens, so that their hidden states can be compared."""

from dataclasses import replace

import torch
from torch import Tensor

from gluetune.backbones.packed import PackedTransformer
from gluetune.core.forward import Pass, Where
from gluetune.core.interfaces import Lesson
from gluetune.core.model import Model
from gluetune.errors import UsageError
from gluetune.methods.transformer import transformer_of
from gluetune.readouts.head import Head


def load_teacher(student: Model, lesson: Lesson, method: str) -> Model:
    """Return the frozen teacher of the student's task, or refuse one whose states `method` cannot read."""
    assert lesson.teacher
    teacher = lesson.teacher(student.readout.task)
    backbone = teacher.backbone
    if not (isinstance(backbone, PackedTransformer) and backbone.sites("scores")):
        raise bad_teacher(method, "is of a model family whose attention scores gluetune cannot reach")
    if not isinstance(teacher.readout, Head) or teacher.num_virtual_tokens:
        raise bad_teacher(method, "answers through a prompt")
    if backbone.tokenizer.get_vocab() != transformer_of(student).tokenizer.get_vocab():
        raise bad_teacher(method, "has another vocabulary than the student")
    backbone.skips_unread_tokens = False
    return teacher.requires_grad_(False)


def bad_teacher(method: str, fault: str) -> UsageError:
    """Return the error for a teacher that `method` cannot use. `fault` continues "The teacher ..."."""
    return UsageError("bad_teacher", f"The teacher {fault}, so {method} cannot use it. --method distill can.")


def record_in_training(states: Tensor, where: Where) -> None:
    """Record hidden states in the pass for a loss to read, but only in batches that have labels."""
    if where.run.batch.labelled:
        where.record(states)


@torch.no_grad()
def teacher_pass(teacher: Model, run: Pass) -> Pass:
    """Run the teacher on the batch of the student's pass `run`, without gradients."""
    return teacher(replace(run.batch, task=teacher.readout.task.name))
