"""Run a model with other values for its weights, without copying the model or changing its weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_METADATA_QUERIES = frozenset({"__get__", "__hash__", "dim", "is_floating_point", "numel", "size"})


class Substitute(ABC):
    """A lazy value for a weight, which embeddings and linear layers can use without materialising it."""

    @abstractmethod
    def materialize(self) -> Tensor:
        """Return the value as an ordinary tensor."""

    @abstractmethod
    def rows(self, ids: Tensor) -> Tensor:
        """Return `materialize()[ids]`, as an embedding look-up would."""

    @abstractmethod
    def linear(self, x: Tensor, bias: Tensor | None, *, transposed: bool) -> Tensor:
        """Return `x Wᵀ + bias`, or `x W + bias` for a weight that is stored `transposed`, as GPT-2's are."""


class Substitution(TorchFunctionMode):
    """A context in which each torch operation gets `weights(name, parameter)` in place of a parameter.

    Because it acts on operations, it also catches a weight that is tied or is read outside its module. Each
    substitute lives for one operation.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        weights: Callable[[str, nn.Parameter], Tensor | Substitute],
    ) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._weights = weights

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._holds_parameter(args) and not self._holds_parameter(kwargs.values()):
            return func(*args, **kwargs)
        operation = getattr(func, "__name__", "")
        if operation in _METADATA_QUERIES:
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor):  # A substitute has the same shape and dtype.
                return result
        replaced = [self._replace(value) for value in args]
        match operation, replaced:
            case "embedding", [Tensor() as ids, Substitute() as table]:
                return table.rows(ids)
            case "linear" | "_linear_pointwise", [Tensor() as x, Substitute() as weight, *rest]:
                bias = rest[0] if rest else self._replace(kwargs.get("bias"))
                return weight.linear(x, _materialized(bias), transposed=False)
            case "addmm", [bias, Tensor() as x, Substitute() as weight] if not kwargs:
                return weight.linear(x, _materialized(bias), transposed=True)
        named = {key: _materialized(self._replace(value)) for key, value in kwargs.items()}
        return func(*map(_materialized, replaced), **named)

    def _holds_parameter(self, values: Iterable[Any]) -> bool:
        """Return whether any of `values` is a substituted parameter. This runs for every operation."""
        for value in values:
            if id(value) in self._names or (type(value) in (list, tuple) and self._holds_parameter(value)):
                return True
        return False

    def _replace(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(_materialized(self._replace(item)) for item in value)
        name = self._names.get(id(value))
        return value if name is None else self._weights(name, value)


def _materialized(value: Any) -> Any:
    return value.materialize() if isinstance(value, Substitute) else value
