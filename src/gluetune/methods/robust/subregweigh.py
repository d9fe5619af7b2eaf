"""SubRegWeigh: weighting annotations by subword regularisation (Tsuji et al. 2025).

A scout model is trained as usual. For each training text, N tokenisations are sampled, and k-means on their
TF-IDF vectors picks K diverse ones. The final model then trains on `w·CE`, where w is the fraction of the K
on which the scout predicts the row's label, and at least 1/3. Rows whose labels are probably wrong thus count
less. This code uses the true centroids, which the authors' code reduces to scalars.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, cycle, islice
from typing import cast

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize
from torch import Tensor

from gluetune.core.batch import Encoded, Pick, chunks
from gluetune.core.devices import tokens_per_pass
from gluetune.core.forward import Pass
from gluetune.core.interfaces import Part
from gluetune.core.model import Model
from gluetune.core.seeds import derive
from gluetune.methods.robust import SubRegWeighOptions
from gluetune.methods.robust.subwords import Ids, SubwordSampler
from gluetune.methods.transformer import transformer_of
from gluetune.progress import progress
from gluetune.readouts.head import Head
from gluetune.recipes.stages import Stage, StageRunner
from gluetune.tasks.task import Example
from gluetune.tasks.templates import render_text

#: The token ids of each of a row's one or two texts.
Tokenisation = tuple[Ids, ...]


class SubRegWeigh(Part):
    """Multiplies each row's loss by the weight that `weight_rows` gave it."""

    def weigh(self, model: Model, run: Pass) -> Tensor:
        return run.scores.new_tensor([row.note("weight", 1.0) for row in run.batch.examples])


def weight_rows(options: SubRegWeighOptions, runner: StageRunner) -> list[Example]:
    """Train the scout, and return the training rows with their loss weights in the note `weight`.

    The scout is an ordinary run on the same rows. It uses LoRA or adapters if the final run does.
    """
    trained = next((name for name in ("lora", "adapter") if name in runner.recipe.pieces["part"]), "full")
    (run,) = runner.train([Stage(trained, runner.targets)])

    def measure_agreement() -> list[float]:
        scout = runner.load(run)
        sampler = SubwordSampler(transformer_of(scout).tokenizer, options.dropout, options.source_seed)
        agreements = []
        with progress("Weighing rows", len(runner.rows)) as show:
            for row in runner.rows:
                agreements.append(agreement(scout, row, choose_tokenisations(scout, row, sampler, options)))
                show(len(agreements), "")
        return agreements

    key = [run.path.name, options.model_dump(exclude={"floor"})]
    weights = runner.remembered("the scout's agreement", key, measure_agreement)
    return [row.noting(weight=max(options.floor, w)) for row, w in zip(runner.rows, weights, strict=True)]


def choose_tokenisations(
    scout: Model, row: Example, sampler: SubwordSampler, options: SubRegWeighOptions
) -> list[Tokenisation]:
    """Return K diverse tokenisations of a row, with repeats if fewer than K distinct ones were sampled."""
    rng = np.random.default_rng(derive(options.source_seed, row.id))
    segments = [render_text(template, row) for template in scout.readout.task.inputs]
    drawn = Counter(zip(*(sampler.draw(text, options.draws, rng) for text in segments), strict=True))
    return list(islice(cycle(_representatives(drawn, options.kept)), options.kept))


def _representatives(drawn: Counter[Tokenisation], count: int) -> list[Tokenisation]:
    """Cluster the tokenisations' TF-IDF vectors by k-means, and return the nearest to each centroid."""
    candidates, frequencies = zip(*drawn.most_common(), strict=True)
    column = {token: index for index, token in enumerate(dict.fromkeys(chain(*chain(*candidates))))}
    tokens = [[column[token] for token in chain(*candidate)] for candidate in candidates]
    counts = np.array([np.bincount(columns, minlength=len(column)) for columns in tokens])
    if len(np.unique(counts, axis=0)) <= count:
        return list(candidates[:count])
    idf = 1 + np.log((1 + drawn.total()) / (1 + np.array(frequencies) @ (counts > 0)))
    vectors = normalize(counts * idf)
    distances = KMeans(count, n_init=1, random_state=0).fit_transform(vectors, sample_weight=frequencies)
    return [candidates[nearest] for nearest in distances.argmin(0)]


@torch.no_grad()
def agreement(scout: Model, row: Example, candidates: Sequence[Tokenisation]) -> float:
    """Return the fraction of a row's tokenisations that `scout`, a model trained first, labels correctly."""
    head = cast(Head, scout.readout)
    lines = [Encoded(row, [head.sequence_of(candidate)], picks=[Pick(0, 0, 0)]) for candidate in candidates]
    batches = map(scout.batch, chunks(lines, None, tokens_per_pass(scout.device, training=False)))
    answers = torch.cat([scout(batch).scores.argmax(-1) for batch in batches]).tolist()
    return answers.count(head.task.classes.index(str(row.label))) / len(candidates)
