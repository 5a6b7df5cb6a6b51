"""What each fused kernel computes, in PyTorch. Triton's interpreter would take minutes over all types."""

import math
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.nn.functional import rms_norm

from ringflash.integrations.hf.patches.fused import conditions
from ringflash.kernels.recurrent import choice
from ringflash.kernels.tokenwise import ExpertRows


def gated(parts, gating, rows=None):
    weights, bias, experts = rows or ExpertRows()
    result = gating.formula(parts if bias is None else [parts[0] + bias[experts]])
    return result if weights is None else result * weights[:, None]


def gated_backward_(parts, gating, product):
    inputs = [x.clone().requires_grad_() for x in parts]
    with torch.enable_grad():
        result = gating.formula(inputs)
    for x, value in zip(
        (*parts, product), (*torch.autograd.grad(result, inputs, product), result), strict=True
    ):
        x.copy_(value)


def to_experts(x, places):
    rows, is_here = x.new_zeros(places.numel(), x.shape[1]), places >= 0
    return rows.index_copy_(0, places[is_here], x[is_here.nonzero()[:, 0]])


KERNELS = SimpleNamespace(
    WIDEST_NORM=math.inf,
    ExpertRows=ExpertRows,
    rms_norm=lambda x, weight, epsilon, offset: rms_norm(x, weight.shape, weight + offset, epsilon),
    gated=gated,
    gated_backward_=gated_backward_,
    rotated=lambda x, cos, sin, rotation, dtype: rotation.formula(x, cos, sin).to(dtype),
    to_experts=to_experts,
    from_experts=lambda rows, places: rows[places].where(places[..., None] >= 0, 0).sum(1),
)


@contextmanager
def as_kernels():
    """Whatever matches a fused kernel is replaced, on any device and in float32 too."""
    with (
        patch.multiple(conditions, has_kernels=lambda *_: True, kernels=lambda: KERNELS),
        patch.object(choice, "gated_norm_kernel", lambda _, form: lambda *inputs: form.formula(*inputs[:-1])),
    ):
        yield
