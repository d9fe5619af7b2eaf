"""The Cosine Router of GMoE (Li et al. 2023), as Tutel implements it."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from gluetune.methods.experts.options import CosineOptions
from gluetune.methods.experts.router import Router, Routing, Totals, top_k

_PROJECTED_WIDTH = 256
_FIRST_SCALE, _LARGEST_SCALE = 2, 100


class CosineRouter(Router):
    """Routes a token to the experts that are nearest by cosine: `ℓ_e = cos(Px + c, S_e) · exp(τ)`.

    In training, the logits get noise of deviation 1 / K. The load term subtracts a logit from a probability,
    because the published figures come from code that does.
    """

    options: CosineOptions

    def __init__(self, options: CosineOptions, width: int) -> None:
        super().__init__(options, width)
        self.projection = nn.Linear(width, _PROJECTED_WIDTH)
        self.embeddings = nn.Parameter(0.01 * torch.randn(options.experts, _PROJECTED_WIDTH))
        self.log_scale = nn.Parameter(torch.tensor(math.log(_FIRST_SCALE)))

    def logits(self, x: Tensor) -> Tensor:
        cosines = normalize(self.projection(x)) @ normalize(self.embeddings).T
        return cosines * self.log_scale.clamp(max=math.log(_LARGEST_SCALE)).exp()

    def forward(self, x: Tensor) -> Routing:
        experts, active, capacity = self.options.experts, self.options.active, self.options.capacity
        clean = self.logits(x)
        noisy = clean + torch.randn_like(clean) / experts if self.training else clean
        weights = top_k(noisy, active)
        if capacity:
            weights = weights * _admitted(noisy, active, active * int(capacity * math.ceil(len(x) / experts)))
        probabilities, threshold = clean.softmax(-1), noisy.topk(active).values[:, -1:]
        chances = torch.special.ndtr(experts * (probabilities - threshold))
        return Routing(weights, {"importance": probabilities.sum(0), "expected_load": chances.sum(0)})

    def loss(self, totals: Totals) -> Tensor:
        return (squared_variation(totals["importance"]) + squared_variation(totals["expected_load"])) / 2


def squared_variation(values: Tensor) -> Tensor:
    """Return the squared coefficient of variation, which is 0 when all experts are used equally."""
    return values.var() / (values.mean().square() + 1e-10)


def _admitted(logits: Tensor, active: int, capacity: int) -> Tensor:
    """Return a `[n, experts]` mask of the routings that fit, if each expert takes `capacity` tokens.

    First choices are served before second ones, and within each the most confident tokens first.
    """
    probabilities, chosen = logits.softmax(-1).topk(active)
    order = probabilities[:, 0].argsort(descending=True, stable=True)
    queue = nn.functional.one_hot(chosen[order].T, logits.shape[1])  # [rank, token, expert]
    served = queue.flatten(0, 1).cumsum(0).view_as(queue) <= capacity
    return (queue * served).sum(0)[order.argsort()]
