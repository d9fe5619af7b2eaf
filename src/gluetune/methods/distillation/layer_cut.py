"""DistilBERT's recipe (Sanh et al. 2019), applied on a task where theirs is in pretraining."""

from dataclasses import replace

import torch
from torch import Tensor

from gluetune.core.deciders import NumberDecider
from gluetune.core.forward import Pass, Site, upcast
from gluetune.core.interfaces import Lesson, Part
from gluetune.core.model import Model
from gluetune.methods.distillation import LayerCutOptions, StateCosineOptions, kept_blocks
from gluetune.methods.distillation.teacher import bad_teacher, load_teacher, record_in_training, teacher_pass
from gluetune.methods.transformer import transformer_of
from gluetune.readouts.head import Head

_LAST_STATES = Site("states")


class LayerCut(Part):
    """Makes a shallower student from the teacher's embeddings, its head and some of its blocks."""

    options: LayerCutOptions

    def attach(self, model: Model) -> None:
        backbone = transformer_of(model)
        self._kept = kept_blocks(backbone.depth, self.options.layers)
        backbone.keep_blocks(self._kept)

    @torch.no_grad()
    def prepare(self, model: Model, lesson: Lesson) -> None:
        """Copy the teacher's weights into the student, after merging any adapters into them."""
        teacher = load_teacher(model, lesson, "layer-cut")
        if not all(part.merge(teacher) for part in teacher.parts.values()):
            raise bad_teacher("layer-cut", "has parts that cannot be merged into its weights")
        ours, theirs = transformer_of(model), transformer_of(teacher)
        assert isinstance(model.readout, Head) and isinstance(teacher.readout, Head)
        if len({(head.options.pooling, bool(head.dense)) for head in (model.readout, teacher.readout)}) > 1:
            raise bad_teacher("layer-cut", "has another head.pooling than the student")
        if "layer-cut" in teacher.parts:
            raise bad_teacher("layer-cut", "was itself cut")
        theirs.keep_blocks(self._kept)
        for name, weight in theirs.weights().items():
            parameter = ours.weights()[name]
            if not torch.equal(parameter.to(weight.dtype), weight):
                parameter.data = upcast(weight).clone()
                ours.altered.add(name)
        answer, task = teacher.readout.answer, teacher.readout.task
        unscaled = answer.decider == NumberDecider()
        source_task = replace(task, bounds=None) if unscaled else task
        model.readout.continue_from(source_task, teacher.readout.state_dict(), "")


class StateCosine(Part):
    """Adds the loss `1 − cos(h, h')` between the two models' last hidden states, averaged over tokens."""

    options: StateCosineOptions

    def prepare(self, model: Model, lesson: Lesson) -> None:
        teacher = load_teacher(model, lesson, "state-cosine")
        backbones = [transformer_of(model), transformer_of(teacher)]
        if len({backbone.hf_model.config.hidden_size for backbone in backbones}) > 1:
            raise bad_teacher("state-cosine", "has another width than the student")
        for backbone in backbones:
            backbone.watch_states(record_in_training)
        self._teacher = [teacher]  # In a list, so that it is not registered as a submodule.

    def term(self, model: Model, run: Pass) -> Tensor:
        states = upcast(run.recorded(_LAST_STATES))
        target = upcast(teacher_pass(self._teacher[0], run).recorded(_LAST_STATES))
        distance = 1 - torch.cosine_similarity(states, target)
        return self.options.weight * run.batch.by_example(distance, run.batch.source.example_index)
