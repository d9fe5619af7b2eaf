"""TinyBERT's task-specific distillation (Jiao et al. 2020)."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from gluetune.core.batch import Indices, chunks
from gluetune.core.forward import Layer, Pass, Site, Where, widened
from gluetune.core.interfaces import Lesson
from gluetune.core.model import Model
from gluetune.methods.distillation import TinyBertOptions
from gluetune.methods.distillation.distill import Distill
from gluetune.methods.distillation.following import (
    record_in_training,
    refusal,
    same_pass,
    teacher_of,
)
from gluetune.methods.distillation.regression import RidgeFit
from gluetune.methods.transformer import transformer_of
from gluetune.tasks.task import Example

_ALIGNING_ROWS, _ALIGNING_TOKENS = 256, 4096
#: A pass keeps the attention scores of every block in both models.
_TOKENS_PER_ALIGNING_PASS = 1024


class _Match(NamedTuple):
    """The student's values at one place, which `mapping` should turn into the teacher's."""

    mapping: nn.Module
    student: Tensor
    teacher: Tensor
    #: The example that each row of the values belongs to.
    example_index: Indices


def matched_depths(student: int, teacher: int) -> list[int]:
    """The teacher's depth for each of the student's, from 0 for the embeddings."""
    return [depth * teacher // student for depth in range(student + 1)]


def _note_scores(inner: Layer, scores: Tensor, where: Where) -> Tensor:
    if where.run.batch.labelled:
        where.note(where.site, scores)
    return inner(scores)


class TinyBert(Distill):
    """Minimises `Σ_m MSE(A_m M_m, A'_m) + Σ_m MSE(H_m W, H'_m)` first, and then the loss of `distill`.

    A is the attention scores before softmax, and H the states. The paper's two stages are here two phases of
    one run, under one falling rate. Each mean is over an example's real tokens, where the authors' includes
    padding.

    The authors' students have already matched their teacher's heads in pretraining. Any other student's heads
    come in an unrelated order, and pulling them, and its states through a random W, towards the teacher's
    destroys what it knew. So each block has a learned map M_m between the two sets of heads, and W and M_m
    start at their least-squares fit. With `align=false`, M_m is the identity and W starts at random.
    """

    options: TinyBertOptions

    def prepare(self, model: Model, lesson: Lesson) -> None:
        teacher = teacher_of(model, lesson, "tinybert")
        ours, theirs = (transformer_of(own) for own in (model, teacher))
        if ours.hf_model.config.num_attention_heads != theirs.hf_model.config.num_attention_heads:
            raise refusal("tinybert", "has another number of attention heads than the student")
        if theirs.depth < ours.depth:
            raise refusal("tinybert", "has fewer blocks than the student")
        for backbone in (ours, theirs):
            backbone.watch_blocks(record_in_training)
            for site in backbone.sites("scores"):
                backbone.edit(site, _note_scores)
        widths = (own.hf_model.config.hidden_size for own in (ours, theirs))
        self.projection = nn.Linear(*widths).to(model.device)
        heads = ours.hf_model.config.num_attention_heads
        self.head_maps = nn.ModuleList(
            nn.Linear(heads, heads) if self.options.align else nn.Identity() for _ in range(ours.depth)
        ).to(model.device)
        self._depths = matched_depths(ours.depth, theirs.depth)
        self._teacher = [teacher]  # In a list, so that it is no part of the student.
        # The rehearsal that only looks for refusals comes before the teacher has answered any row.
        if self.options.align and (rows := [row for row in lesson.rows.examples if row.note("taught")]):
            self._align(model, rows)

    def _matching_layers(self, model: Model) -> bool:
        return model.clock.step < self.options.layers * model.clock.total

    def weigh(self, model: Model, run: Pass) -> Tensor | float:
        return 0.0 if self._matching_layers(model) else super().weigh(model, run)

    def term(self, model: Model, run: Pass) -> Tensor | float:
        if not self._matching_layers(model):
            return super().term(model, run)
        total: Tensor | float = 0.0
        for match in self._matches(run):
            gap = match.mapping(match.student) - match.teacher
            total = total + run.batch.by_example(gap.square().mean(-1), match.example_index)
        return total

    def _matches(self, run: Pass) -> Iterator[_Match]:
        tokens, taught = run.batch.source, same_pass(self._teacher[0], run)
        for ours, theirs in enumerate(self._depths):
            states = widened(run.recorded(Site("depth", ours)))
            yield _Match(
                self.projection, states, taught.recorded(Site("depth", theirs)), tokens.example_index
            )
            if ours:
                (scores,), (target,) = (
                    run.notes[Site("scores", ours - 1)],
                    taught.notes[Site("scores", theirs - 1)],
                )
                yield _Match(self.head_maps[ours - 1], scores, target, tokens.pair_example_index)

    @torch.no_grad()
    def _align(self, model: Model, rows: Sequence[Example]) -> None:
        """Start the projection and the head maps at their least-squares fit on a sample of `rows`."""
        encoded = model.readout.encode(rows[:: math.ceil(len(rows) / _ALIGNING_ROWS)])
        sample = next(chunks(encoded, None, _ALIGNING_TOKENS))
        fits = {layer: RidgeFit(layer) for layer in self.modules() if isinstance(layer, nn.Linear)}
        for chunk in chunks(sample, None, _TOKENS_PER_ALIGNING_PASS):
            for match in self._matches(model(model.batch(chunk, labelled=True))):
                fits[cast(nn.Linear, match.mapping)].add(match.student, match.teacher)
        for fit in fits.values():
            fit.solve()
