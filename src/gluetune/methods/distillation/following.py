"""A teacher that reads the student's own tokens, so that their insides can be compared."""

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


def teacher_of(student: Model, lesson: Lesson, method: str) -> Model:
    assert lesson.teacher
    teacher = lesson.teacher(student.readout.task)
    backbone = teacher.backbone
    if not (isinstance(backbone, PackedTransformer) and backbone.sites("scores")):
        raise refusal(method, "is not of a family whose blocks gluetune can look into")
    if not isinstance(teacher.readout, Head) or teacher.num_virtual_tokens:
        raise refusal(method, "answers through a prompt")
    if backbone.tokenizer.get_vocab() != transformer_of(student).tokenizer.get_vocab():
        raise refusal(method, "has another vocabulary than the student")
    backbone.skips_unread_tokens = False
    return teacher.requires_grad_(False)


def refusal(method: str, fault: str) -> UsageError:
    return UsageError("bad_teacher", f"The teacher {fault}, so {method} cannot use it. --method distill can.")


def record_in_training(states: Tensor, where: Where) -> None:
    if where.run.batch.labelled:
        where.record(states)


@torch.no_grad()
def same_pass(teacher: Model, run: Pass) -> Pass:
    return teacher(replace(run.batch, task=teacher.readout.task.name))
