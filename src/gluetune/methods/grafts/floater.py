"""FLOATER (Liu et al. 2020)."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gluetune.core.batch import on
from gluetune.core.forward import EMBEDDINGS, Layer, Where
from gluetune.core.interfaces import Findings, Part
from gluetune.core.model import Model
from gluetune.methods.grafts import FloaterOptions, graft_notice

TIME_PER_POSITION = 0.01


class Dynamics(nn.Module):
    """`dB/dt = W₂·[ReLU(W₁·[B; t] + b₁); t] + b₂`, which starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(width + 1, width), nn.Linear(width + 1, width)
        nn.init.xavier_normal_(self.first.weight)
        for parameter in (self.first.bias, self.second.weight, self.second.bias):
            nn.init.zeros_(parameter)

    def forward(self, biases: Tensor, time: float) -> Tensor:
        now = biases.new_full((len(biases), 1), time)
        return self.second(torch.cat([self.first(torch.cat([biases, now], 1)).relu(), now], 1))


class Floater(Part):
    """Position i adds `B(0.01·i)` to each query, key and value, each from its own learned `B(0)`.

    The pretrained biases stay. Every training pass solves the equation and backpropagates through the solver,
    where the authors' code does so once in 400.
    """

    options: FloaterOptions

    def attach(self, model: Model) -> None:
        sites = {
            site: projection.weight.shape[0]
            for kind in ("query", "key", "value")
            for site, projection in model.backbone.sites(kind).items()
            if site.stack == "main"
        }
        self._row = {site: row for row, site in enumerate(sites)}
        self.start = nn.Parameter(torch.zeros(len(sites), max(sites.values())))
        self.dynamics = Dynamics(max(sites.values()))
        self._solved: list[Tensor] | None = None
        # Solved before any block, so that no block that is computed again has to repeat it.
        model.backbone.edit(EMBEDDINGS, self._solve_for_pass)
        for site in sites:
            model.backbone.edit(site, self._shift)

    def solve(self, positions: int) -> Tensor:
        """`[positions, sites, width]`, by the midpoint rule."""
        path: list[Tensor] = self._solved or [self.start]
        stride = TIME_PER_POSITION / self.options.substeps
        with torch.autocast(self.start.device.type, enabled=False):
            for position in range(len(path) - 1, positions - 1):
                biases = path[-1]
                for substep in range(self.options.substeps):
                    time = position * TIME_PER_POSITION + substep * stride
                    midway = biases + stride / 2 * self.dynamics(biases, time)
                    biases = biases + stride * self.dynamics(midway, time + stride / 2)
                path.append(biases)
        return torch.stack(path[:positions])

    def _solve_for_pass(self, inner: Layer, ids: Tensor, where: Where) -> Tensor:
        if self not in where.run.notes:
            where.run.notes[self] = list(self.solve(int(where.lines.position_ids.max()) + 1).unbind(1))
        return inner(ids)

    def _shift(self, inner: Layer, x: Tensor, where: Where) -> Tensor:
        y = inner(x)
        if not len(where.places):
            return y
        positions = on(y.device, where.lines.position_ids[where.places])
        return y + where.run.notes[self][self._row[where.site]][positions, : y.shape[1]].to(y.dtype)

    @contextmanager
    def predicting(self) -> Iterator[None]:
        self._solved = [self.start]
        try:
            yield
        finally:
            self._solved = None

    def report(self, model: Model, findings: Findings) -> None:
        findings.warnings.append(graft_notice("floater"))
