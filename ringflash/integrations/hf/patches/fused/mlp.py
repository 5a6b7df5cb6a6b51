"""A gated MLP of plain or LoRA layers as one autograd function, which owns its activations and reuses them.

It keeps `gate` and `up`, and not their product. In backward, one kernel overwrites them with their gradients,
and the product's gradient with the product. So three such tensors live at once, where autograd holds five.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringflash.integrations.hf.patches.fused import conditions
from ringflash.integrations.hf.patches.fused.projection import Projection
from ringflash.kernels.gating import Gating
from ringflash.ops.memory.deferred import placeholder, with_values


def gated_mlp(x: Tensor, projections: Sequence[Projection], gating: Gating) -> Tensor:
    """`projections` are in the order of their calls, in the dtype of `x`. One may make `gate` and `up`."""
    *ups, down = projections
    with torch.no_grad():
        parts = [up.forward(_rows(x)) for up in ups]
    anchor = _Backward.apply(gating, parts, x, *chain(*projections))

    def compute() -> Tensor:
        product = conditions.kernels().gated(parts, gating)
        return down.forward(product).view(anchor.shape)

    return with_values(anchor, compute)


class _Backward(torch.autograd.Function):
    """`weights` are the projections' fields, one projection after the other."""

    @staticmethod
    def forward(ctx: Any, gating: Gating, parts: list[Tensor], x: Tensor, *weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, *weights, *parts)
        ctx.gating, ctx.is_overwritten = gating, False
        return placeholder(x, (*x.shape[:-1], len(_by_projection(weights)[-1][0])), x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        *ups_need, down_needs = _by_projection(ctx.needs_input_grad[3:])
        *ups, down = map(Projection._make, _by_projection(saved[: -len(ups_need)]))
        rows, dout, parts = _rows(x), _rows(dout), saved[-len(ups) :]
        with torch.autocast(x.device.type, enabled=False):
            if ctx.is_overwritten:  # by an earlier backward pass that retained the graph
                parts = [up.forward(rows) for up in ups]
            ctx.is_overwritten, dlow = True, down.low_gradient(dout)
            product = down.input_gradient(dout, dlow)
            conditions.kernels().gated_backward_(parts, ctx.gating, product)
            ddown = down.weight_gradients(product, dout, dlow, down_needs)
            del product
            dx, dups = None, []
            for up, dpart, needs in zip(ups, parts, ups_need, strict=True):
                dlow = up.low_gradient(dpart)
                dx = up.input_gradient(dpart, dlow, dx) if ctx.needs_input_grad[2] else None
                dups += up.weight_gradients(rows, dpart, dlow, needs)
        return None, None, dx if dx is None else dx.view(x.shape), *dups, *ddown


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _by_projection(fields: Sequence[Any]) -> list[Sequence[Any]]:
    size = len(Projection._fields)
    return [fields[start : start + size] for start in range(0, len(fields), size)]
