"""The vector-wise quantisation of LLM.int8() (Dettmers et al. 2022)."""

from torch import Tensor
from torch.nn.functional import linear

from gluetune.core.forward import Where
from gluetune.methods.quantised import VectorwiseOptions
from gluetune.methods.quantised.fake_quant import Quantiser, symmetric


def _by_row(x: Tensor) -> Tensor:
    return symmetric(x, x.detach().abs().amax(1, keepdim=True))


class Vectorwise(Quantiser):
    """Quantises linear layers to int8, with a scale for each token and for each row of the weight.

    The paper keeps an outlier's whole column in floating point. Here only the outlier is, so that no token's
    result depends on the others in its batch.
    """

    options: VectorwiseOptions

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(kind for kind in super().kinds if self.options.layers == "all" or kind.startswith("ffn"))

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, where: Where) -> Tensor:
        if self.options.outliers is None:
            return linear(_by_row(x), _by_row(weight), bias)
        outliers = x * (x.abs() >= self.options.outliers)
        return linear(_by_row(x - outliers), _by_row(weight), bias) + linear(outliers, weight)
