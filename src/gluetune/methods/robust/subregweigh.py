"""SubRegWeigh (Tsuji et al. 2025), with k-means on the true centroids."""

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
from gluetune.methods.robust.subwords import Ids, Sampler
from gluetune.methods.transformer import transformer_of
from gluetune.progress import progress
from gluetune.readouts.head import Head
from gluetune.recipes.stages import Stage, StageRunner
from gluetune.tasks.task import Example
from gluetune.tasks.templates import render_text

#: One way to cut each of a row's segments.
Cut = tuple[Ids, ...]


class SubRegWeigh(Part):
    """A row's loss counts by the share of its K tokenisations on which a scout gives the row's label."""

    def weigh(self, model: Model, run: Pass) -> Tensor:
        return run.scores.new_tensor([row.note("weight", 1.0) for row in run.batch.examples])


def weighed_rows(options: SubRegWeighOptions, lab: StageRunner) -> list[Example]:
    """The scout is an ordinary run on the same rows, which trains what the final run does."""
    trained = next((name for name in ("lora", "adapter") if name in lab.recipe.pieces["part"]), "full")
    (run,) = lab.train([Stage(trained, lab.targets)])

    def shares() -> list[float]:
        scout = lab.load(run)
        sampler = Sampler(transformer_of(scout).tokenizer, options.dropout, options.source_seed)
        found = []
        with progress("Weighing rows", len(lab.rows)) as show:
            for row in lab.rows:
                found.append(agreement(scout, row, tokenisations(scout, row, sampler, options)))
                show(len(found), "")
        return found

    found = lab.remembered(
        "the scout's agreement", [run.path.name, options.model_dump(exclude={"floor"})], shares
    )
    return [row.noting(weight=max(options.floor, share)) for row, share in zip(lab.rows, found, strict=True)]


def tokenisations(scout: Model, row: Example, sampler: Sampler, options: SubRegWeighOptions) -> list[Cut]:
    draws = np.random.default_rng(derive(options.source_seed, row.id))
    segments = [render_text(template, row) for template in scout.readout.task.inputs]
    drawn = Counter(zip(*(sampler.draw(text, options.draws, draws) for text in segments), strict=True))
    return list(islice(cycle(_representatives(drawn, options.kept)), options.kept))


def _representatives(drawn: Counter[Cut], count: int) -> list[Cut]:
    """The cuts that lie nearest the centres of `count` clusters of their TF-IDF vectors."""
    cuts, often = zip(*drawn.most_common(), strict=True)
    column = {token: at for at, token in enumerate(dict.fromkeys(chain(*chain(*cuts))))}
    counts = np.array(
        [np.bincount([column[token] for token in chain(*cut)], minlength=len(column)) for cut in cuts]
    )
    if len(np.unique(counts, axis=0)) <= count:
        return list(cuts[:count])
    vectors = normalize(counts * (1 + np.log((1 + drawn.total()) / (1 + np.array(often) @ (counts > 0)))))
    distances = KMeans(count, n_init=1, random_state=0).fit_transform(vectors, sample_weight=often)
    return [cuts[nearest] for nearest in distances.argmin(0)]


@torch.no_grad()
def agreement(scout: Model, row: Example, cuts: Sequence[Cut]) -> float:
    head = cast(Head, scout.readout)
    lines = [Encoded(row, [head.line_of(cut)], picks=[Pick(0, 0, 0)]) for cut in cuts]
    batches = map(scout.batch, chunks(lines, None, tokens_per_pass(scout.device, training=False)))
    answers = torch.cat([scout(batch).scores.argmax(-1) for batch in batches]).tolist()
    return answers.count(head.task.classes.index(str(row.label))) / len(cuts)
