"""RMSNorm, whose weight may be offset by 1 as in Gemma and Qwen3.5."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from ringflash.base.weights import whole_shape
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patches.fused import conditions
from ringflash.integrations.hf.patching import Patches, is_class_method

EPSILON = 0.5  # in a trial
_EPSILONS = ("variance_epsilon", "eps")


def install(patches: Patches, parts: ModelParts, use_kernel: bool) -> list[nn.Module]:
    """Patch the norms of the usual forms, and return the others."""
    forms = {norm: conditions.tried(_try, norm) for norm in parts.norms}
    for norm, form in forms.items():
        if form is not None:
            patches.add(norm, "forward", partial(_forward, *form, use_kernel))
    return [norm for norm, form in forms.items() if form is None]


def on_numbers(norm: Any, *gate: Tensor) -> tuple[str, Tensor, Tensor, Tensor]:
    """Run a stand-in. Return the name of its epsilon, which was `EPSILON`, its input, weight and result."""
    name, (width,) = next(x for x in _EPSILONS if hasattr(norm, x)), whole_shape(norm.weight)
    x, weight = conditions.numbers(2, 3, width), conditions.numbers(width, seed=1)
    x[0] /= 1e4  # so that the epsilon shows
    small = conditions.stand_in(norm, weight=weight, **{name: EPSILON})
    return name, x, weight, type(norm).forward(small, *(y.clone() for y in (x, *gate)))


def _try(norm: nn.Module) -> tuple[str, int] | None:
    """If the norm is of a usual form, return the name of its epsilon and its weight's offset."""
    name, x, weight, got = on_numbers(norm)
    for offset in (0, 1):
        if conditions.agree(got, rms_norm(x, weight.shape, weight + offset, EPSILON), 1e-4):
            return name, offset
    return None


def _forward(
    epsilon: str,
    offset: int,
    use_kernel: bool,
    norm: Any,
    stock: Callable[..., Tensor],
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if len(args) != 1 or kwargs or not is_class_method(norm, stock):
        return stock(*args, **kwargs)
    x, weight = args[0], norm.weight
    if (x.dtype, x.device, x.shape[-1:]) != (weight.dtype, weight.device, weight.shape):
        return stock(x)
    if use_kernel and conditions.takes(x, weight) and len(weight) <= conditions.kernels().WIDEST_NORM:
        return conditions.kernels().rms_norm(x, weight, getattr(norm, epsilon), offset)
    if offset and x.dtype != torch.float32:  # The sum would be rounded.
        return stock(x)
    scale = weight + offset if offset else weight
    return rms_norm(x, weight.shape, scale, getattr(norm, epsilon)).to(x.dtype)
