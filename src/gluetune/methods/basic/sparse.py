"""Sparse Adam for embedding tables, whose dense update would take most of a small model's step."""

import torch
from torch import Tensor, nn

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


@torch.no_grad()
def update_rows(table: nn.Parameter, state: dict[str, Tensor], rate: float) -> None:
    """Update the rows of `table` that have a sparse gradient, and clear that gradient.

    It follows the rule of `torch.optim.SparseAdam`, and keeps its moments in AdamW's `state`.
    """
    assert table.grad is not None
    (rows,), gradient = table.grad.indices(), table.grad.values()
    table.grad = None
    if not state:
        state["step"] = table.new_zeros(())
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(table), torch.zeros_like(table)
    step = state["step"].add_(1)
    mean = state["exp_avg"].index_select(0, rows).lerp_(gradient, 1 - _BETAS[0])
    square = state["exp_avg_sq"].index_select(0, rows).lerp_(gradient.square(), 1 - _BETAS[1])
    state["exp_avg"].index_copy_(0, rows, mean)
    state["exp_avg_sq"].index_copy_(0, rows, square)
    size = rate * (1 - _BETAS[1] ** step).sqrt() / (1 - _BETAS[0] ** step)
    table.index_add_(0, rows, mean.div_(square.sqrt_().add_(_EPSILON)).mul_(-size))
