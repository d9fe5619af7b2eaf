"""Trace a forward pass to record the inputs of each trained weight, which per-example gradients need."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from gluetune.core.batch import Indices
from gluetune.core.forward import example_index_of

# An embedding is traced as a matmul with a one-hot matrix, which is too large for a longer table than this.
_MAX_TABLE_ROWS = 1024
# Every other operation returns at once, because a pass makes thousands of them.
_TRACED_OPERATIONS = frozenset({"linear", "addmm", "embedding", "layer_norm", "add", "mul"})


class Use(NamedTuple):
    """One use of a weight in an operation, with the input that it met.

    If g is the gradient of a row's output, that row adds `g xᵀ` to a matrix's gradient, or `g ∘ x` to a
    vector's.

    Attributes:
        x: The input. None stands for ones, as for a bias.
        transposed: Whether the matrix is stored as `[inputs, outputs]`.
    """

    weight: Any
    x: Tensor | None
    transposed: bool = False


class Operation(NamedTuple):
    """A traced operation: its output in the autograd graph, each row's example, and its uses of weights."""

    output: GradientEdge
    example_index: Indices
    uses: list[Use]


class Tracer(TorchFunctionMode):
    """A context that records each operation whose weight gradient can be split by example.

    It detaches the weights of those operations. So if a gradient still reaches a weight, the caller knows
    that the weight was also used in some other way.
    """

    def __init__(self, parameters: Collection[nn.Parameter]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self._vectors = {id(parameter) for parameter in parameters if parameter.ndim == 1}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (operation := getattr(func, "__name__", "")) not in _TRACED_OPERATIONS:
            return func(*args, **kwargs)
        rows, uses = self._uses(operation, args, kwargs)
        uses = [use for use in uses if use.weight is not None and use.weight.requires_grad]
        example_index = example_index_of(tuple(rows)) if uses and torch.is_grad_enabled() else None
        if example_index is None:
            return func(*args, **kwargs)

        def detached(value: Any) -> Any:
            return value.detach() if any(value is use.weight for use in uses) else value

        output = func(*map(detached, args), **{name: detached(value) for name, value in kwargs.items()})
        # Later code may change the output in place, which a leaf forbids and which bypasses a view's edge.
        if not output.requires_grad or output._is_view():
            output = output.requires_grad_().clone()
        kept = [use._replace(x=None if use.x is None else use.x.detach()) for use in uses]
        self.operations.append(Operation(get_gradient_edge(output), example_index, kept))
        return output

    def _uses(self, name: str, args: Sequence[Any], kwargs: Any) -> tuple[Sequence[int], list[Use]]:
        """Return the leading shape of an operation's input, and its uses of weights."""
        match name, args:
            case "linear", (x, weight, *bias):
                return x.shape[:-1], [Use(weight, x), Use(bias[0] if bias else kwargs.get("bias"), None)]
            case "addmm", (bias, x, weight) if bias.ndim == 1 and not kwargs:
                return x.shape[:-1], [Use(weight, x, transposed=True), Use(bias, None)]
            case "embedding", (ids, table, *_) if table.requires_grad and len(table) <= _MAX_TABLE_ROWS:
                one_hot = nn.functional.one_hot(ids, len(table))
                if (padding := kwargs.get("padding_idx")) is not None:
                    one_hot[..., padding] = 0
                return ids.shape, [Use(table, one_hot, transposed=True)]
            case "layer_norm", (x, shape) if len(shape) == 1:
                uses = [Use(kwargs["bias"], None)]
                if id(kwargs["weight"]) in self._vectors:
                    normalised = nn.functional.layer_norm(x.detach().float(), shape, eps=kwargs["eps"])
                    uses.insert(0, Use(kwargs["weight"], normalised))
                return x.shape[:-1], uses
            case "add" | "mul", (Tensor() as left, Tensor() as right) if not kwargs:
                vector, x = (left, right) if id(left) in self._vectors else (right, left)
                if id(vector) in self._vectors and x.ndim > 1 and x.shape[-1] == len(vector):
                    return x.shape[:-1], [Use(vector, x if name == "mul" else None)]
        return (), []
