"""`cudnn.flex_attention`'s interface in plain PyTorch, so that the adapter runs where the library cannot."""

import math
import sys
from contextlib import contextmanager

import pytest
import torch

from ringflash.kernels import choice, trial
from ringflash.kernels.cudnn import library
from tests.reference import CUDNN, heads_first


@contextmanager
def library_or_stand_in():
    with pytest.MonkeyPatch.context() as patch:
        if not CUDNN:
            pretend(patch, capability=90)
        yield
    if not CUDNN:
        forget()


def pretend(patch, capability):
    """Make this module the library, and the device a GPU of this compute capability."""
    forget()
    patch.setattr(library, "capability", lambda device: capability)
    patch.setattr(trial, "_DOCUMENTS", (7, 30))  # Triton's interpreter is slow.
    patch.setattr(library, "load", lambda: sys.modules[__name__])


def forget():
    for cached in (library.import_fault, choice._trial_fault, choice.warn_once):
        cached.cache_clear()


def create_mask_plan(ends, q, k, v, build_backward):
    """bool (batch, 1, queries, keys). A query sees a key that has passed an even number of its ends."""
    assert ends.dtype == torch.int32 and ends.is_contiguous() and ends.shape[1] % 2
    assert (ends.diff(dim=1) >= 0).all() and 0 <= ends.min() <= ends.max() <= k.shape[1]
    passed = ends[0, :, :, None] <= torch.arange(k.shape[1], device=k.device)
    return (passed.sum(0) % 2 == 0).view(len(q), 1, q.shape[1], k.shape[1])


class Operation:
    """Like the library's, it takes only aligned tensors with the shapes and strides of its samples."""

    workspace_size = 128

    def __init__(self, *samples, deterministic=False):
        self.layouts = layouts(samples)

    def compile(self):
        pass

    def execute(self, *arguments, workspace, softmax_scale):
        assert layouts(arguments) == self.layouts and workspace.numel() == self.workspace_size
        self.run(*arguments, softmax_scale)


def layouts(arguments):
    tensors = [x for x in arguments if x.is_floating_point()]
    for x in tensors:
        offsets = x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:-1])
        assert x.stride(-1) == 1 and not any(offset % (16 if x.dim() == 4 else 4) for offset in offsets)
    return [(x.shape, x.stride(), x.dtype) for x in tensors]


class FlexAttentionFwd(Operation):
    def run(self, q, k, v, out, seen, lse, scale):
        q, k, v = (heads_first(x.float(), q) for x in (q, k, v))
        s = (scale * q @ k.mT).masked_fill(~seen, -math.inf)
        lse.copy_(s.logsumexp(3))
        out.copy_(((s - lse[..., None]).exp().masked_fill(~seen, 0) @ v).transpose(1, 2))


class FlexAttentionBwd(Operation):
    def run(self, q, k, v, out, dout, lse, dq, dk, dv, seen, dlse, scale):
        q, k, v, out, dout = (heads_first(x.float(), q) for x in (q, k, v, out, dout))
        p = (scale * q @ k.mT - lse[..., None]).exp().masked_fill(~seen, 0)
        ds = scale * p * (dout @ v.mT - ((dout * out).sum(3) - dlse)[..., None])
        for gradient, by_head in ((dq, ds @ k), (dk, ds.mT @ q), (dv, p.mT @ dout)):
            gradient.copy_(by_head.unflatten(1, (gradient.shape[2], -1)).sum(2).transpose(1, 2))
