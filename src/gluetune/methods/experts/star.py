"""STAR (2026), after the router of its authors' pre-training code."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from gluetune.core.forward import Clock
from gluetune.methods.experts.options import StarOptions
from gluetune.methods.experts.router import Router, Routing, Totals, top_k


class StarRouter(Router):
    """Routes by the tokens' principal components, blended with a linear gate.

    The logits are `ℓ = σ(α) W x + (1 − σ(α)) R V x`, where the basis V follows the components by a Hebbian
    rule, with no gradient.

    In training, tokens are routed by V as they themselves would update it. The update that lasts is made
    once per step from all its tokens, so it is the same however micro-batches and processes divide them.
    """

    options: StarOptions
    basis: Tensor

    def __init__(self, options: StarOptions, width: int) -> None:
        super().__init__(options, width)
        count = options.experts
        # Everything is drawn whatever is ablated, so that the ablations of a seed start alike.
        basis, mixing, gate = torch.randn(count, width), torch.empty(count, count), torch.randn(count, width)
        nn.init.orthogonal_(mixing)
        self._learns, self._adapting = options.basis == "learned", False
        self.register_buffer("basis", normalize(basis) if self._learns else nn.init.orthogonal_(basis))
        self.mixing = nn.Parameter(mixing) if options.mixing else None
        if options.interpolation:
            self.gate = nn.Parameter(0.01 * gate)
            self.blend = nn.Parameter(torch.zeros(count))

    def logits(self, x: Tensor, basis: Tensor) -> Tensor:
        directions = basis if self.mixing is None else self.mixing @ basis
        if self.options.interpolation:
            directions = directions.lerp(self.gate, self.blend.sigmoid()[:, None])
        return linear(x, directions)

    def forward(self, x: Tensor) -> Routing:
        basis, totals = self.basis, {}
        if self._learns and (self.training or self._adapting):
            totals["products"] = x.detach().T @ x.detach()
            basis = self._updated(totals["products"], len(x))
            if self._adapting:
                self.basis.copy_(basis)
        return Routing(top_k(self.logits(x, basis), self.options.active), totals)

    def after(self, totals: Totals, clock: Clock, forget: object) -> None:
        if self._learns:
            self.basis.copy_(self._updated(totals["products"], int(totals["tokens"])))

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Let the basis adapt to the predicted rows if `test_time` is set, and restore it afterwards."""
        trained, self._adapting = self.basis.clone(), self.options.test_time
        try:
            yield
        finally:
            self._adapting = False
            self.basis.copy_(trained)

    def _updated(self, products: Tensor, tokens: int) -> Tensor:
        """Return the basis V after Generalized Hebbian updates on the tokens X, given `products = XᵀX`.

        With `Y = X Vᵀ`, the rule needs `YᵀX` and `YᵀY`, which both follow from that.
        """
        basis = self.basis
        for _ in range(self.options.iterations if tokens else 0):
            pull = basis @ products / tokens
            basis = normalize(basis + self.options.basis_rate * (pull - (pull @ basis.T).tril() @ basis))
        return basis
