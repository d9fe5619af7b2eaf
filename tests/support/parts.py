"""For tests of what a part does to a model."""

import torch

from gluetune.core.forward import Clock
from gluetune.training.build import make_step
from gluetune.training.loop import fit


def randomised(model, part, spread=0.3):
    """With the part's own weights far from where they start, so that a wrong formula shows."""
    draws = torch.Generator().manual_seed(0)
    for parameter in model.parts[part].parameters():
        parameter.data += spread * torch.randn(parameter.shape, generator=draws)
    return model


def moved_by_a_step(model, recipe, examples):
    """The names of the tensors, trained or not, that one step changes."""
    before = {name: tensor.detach().clone() for name, tensor in model.tensors().items()}
    next(fit(model, lambda _: examples, make_step(model, recipe), [Clock(0, 1)]))
    return {name for name, tensor in model.tensors().items() if not tensor.equal(before[name])}


@torch.no_grad()
def t5_scores(stock, model, examples):
    """[E, answers] from a stock T5, one unpadded call per candidate, on the tokens that `model` reads."""

    def score(row, answer):
        labels = torch.tensor([[pick.column for pick in row.picks if pick.answer == answer]])
        ids = torch.tensor([row.source[0].ids])
        return -stock(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels).loss * labels.numel()

    rows = model.readout.encode(examples)
    return torch.tensor([[score(row, answer) for answer in range(len(row.target))] for row in rows])
