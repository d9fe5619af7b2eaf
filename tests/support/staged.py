"""For tests of the methods that learn from sources."""

import json

import torch

from gluetune.core.interfaces import Lesson
from gluetune.data.dataset import Split
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Protocol
from tests.support.tiny import build, separable

TASK, EXAMPLES = separable()
_NOUNS = ("film", "meal", "trip", "book")


def write_task(folder, name, words=("fine", "poor"), labels=("yes", "no")):
    """A folder of eight rows that share no text with `reviews`, and are also its validation rows."""
    rows = [
        {"text": f"the {noun} was {word}", "label": label}
        for word, label in zip(words, labels, strict=True)
        for noun in _NOUNS
    ]
    (folder / name).mkdir(parents=True)
    for split in ("train", "validation"):
        (folder / name / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def with_part(folder, method, sources=2, readout="", **options):
    """A model with room for that many sources, and its part."""
    names = {} if sources is None else {"sources": [f"source {number}" for number in range(sources)]}
    model, recipe = build(folder, TASK, method + readout, options={method: names | options})
    return model, model.parts[method], recipe


def lesson_from(*runs):
    return Lesson(
        Split("train", EXAMPLES, len(EXAMPLES)), 0, None, Protocol(), [RunFolder(run.path) for run in runs]
    )


@torch.no_grad()
def fill_at_random(*tensors, spread=1.0):
    draws = torch.Generator().manual_seed(1)
    for tensor in tensors:
        tensor.copy_(spread * torch.randn(tensor.shape, generator=draws))


def seen_at(model, site, batch):
    """What goes into and comes out of a site in one pass, with all its edits."""
    seen = []

    def look(inner, x, where):
        seen.append((x, inner(x), where))
        return seen[-1][1]

    run = model(batch, edits={site: look})
    return seen, run
