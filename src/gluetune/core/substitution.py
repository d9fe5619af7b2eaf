"""Running a model at other weights, without a second copy and without touching the first."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_QUESTIONS = frozenset({"__get__", "__hash__", "dim", "is_floating_point", "numel", "size"})


class Substitute(ABC):
    """A value that is cheaper to use than to write out."""

    @abstractmethod
    def whole(self) -> Tensor: ...

    @abstractmethod
    def rows(self, ids: Tensor) -> Tensor:
        """`whole()[ids]`"""

    @abstractmethod
    def linear(self, x: Tensor, bias: Tensor | None, *, transposed: bool) -> Tensor:
        """`x Wᵀ + bias`, or `x W + bias` for a layer that is stored `transposed`, as GPT-2's are."""


class Substitution(TorchFunctionMode):
    """Hands each torch operation `weights(name, parameter)` in place of a parameter.

    Acting on operations, not modules, also catches a weight that is tied or is read outside its own
    module. Each substitute lives for one operation.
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
        if operation in _QUESTIONS:
            answer = func(*args, **kwargs)
            if not isinstance(answer, Tensor):  # A shape or a dtype is not worth a substitute.
                return answer
        swapped = [self._swap(value) for value in args]
        match operation, swapped:
            case "embedding", [Tensor() as ids, Substitute() as table]:
                return table.rows(ids)
            case "linear" | "_linear_pointwise", [Tensor() as x, Substitute() as weight, *rest]:
                bias = rest[0] if rest else self._swap(kwargs.get("bias"))
                return weight.linear(x, _written_out(bias), transposed=False)
            case "addmm", [bias, Tensor() as x, Substitute() as weight] if not kwargs:
                return weight.linear(x, _written_out(bias), transposed=True)
        named = {key: _written_out(self._swap(value)) for key, value in kwargs.items()}
        return func(*map(_written_out, swapped), **named)

    def _holds_parameter(self, values: Iterable[Any]) -> bool:
        """Asked of every operation, most of which hold none."""
        for value in values:
            if id(value) in self._names or (type(value) in (list, tuple) and self._holds_parameter(value)):
                return True
        return False

    def _swap(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(_written_out(self._swap(item)) for item in value)
        name = self._names.get(id(value))
        return value if name is None else self._weights(name, value)


def _written_out(value: Any) -> Any:
    return value.whole() if isinstance(value, Substitute) else value
