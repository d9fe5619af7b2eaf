"""TinyBERT's task-specific distillation (Jiao et al. 2020)."""

from torch import Tensor, nn

from gluetune.core.axes import Lesson
from gluetune.core.model import Model
from gluetune.core.passes import Layer, Pass, Site, Where, widened
from gluetune.methods.distillation import TinyBertOptions
from gluetune.methods.distillation.distill import Distill
from gluetune.methods.distillation.following import (
    record_in_training,
    refusal,
    same_pass,
    teacher_of,
)
from gluetune.methods.transformer import transformer_of


def matched_depths(student: int, teacher: int) -> list[int]:
    """The teacher's depth for each of the student's, from 0 for the embeddings."""
    return [depth * teacher // student for depth in range(student + 1)]


def _note_scores(inner: Layer, scores: Tensor, where: Where) -> Tensor:
    if where.run.batch.labelled:
        where.note(where.site, scores)
    return inner(scores)


class TinyBert(Distill):
    """First `Σ_m MSE(A_m, A'_m) + Σ_m MSE(H_m W, H'_m)`, with A the scores before softmax; then `distill`.

    The paper's two stages are here two phases of one run, under one falling rate. Each mean is over an
    example's real tokens, where the authors' includes padding.
    """

    options: TinyBertOptions

    def prepare(self, model: Model, lesson: Lesson) -> None:
        teacher = teacher_of(model, lesson, "tinybert")
        ours, theirs = (transformer_of(own) for own in (model, teacher))
        if ours.stock.config.num_attention_heads != theirs.stock.config.num_attention_heads:
            raise refusal("tinybert", "has another number of attention heads than the student")
        if theirs.depth < ours.depth:
            raise refusal("tinybert", "has fewer blocks than the student")
        for backbone in (ours, theirs):
            backbone.watch_blocks(record_in_training)
            for site in backbone.sites("scores"):
                backbone.edit(site, _note_scores)
        widths = (own.stock.config.hidden_size for own in (ours, theirs))
        self.projection = nn.Linear(*widths).to(model.device)
        self._depths = matched_depths(ours.depth, theirs.depth)
        self._teacher = [teacher]  # In a list, so that it is no part of the student.

    def _matching_layers(self, model: Model) -> bool:
        return model.clock.step < self.options.layers * model.clock.total

    def weigh(self, model: Model, run: Pass) -> Tensor | float:
        return 0.0 if self._matching_layers(model) else super().weigh(model, run)

    def term(self, model: Model, run: Pass) -> Tensor | float:
        if not self._matching_layers(model):
            return super().term(model, run)
        batch, taught = run.batch, same_pass(self._teacher[0], run)
        total: Tensor | float = 0.0
        for ours, theirs in enumerate(self._depths):
            states = self.projection(widened(run.recorded(Site("depth", ours))))
            gap = states - taught.recorded(Site("depth", theirs))
            total = total + batch.by_example(gap.square().mean(-1), batch.source.owners)
            if ours:
                gap = run.notes[Site("scores", ours - 1)][0] - taught.notes[Site("scores", theirs - 1)][0]
                total = total + batch.by_example(gap.square().mean(-1), batch.source.pair_owners)
        return total
