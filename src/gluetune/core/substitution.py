"""Running a model at other weights, without a second copy and without touching the first."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gluetune.core.passes import Weights

_QUESTIONS = frozenset({"__get__", "dim", "is_floating_point", "numel", "size"})


class Substitution(TorchFunctionMode):
    """Hands each torch operation `weights(name, parameter)` in place of a parameter.

    Acting on operations, not modules, also catches a weight that is tied or is read outside its own
    module. Each substitute lives for one operation.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], weights: Weights) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._weights = weights

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _QUESTIONS:
            answer = func(*args, **kwargs)
            if not isinstance(answer, Tensor):  # A shape or a dtype is not worth a substitute.
                return answer
        return func(*map(self._swap, args), **{key: self._swap(value) for key, value in kwargs.items()})

    def _swap(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swap, value))
        name = self._names.get(id(value))
        return value if name is None else self._weights(name, value)
