"""Watching one pass, to learn where each trained weight meets which example's rows."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from gluetune.core.batch import Indices
from gluetune.core.forward import example_index_of

# A table's rows are picked by a one-hot matrix, which a soft prompt can afford and a vocabulary cannot.
_LONGEST_TABLE = 1024
# Thousands of other calls pass through in each pass, and should cost as little as they can.
_READ = frozenset({"linear", "addmm", "embedding", "layer_norm", "add", "mul"})


class Use(NamedTuple):
    """With g the gradient of a row's output, the row adds `g xᵀ` to a matrix, or `g ∘ x` to a vector."""

    weight: Any
    #: None stands for ones, as in a bias.
    x: Tensor | None
    #: The matrix is stored as `[inputs, outputs]`.
    transposed: bool = False


class Operation(NamedTuple):
    output: GradientEdge
    example_index: Indices
    uses: list[Use]


class Watcher(TorchFunctionMode):
    """Cuts the weights out of the graph wherever it can tell their gradient example by example.

    So if a gradient still reaches a weight, the weight was used in some other way, and that shows.
    """

    def __init__(self, parameters: Collection[nn.Parameter]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self._vectors = {id(parameter) for parameter in parameters if parameter.ndim == 1}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (operation := getattr(func, "__name__", "")) not in _READ:
            return func(*args, **kwargs)
        rows, uses = self._read(operation, args, kwargs)
        uses = [use for use in uses if use.weight is not None and use.weight.requires_grad]
        if (
            not uses
            or not torch.is_grad_enabled()
            or (example_index := example_index_of(tuple(rows))) is None
        ):
            return func(*args, **kwargs)

        def cut(value: Any) -> Any:
            return value.detach() if any(value is use.weight for use in uses) else value

        output = func(*map(cut, args), **{name: cut(value) for name, value in kwargs.items()})
        # A copy, because a leaf cannot be changed in place, and a view's edge would be passed by if it were.
        if not output.requires_grad or output._is_view():
            output = output.requires_grad_().clone()
        kept = [use._replace(x=None if use.x is None else use.x.detach()) for use in uses]
        self.operations.append(Operation(get_gradient_edge(output), example_index, kept))
        return output

    def _read(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[int], list[Use]]:
        """The leading axes of an operation's rows, and its uses of weights."""
        match name, args:
            case "linear", (x, weight, *bias):
                return x.shape[:-1], [Use(weight, x), Use(bias[0] if bias else kwargs.get("bias"), None)]
            case "addmm", (bias, x, weight) if bias.ndim == 1 and not kwargs:
                return x.shape[:-1], [Use(weight, x, transposed=True), Use(bias, None)]
            case "embedding", (ids, table, *_) if table.requires_grad and len(table) <= _LONGEST_TABLE:
                picked = nn.functional.one_hot(ids, len(table))
                if (padding := kwargs.get("padding_idx")) is not None:
                    picked[..., padding] = 0
                return ids.shape, [Use(table, picked, transposed=True)]
            case "layer_norm", (x, shape) if len(shape) == 1:
                gain, trained = kwargs["weight"], id(kwargs["weight"]) in self._vectors
                standard = (
                    nn.functional.layer_norm(x.detach().float(), shape, eps=kwargs["eps"]) if trained else x
                )
                return x.shape[:-1], [Use(gain, standard)] * trained + [Use(kwargs["bias"], None)]
            case "add" | "mul", (Tensor() as left, Tensor() as right) if not kwargs:
                vector, x = (left, right) if id(left) in self._vectors else (right, left)
                if id(vector) in self._vectors and x.ndim > 1 and x.shape[-1] == len(vector):
                    return x.shape[:-1], [Use(vector, x if name == "mul" else None)]
        return (), []
