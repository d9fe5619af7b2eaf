"""Adam on just the rows of a table that a step read. A dense update would be most of a small model's step."""

import torch
from torch import Tensor, nn

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


@torch.no_grad()
def update_rows(table: nn.Parameter, state: dict[str, Tensor], rate: float) -> None:
    """The rule of `torch.optim.SparseAdam`, in AdamW's own state. It takes the gradient away."""
    assert table.grad is not None
    (rows,), gradient = table.grad.indices(), table.grad.values()
    table.grad = None
    if not state:
        state.update(
            step=table.new_zeros(()), exp_avg=torch.zeros_like(table), exp_avg_sq=torch.zeros_like(table)
        )
    step = state["step"].add_(1)
    mean = state["exp_avg"].index_select(0, rows).lerp_(gradient, 1 - _BETAS[0])
    square = state["exp_avg_sq"].index_select(0, rows).lerp_(gradient.square(), 1 - _BETAS[1])
    state["exp_avg"].index_copy_(0, rows, mean)
    state["exp_avg_sq"].index_copy_(0, rows, square)
    size = rate * (1 - _BETAS[1] ** step).sqrt() / (1 - _BETAS[0] ** step)
    table.index_add_(0, rows, mean.div_(square.sqrt_().add_(_EPSILON)).mul_(-size))
