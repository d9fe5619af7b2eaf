"""A zeroth-order step on any function of a few float64 tensors, with no model."""

from types import SimpleNamespace

import torch

from gluetune.core.forward import Clock
from gluetune.methods import registry
from gluetune.methods.zeroth_order.directions import Dense


class Rows(list):
    task = "toy"


class Toy:
    """`function` takes the tensors in order. `seen` holds their values in each of the last step's passes."""

    rows = Rows([None])

    def __init__(self, method, function, *starts, rate=0.1, total=1000, **options):
        spec = registry.find(method)
        self.function, self.total, self.steps, self.seen = function, total, 0, []
        self.tensors = [
            torch.nn.Parameter(torch.as_tensor(tensor, dtype=torch.float64).clone()) for tensor in starts
        ]
        self.step = spec.make(spec.options(**options), dict(zip("abc", self.tensors, strict=False)), rate, 0)
        model = SimpleNamespace(
            parts={},
            lr_multipliers=dict,
            readouts={"toy": None},
            backbone=SimpleNamespace(sites=lambda _: {}),
        )
        self.step.attach(model, SimpleNamespace(pieces={"step": {method: {}}}, batch_size=16))

    def loss(self, batch, *, dropout, edits=None):
        assert dropout is None
        self.passes += 1
        if self.watches:
            self.seen.append([tensor.clone() for tensor in self.tensors])
        return torch.as_tensor(self.function(*self.tensors), dtype=torch.float64).reshape(1)

    def advance(self, steps=1, *, watch=True):
        """Returns how each tensor changed. Watching reads the tensors whole."""
        before = [tensor.detach().clone() for tensor in self.tensors]
        for _ in range(steps):
            self.seen, self.passes, self.watches = [], 0, watch
            self.step(self.loss, [self.rows], Clock(self.steps, self.total))
            self.steps += 1
        return [tensor.detach() - old for tensor, old in zip(self.tensors, before, strict=True)]

    def probed(self, ahead=0, behind=1):
        """The direction that the last step measured, from the two passes of a central difference."""
        pairs = zip(self.seen[ahead], self.seen[behind], strict=True)
        return [(one - other) / (2 * self.step.options.scale) for one, other in pairs]

    def inject(self, *draws):
        """The step's next draws of noise."""
        waiting = [torch.tensor(tensor, dtype=torch.float64) for tensor in draws]

        def noise(*_, **__):
            values = waiting.pop(0)
            return Dense(lambda rows: values[rows].clone())

        self.step.noise = noise
        return self


def drawn(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
