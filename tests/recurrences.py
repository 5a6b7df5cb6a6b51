"""Recurrences and convolutions token by token in float64, sharing no code with the product."""

import itertools

import torch
from torch.nn.functional import conv1d, normalize, pad, silu

from tests.reference import DEVICE

# Whether the decay has a value for each channel, and whether there is a beta.
RULES = {
    "gated delta": (False, True),
    "kimi delta": (True, True),
    "mamba2": (False, False),
    "gla": (True, False),
}


def scan_inputs(rule, tokens, *, batch=1, heads=(2, 4), dims=(8, 6), forgetting=0.02, dtype=torch.float32):
    """q, k, v, decay and beta. The memory is long, so that a lost state shows."""
    by_channel, has_beta = RULES[rule]
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, batch, tokens, heads[0], dims[0], generator=generator)
    v = torch.randn(batch, tokens, heads[1], dims[1], generator=generator)
    decay = -forgetting * torch.rand(*v.shape[:3], *dims[:1] * by_channel, generator=generator)
    beta = 0.3 * torch.rand(v.shape[:3], generator=generator)
    tensors = [*(x.to(dtype) for x in (q, k, v)), decay, *[beta.to(dtype)] * has_beta]
    return [x.to(DEVICE) for x in tensors]


def scan(q, k, v, decay, beta=None):
    """One document, with normalised q and k."""
    q, k = (normalize(x, dim=3).repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    factors = decay.exp().view(*v.shape[:3], -1, 1)
    state, outs = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    betas = [None] * v.shape[1] if beta is None else beta.unbind(1)
    for query, key, value, factor, rate in zip(
        *(x.unbind(1) for x in (q, k, v, factors)), betas, strict=True
    ):
        state = state * factor
        if rate is not None:
            value = rate[..., None] * (value - (key[..., None] * state).sum(2))
        state = state + key[..., None] * value[:, :, None]
        outs.append((query[..., None] * state).sum(2) / q.shape[3] ** 0.5)
    return torch.stack(outs, 1)


def convolution(x, weight, bias, dilation):
    history = pad(x.mT, ((weight.shape[1] - 1) * dilation, 0))
    return silu(conv1d(history, weight[:, None], bias, dilation=dilation, groups=len(weight))).mT


def each_document(function, documents, *tensors):
    """`function` on each document alone, and zeros for the padding."""
    bounds = itertools.pairwise(itertools.accumulate(documents, initial=0))
    out = torch.cat([function(*(x[:, a:b] for x in tensors)) for a, b in bounds if a < b], 1)
    return torch.cat([out, out.new_zeros(len(out), tensors[0].shape[1] - out.shape[1], *out.shape[2:])], 1)


def results(function, tensors, dtype=None):
    """The output and each input's gradient."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]
    out = function(*leaves)
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, dout)]


def worst_error(got, want, block=16):
    """The largest L2 error of any block of tokens, over that block's norm or, if larger, a mean block's."""
    errors = []
    for ours, exact in zip(got, want, strict=True):
        assert ours.shape == exact.shape
        parts = [x.split(block, 1) if x.ndim > 2 else [x] for x in (ours.double() - exact, exact)]
        differences, norms = (torch.stack([part.norm() for part in x]) for x in parts)
        errors.append((differences / norms.clamp(min=norms.mean().item() + 1e-9)).max())
    return torch.stack(errors).max().item()
