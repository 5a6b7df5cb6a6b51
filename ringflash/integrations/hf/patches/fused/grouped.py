"""A mixture of experts as two grouped matmuls, over a row for each token and choice, sorted by expert.

The router's weight multiplies the rows before the second matmul, so its gradient needs no expert's output.
Neither those outputs nor the copies of the tokens are kept, and no sum depends on the order in which it runs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import grouped_mm

from ringflash.integrations.hf.patches.fused import conditions
from ringflash.kernels.gating import Gating
from ringflash.ops.memory.deferred import placeholder, with_values

_ALIGNMENT = 16  # bytes, of every row of a grouped matmul's operands


class Experts(NamedTuple):
    """The experts' stacked weights, as (experts, outputs, inputs) or, if `is_transposed`, the other way."""

    is_transposed: bool
    up: Tensor
    down: Tensor
    up_bias: Tensor | None = None  # only with a `Gating`, whose kernel adds it
    down_bias: Tensor | None = None


def is_aligned(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether the grouped matmuls take this stack of weights, once it has this dtype."""
    return weight.is_contiguous() and not any(size * dtype.itemsize % _ALIGNMENT for size in weight.shape[1:])


def mixture(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    experts: Experts,
    activation: Gating | Callable[[Tensor], Tensor],
) -> Tensor:
    """Each token's weighted sum of its experts' outputs. `chosen` and `weights` are (tokens, choices).

    Under expert parallelism, a choice of another rank's expert has a number past the last, and adds nothing.
    """
    count = len(experts.up)
    is_here = chosen < count
    weights = weights.where(is_here, 0)
    # This comes first, so that a checkpoint can stop recomputing before the last matmul.
    bias = None if experts.down_bias is None else _weighted_bias(experts.down_bias, chosen, weights)

    of_rows, order = chosen.flatten().int().sort(stable=True)
    ends = torch.searchsorted(
        of_rows, torch.arange(count, dtype=torch.int32, device=x.device), right=True, out_int32=True
    )
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    places, weights = places.view(chosen.shape).where(is_here, -1), weights.flatten().gather(0, order)

    rows = _Up.apply(x, experts.up, experts.up_bias, places, ends, experts.is_transposed)
    if isinstance(activation, Gating):
        own = conditions.kernels().ExpertRows(weights)
        if experts.up_bias is not None:
            own = own._replace(
                bias=experts.up_bias.detach().contiguous(), experts=of_rows.clamp(max=count - 1)
            )
        rows = conditions.kernels().gated([rows], activation, own)
    else:
        rows = activation(rows).to(x.dtype) * weights.to(x.dtype)[:, None]

    anchor = _Down.apply(rows, experts.down, places, ends, experts.is_transposed)
    out = with_values(anchor, lambda: _summed(rows, experts.down, experts.is_transposed, places, ends))
    return out if bias is None else out + bias


def _weighted_bias(bias: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its experts' biases, as one small matmul."""
    of_all = weights.new_zeros(len(chosen), len(bias)).scatter_add(
        1, chosen.clamp(max=len(bias) - 1), weights
    )
    return of_all.to(bias.dtype) @ bias


class _Up(torch.autograd.Function):
    """Tokens to rows. It does not add the bias, but gives it its gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        places: Tensor,
        ends: Tensor,
        is_transposed: bool,
    ) -> Tensor:
        _save(ctx, x, weight, places, ends, is_transposed)
        return _product(conditions.kernels().to_experts(x, places), weight, is_transposed, ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, places, ends = ctx.saved_tensors
        dout, dx, dweight, dbias = dout.contiguous(), None, None, None
        if ctx.needs_input_grad[0]:
            dx = _summed(dout, weight, not ctx.is_transposed, places, ends)
        if ctx.needs_input_grad[1]:
            dweight = _outer(conditions.kernels().to_experts(x, places), dout, ctx.is_transposed, ends)
        if ctx.needs_input_grad[2]:
            ones = dout.new_ones(len(dout), _ALIGNMENT // dout.itemsize)
            dbias = _outer(ones, dout, True, ends)[:, 0]
        return dx, dweight, dbias, None, None, None


class _Down(torch.autograd.Function):
    """Rows to tokens. It computes the gradients, and its result is a placeholder."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, places: Tensor, ends: Tensor, is_transposed: bool
    ) -> Tensor:
        _save(ctx, rows, weight, places, ends, is_transposed)
        return placeholder(rows, (len(places), weight.shape[2 if is_transposed else 1]), rows.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, places, ends = ctx.saved_tensors
        dout = conditions.kernels().to_experts(dout, places)
        drows = _product(dout, weight, not ctx.is_transposed, ends) if ctx.needs_input_grad[0] else None
        dweight = _outer(rows, dout, ctx.is_transposed, ends) if ctx.needs_input_grad[1] else None
        return drows, dweight, None, None, None


def _save(ctx: Any, x: Tensor, weight: Tensor, places: Tensor, ends: Tensor, is_transposed: bool) -> None:
    """The weight is saved as it is. A view would keep ZeRO 3 from freeing it."""
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, places, ends)
    ctx.is_transposed = is_transposed


def _product(rows: Tensor, weight: Tensor, is_transposed: bool, ends: Tensor) -> Tensor:
    return grouped_mm(rows, weight if is_transposed else weight.mT, offs=ends)


def _summed(rows: Tensor, weight: Tensor, is_transposed: bool, places: Tensor, ends: Tensor) -> Tensor:
    return conditions.kernels().from_experts(_product(rows, weight, is_transposed, ends), places)


def _outer(rows: Tensor, dout: Tensor, is_transposed: bool, ends: Tensor) -> Tensor:
    """A weight's gradient, in the weight's own layout."""
    left, right = (rows, dout) if is_transposed else (dout, rows)
    return grouped_mm(left.mT, right, offs=ends)
