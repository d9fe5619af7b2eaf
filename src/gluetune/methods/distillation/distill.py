"""Distillation from soft targets (Hinton et al. 2015), or from logits (Tang et al. 2019)."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from gluetune.core.forward import Pass
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.core.seeds import derive
from gluetune.methods.distillation import DistillOptions
from gluetune.recipes.stages import StageRunner
from gluetune.tasks.task import Example, Prediction

_DROPPED, _SWAPPED, _EXCERPTED, _LONGEST_EXCERPT = 0.1, 0.1, 0.25, 5


def augmented_copies(rows: Sequence[Example], copies: int, seed: int) -> list[Example]:
    """Return up to `copies` new, unlabelled variants of each row, for the teacher to label.

    Tang et al. (2019) mask words, and swap them within a part of speech. With no tagger and no mask token to
    count on, a word is here dropped, or swapped for one that follows the same word elsewhere in the rows.
    Rows with marked spans or with choices are not copied.
    """
    rows = [row for row in rows if copies and not (row.spans or row.choices)]
    followers = defaultdict(list)
    for words in (text.split() for row in rows for text in row.fields.values()):
        for before, word in zip(["", *words], words, strict=False):
            followers[before].append(word)
    rng = random.Random(derive(seed, "copies"))
    seen, made = {tuple(row.fields.values()) for row in rows}, []
    for row in rows:
        for copy in range(copies):
            fields = {name: _augmented(text, followers, rng) for name, text in row.fields.items()}
            if (texts := tuple(fields.values())) not in seen:
                seen.add(texts)
                made.append(replace(row, id=f"{row.id} copy {copy}", fields=fields, label=None, parse=None))
    return made


def _augmented(text: str, followers: Mapping[str, Sequence[str]], rng: random.Random) -> str:
    """Drop or swap some of a text's words, and sometimes keep only a short excerpt."""
    words, kept = text.split(), []
    for before, word in zip(["", *words], words, strict=False):
        if (chance := rng.random()) >= _DROPPED:
            kept.append(rng.choice(followers[before]) if chance < _DROPPED + _SWAPPED else word)
    if kept and rng.random() < _EXCERPTED:
        size = rng.randint(1, min(len(kept), _LONGEST_EXCERPT))
        start = rng.randint(0, len(kept) - size)
        kept = kept[start : start + size]
    return " ".join(kept) or text


def taught_rows(options: DistillOptions, runner: StageRunner) -> list[Example]:
    """Return the training rows and any extra ones, each with the teacher's prediction as a note.

    An unlabelled row takes the teacher's label, or is left out if its task has no teacher.
    """
    extra = augmented_copies(runner.rows, options.copies, runner.recipe.data_seed)
    extra += runner.unlabelled(options.unlabelled) if options.unlabelled else []
    answers = [*runner.taught(runner.rows), *runner.taught(extra)]
    return [
        row if answer is None else _with_answer(row, answer)
        for row, answer in zip([*runner.rows, *extra], answers, strict=True)
        if answer or row.label is not None
    ]


def _with_answer(row: Example, answer: Prediction) -> Example:
    label = answer.prediction if row.label is None else row.label
    return replace(row, label=label).noting(taught=answer, labelled=row.label is not None)


class Distill(Part):
    """Adds the distillation loss, for a total of `hard · loss(label) + soft · T² · KL(teacher ‖ student)`.

    Both models' logits are divided by the temperature T. The teacher's are recovered from its predictions and
    matched by class name, so its calibration carries over. For one class per row they are centred on zero. A
    task with no teacher keeps its plain loss.
    """

    options: DistillOptions

    def weigh(self, model: Model, run: Pass) -> Tensor | float:
        rows = run.batch.examples
        if not _has_teacher(rows):
            return 1.0
        hard = self.options.hard
        return run.scores.new_tensor([hard * row.note("labelled") for row in rows]) if hard else 0.0

    def term(self, model: Model, run: Pass) -> Tensor | float:
        rows, answer, temperature = run.batch.examples, model.readout.answer, self.options.temperature
        if not _has_teacher(rows):
            return 0.0
        target = answer.scores_for([row.note("taught") for row in rows], rows).to(run.scores)
        if self.options.loss == "logits":
            return self.options.soft * (run.scores - target).square().sum(-1)
        divergence = answer.distance(run.scores / temperature, target / temperature)
        return self.options.soft * temperature**2 * divergence


def _has_teacher(rows: Sequence[Example]) -> bool:
    """Return whether a batch's rows carry a teacher's predictions."""
    return rows[0].note("taught") is not None
