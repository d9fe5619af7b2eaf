"""TinyBERT's task-specific distillation (Jiao et al. 2020)."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from gluetune.core.batch import Indices, chunks
from gluetune.core.forward import Layer, Pass, Site, Where, upcast
from gluetune.core.interfaces import Lesson
from gluetune.core.model import Model
from gluetune.methods.distillation import TinyBertOptions
from gluetune.methods.distillation.distill import Distill
from gluetune.methods.distillation.teacher import bad_teacher, load_teacher, record_in_training, teacher_pass
from gluetune.methods.transformer import transformer_of
from gluetune.tasks.task import Example

_ALIGNING_ROWS, _ALIGNING_TOKENS = 256, 4096
#: This is small, because a pass keeps the attention scores of every block in both models.
_TOKENS_PER_ALIGNING_PASS = 1024
#: The ridge penalty, as a fraction of the inputs' mean variance.
_PENALTY = 0.01


class RidgeFit:
    """Fits a linear layer by ridge regression, a batch at a time, in float64 on the CPU."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        size = layer.in_features + 1  # The last input is a constant, for the bias.
        self._gram = torch.zeros(size, size, dtype=torch.float64)
        self._moments = torch.zeros(size, layer.out_features, dtype=torch.float64)

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        """Add `[n, in_features]` inputs and their `[n, out_features]` targets to the normal equations."""
        inputs = nn.functional.pad(inputs.cpu().double(), (0, 1), value=1.0)
        self._gram += inputs.T @ inputs
        self._moments += inputs.T @ targets.cpu().double()

    @torch.no_grad()
    def solve(self) -> None:
        """Solve the normal equations, and write the solution into the layer."""
        count, sums = self._gram[-1, -1], self._gram[-1, :-1]
        scatter = (self._gram.diagonal()[:-1] - sums.square() / count).mean()
        penalty = torch.full_like(self._gram[0], _PENALTY * scatter.item() + 1e-6)
        penalty[-1] = 0
        solution = torch.linalg.solve(self._gram + penalty.diag(), self._moments).float()
        self._layer.weight.copy_(solution[:-1].T)
        self._layer.bias.copy_(solution[-1])


class _Match(NamedTuple):
    """The student's and the teacher's values at one layer, and the learned map from one to the other."""

    mapping: nn.Module
    student: Tensor
    teacher: Tensor
    #: The example that each row of the values belongs to.
    example_index: Indices


def matched_depths(student: int, teacher: int) -> list[int]:
    """Return the teacher's layer that each of the student's imitates. Layer 0 is the embeddings."""
    return [depth * teacher // student for depth in range(student + 1)]


def _note_scores(inner: Layer, scores: Tensor, where: Where) -> Tensor:
    """Keep a block's attention scores in the pass for the loss to read, if the batch has labels."""
    if where.run.batch.labelled:
        where.note(where.site, scores)
    return inner(scores)


class TinyBert(Distill):
    """Trains the student to match the teacher's attention and hidden states, and then its predictions.

    The first loss is `Σ_m MSE(A_m M_m, A'_m) + Σ_m MSE(H_m W, H'_m)`, where A is the attention scores before
    softmax and H the states. The second is that of `distill`. The paper's two stages are here two phases of
    one run, under one falling rate. Each mean is over an example's real tokens, where the authors' includes
    padding.

    The authors' students have already matched their teacher's heads in pretraining. Any other student's heads
    come in an unrelated order, and pulling them, and its states through a random W, towards the teacher's
    destroys what it knew. So each block has a learned map M_m between the two sets of heads, and W and M_m
    start at their least-squares fit. With `align=false`, M_m is the identity and W starts at random.
    """

    options: TinyBertOptions

    def prepare(self, model: Model, lesson: Lesson) -> None:
        teacher = load_teacher(model, lesson, "tinybert")
        ours, theirs = transformer_of(model), transformer_of(teacher)
        config, teacher_config = ours.hf_model.config, theirs.hf_model.config
        if (heads := config.num_attention_heads) != teacher_config.num_attention_heads:
            raise bad_teacher("tinybert", "has another number of attention heads than the student")
        if theirs.depth < ours.depth:
            raise bad_teacher("tinybert", "has fewer blocks than the student")
        for backbone in (ours, theirs):
            backbone.watch_blocks(record_in_training)
            for site in backbone.sites("scores"):
                backbone.edit(site, _note_scores)
        self.projection = nn.Linear(config.hidden_size, teacher_config.hidden_size).to(model.device)
        self.head_maps = nn.ModuleList(
            nn.Linear(heads, heads) if self.options.align else nn.Identity() for _ in range(ours.depth)
        ).to(model.device)
        self._depths = matched_depths(ours.depth, theirs.depth)
        self._teacher = [teacher]  # In a list, so that it is not registered as a submodule.
        # No row has the teacher's prediction yet in the dry run that only checks the arguments.
        if self.options.align and (rows := [row for row in lesson.rows.examples if row.note("taught")]):
            self._align(model, rows)

    def _matching_layers(self, model: Model) -> bool:
        """Return whether training is still in its first phase, which matches the layers."""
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
        """Run the teacher on the batch, and yield each layer's pair of states and of attention scores."""
        tokens, taught = run.batch.source, teacher_pass(self._teacher[0], run)
        for depth, teacher_depth in enumerate(self._depths):
            states = upcast(run.recorded(Site("depth", depth)))
            target = taught.recorded(Site("depth", teacher_depth))
            yield _Match(self.projection, states, target, tokens.example_index)
            if depth:
                (scores,) = run.notes[Site("scores", depth - 1)]
                (target,) = taught.notes[Site("scores", teacher_depth - 1)]
                yield _Match(self.head_maps[depth - 1], scores, target, tokens.pair_example_index)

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
