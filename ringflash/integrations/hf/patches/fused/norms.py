"""RMSNorm, whose weight may be offset by 1 as in Gemma and Qwen3.5."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.modules import override
from ringflash.integrations.hf.patches.fused import conditions

_EPSILONS = ("variance_epsilon", "eps")


def install(decoder: nn.Module, use_kernel: bool) -> list[nn.Module]:
    """Returns the norms that stay as they are, and make float32 copies of their inputs."""
    others = []
    for norm in decoder.modules():
        if type(norm).__name__.endswith("RMSNorm"):
            if (form := _form_of(norm)) is None:
                others.append(norm)
            else:
                override(norm, "forward", partial(_forward, *form, use_kernel))
    return others


def _form_of(norm: nn.Module) -> tuple[str, int] | None:
    """The name of its epsilon, and its weight's offset."""
    name, weight = next((x for x in _EPSILONS if hasattr(norm, x)), None), getattr(norm, "weight", None)
    if name is None or weight is None or len(shape := internals.whole_shape(weight)) != 1:
        return None
    x, weight = conditions.numbers(2, 3, *shape), conditions.numbers(*shape, seed=1)
    x[0] /= 1e4  # so that the epsilon shows
    try:
        got = type(norm).forward(conditions.stand_in(norm, weight=weight, **{name: 0.5}), x)
    except Exception:  # It needs more than a weight and an epsilon.
        return None
    wanted = (rms_norm(x, shape, weight + offset, 0.5) for offset in (0, 1))
    return next(
        ((name, offset) for offset, want in enumerate(wanted) if conditions.agree(got, want, 1e-4)), None
    )


def _forward(
    epsilon: str,
    offset: int,
    use_kernel: bool,
    norm: Any,
    stock: Callable[..., Tensor],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if len(args) != 1 or kwargs or not conditions.is_class_forward(norm, stock):
        return stock(*args, **kwargs)
    x, weight = args[0], norm.weight
    if (x.dtype, x.device, x.shape[-1:]) != (weight.dtype, weight.device, weight.shape):
        return stock(x)
    if use_kernel and conditions.takes(x, weight) and len(weight) <= conditions.kernels().WIDEST_NORM:
        return conditions.kernels().rms_norm(x, weight, getattr(norm, epsilon), offset)
    if offset and x.dtype != torch.float32:  # The sum would be rounded.
        return stock(x)
    return rms_norm(x, weight.shape, weight + offset if offset else weight, getattr(norm, epsilon)).to(
        x.dtype
    )
