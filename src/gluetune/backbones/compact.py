"""Frozen weights that stay in 16 bits or quantised, while the model around them sees fp32 parameters."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from gluetune.backbones.matmul import fast_linear
from gluetune.backbones.storage import Floats, Storage, Updatable
from gluetune.core.memory import release_mapped_pages

_METADATA = frozenset(
    {
        *("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse"),
        *("requires_grad", "grad", "grad_fn", "is_leaf", "is_nested", "is_quantized", "_version"),
        *("__len__", "dim", "size", "numel", "nelement", "element_size", "is_floating_point", "is_complex"),
        *("new_empty", "new_zeros", "empty_like", "zeros_like", "ones_like"),
        "_has_compatible_shallow_copy_type",
    }
)


class CompactWeight(nn.Parameter):
    """A frozen matrix whose values are in a `Storage`, and are widened only for the length of a product.

    Linear layers and embeddings use it as it is. Anything else that reads it, changes it or trains it first
    turns it into an ordinary fp32 parameter, for good. A method therefore works on it with no code of its
    own, and at worst takes more memory.
    """

    stored: Storage

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name in _METADATA or (name == "__get__" and attribute in _METADATA):
                return func(*args, **kwargs)
            match f"{attribute}=" if name == "__set__" else name, args:
                case "linear" | "_linear_pointwise", [x, CompactWeight() as weight, *rest]:
                    return _product(x, weight.stored, rest[0] if rest else kwargs.get("bias"), False)
                case "addmm", [bias, x, CompactWeight() as weight] if not kwargs:  # GPT-2's Conv1D.
                    return _product(x, weight.stored, bias, True)
                case "embedding", [ids, CompactWeight(stored=Floats(tensors=(table,))), *_]:
                    return func(ids, table, *args[2:], **kwargs).float()
                case ("requires_grad_" | "requires_grad=", [_, False]) | ("grad=", [_, None]):
                    return func(*args, **kwargs)
                case "requires_grad_", [CompactWeight(stored=Updatable()), *_]:
                    return func(*args, **kwargs)
                # These two are how a model's weights are saved and restored.
                case "detach", [CompactWeight(stored=Updatable(tensors=(values,)))]:
                    return values
                case "copy_", [
                    CompactWeight(stored=Updatable(tensors=(values,))),
                    Tensor(dtype=torch.float16),
                ]:
                    return values.copy_(args[1])
                # These two are how `nn.Module.to` moves a parameter to another device.
                case "to", [weight, *rest]:
                    target = func(torch.empty(0, device=weight.device), *rest, **kwargs)
                    if (target.device, target.dtype) == (weight.device, weight.dtype):
                        return weight
                    if target.dtype == weight.dtype:
                        return _holding(weight.stored.to(target.device))
                case "data=", [weight, CompactWeight() as moved]:
                    keep_in(weight, moved.stored)
                    return None
        for value in [*args, *kwargs.values()]:
            for each in value if isinstance(value, list | tuple) else [value]:
                widen(each)
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), _holding(self.stored))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactWeight({type(self.stored).__name__}, {list(self.shape)})"


def keep_in(parameter: nn.Parameter, stored: Storage) -> CompactWeight:
    """Turn `parameter` itself into a `CompactWeight`, so that whatever is tied to it stays tied."""
    parameter.__class__ = nn.Parameter
    # The placeholder takes no memory, and its NaN would show up any read that bypassed the storage.
    parameter.data = torch.full((), math.nan, device=stored.device).expand(stored.shape)
    parameter.requires_grad_(parameter.requires_grad and isinstance(stored, Updatable))
    parameter.__class__ = CompactWeight
    vars(parameter)["stored"] = stored
    return cast(CompactWeight, parameter)


def _holding(stored: Storage) -> CompactWeight:
    return keep_in(nn.Parameter(torch.empty(0, device=stored.device)), stored)


def widen(parameter: Any, dtype: torch.dtype = torch.float32) -> None:
    """If `parameter` is a `CompactWeight`, turn it into an ordinary parameter with the same values."""
    if isinstance(parameter, CompactWeight):
        values = vars(parameter).pop("stored").values(dtype)
        cast(Any, parameter).__class__ = nn.Parameter
        parameter.data = values


def widen_all(module: nn.Module) -> None:
    """Make every parameter of `module` an ordinary one, for code that saves, traces or compiles it."""
    for parameter in module.parameters():
        widen(parameter)


def train_in_16_bits(module: nn.Module) -> None:
    """Let the 16-bit matrices of `module` stay 16-bit if they are trained, by a step that uses `updating`.

    They get no gradients, so this is only for zeroth-order steps.
    """
    for weight in module.parameters():
        if isinstance(weight, CompactWeight) and type(weight.stored) is Floats:
            (mapped,) = weight.stored.tensors
            keep_in(weight, Updatable.of(mapped.to(torch.float16, copy=True)))
            release_mapped_pages(mapped)


def rows_of(weight: Tensor, rows: Any) -> Tensor:
    """Return `weight[rows]` for reading, without widening the rest of a 16-bit matrix."""
    if isinstance(weight, CompactWeight) and isinstance(weight.stored, Floats):
        return weight.stored.tensors[0][rows].float()
    return weight[rows]


@contextmanager
def updating(weight: Tensor, rows: Any) -> Iterator[Tensor]:
    """Yield `weight[rows]`, to be changed in place. A matrix that trains in 16 bits is then rounded back."""
    yield (values := rows_of(weight, rows) if is_updatable(weight) else weight[rows])
    if is_updatable(weight):
        cast(Any, weight).stored.write(rows, values)


def is_updatable(weight: Tensor) -> bool:
    return isinstance(weight, CompactWeight) and isinstance(weight.stored, Updatable)


def values_of(weight: Tensor) -> Tensor:
    """Return a weight's values for reading. A `CompactWeight` gives a copy, and stays compact."""
    return weight.stored.values() if isinstance(weight, CompactWeight) else weight


def bytes_of(tensor: Tensor) -> int:
    return tensor.stored.nbytes if isinstance(tensor, CompactWeight) else tensor.nbytes


def is_quantized(weight: Tensor) -> bool:
    return isinstance(weight, CompactWeight) and not isinstance(weight.stored, Floats)


def _product(x: Tensor, stored: Storage, bias: Tensor | None, transposed: bool) -> Tensor:
    device = x.device.type
    y = _Product.apply(
        x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x, stored, transposed
    )
    return y if bias is None else y + bias.to(y.dtype)


class _Product(torch.autograd.Function):
    """Computes `x Wᵀ`, or `x W` if `transposed`. The backward pass widens W again, so no copy is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stored: Storage, transposed: bool) -> Tensor:
        ctx.stored, ctx.transposed = stored, transposed
        first, *others = blocks = stored.blocks()
        if not transposed:
            outputs = [fast_linear(x, stored.rows(rows, x.dtype), None) for rows in blocks]
            return torch.cat(outputs, -1) if others else outputs[0]
        y = x[..., first] @ stored.rows(first, x.dtype)
        for rows in others:
            y.view(-1, y.shape[-1]).addmm_(x[..., rows].flatten(0, -2), stored.rows(rows, x.dtype))
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Product.apply(gradient, ctx.stored, not ctx.transposed), None, None
