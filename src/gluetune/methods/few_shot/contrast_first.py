"""The step of LM-CPPF, which makes two updates of each batch."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import cast

from torch import Tensor, nn

from gluetune.core.batch import Batch
from gluetune.core.forward import Clock
from gluetune.core.interfaces import Loss
from gluetune.core.seeds import derive
from gluetune.methods.basic.adamw import AdamW
from gluetune.methods.few_shot.lm_cppf import LmCppf


class ContrastFirst(AdamW):
    """This step's own optimiser serves the labels, and a second one the contrast."""

    @cached_property
    def first(self) -> AdamW:
        step = AdamW(self.options, self.parameters, self.rate, derive(self.seed, "contrast"))
        step.attach(self.model, self.recipe)
        return step

    def __call__(self, loss: Loss, batches: Sequence[Batch], clock: Clock) -> Tensor | None:
        model, readout = self.model, cast(LmCppf, self.model.readout)
        self.first(lambda batch, **given: readout.contrast(model, batch, **given), batches, clock)
        redrawn = [[row.noting(draw=(self.seed, clock.step)) for row in batch.examples] for batch in batches]
        return super().__call__(
            loss, [model.batch(readout.encode(own), labelled=True) for own in redrawn], clock
        )

    def forget(self, parameter: nn.Parameter) -> None:
        super().forget(parameter)
        self.first.forget(parameter)

    def state(self) -> dict[str, Tensor]:
        return super().state() | {f"first:{key}": own for key, own in self.first.state().items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        first = {key: own for key, own in state.items() if key.startswith("first:")}
        self.first.restore({key.removeprefix("first:"): own for key, own in first.items()})
        super().restore({key: own for key, own in state.items() if key not in first})
