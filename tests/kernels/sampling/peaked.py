"""Inputs whose attention is peaked, as a trained model's is, and ways to watch a sampled backward pass."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import torch

import ringflash
from ringflash.base import timing
from ringflash.kernels.sampling import record
from tests import reference

GRADIENTS = ("dq", "dk", "dv")


def inputs(tokens, *, heads=(2, 1), dims=(32, 32), dtype=torch.float32, **shape):
    """Random q, k, v and dout. Half of the columns of q and k hold waves, which are in phase nearby."""
    q, k, v, dout = reference.inputs(tokens, heads=heads, dims=dims, dtype=torch.float32, **shape)
    angles = torch.arange(tokens)[:, None] * torch.logspace(-2.5, -0.5, 8)
    waves = torch.cat([angles.sin(), angles.cos()], 1)[:, None].to(q) * (1.5 * dims[0] ** 0.5) ** 0.5
    q[..., :16], k[..., :16] = waves, waves
    return [x.to(dtype) for x in (q, k, v, dout)]


def attending_nearby(model):
    """Give all queries and keys one large bias. RoPE turns that into a score that falls with distance."""
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.bias", "k_proj.bias")):
            torch.nn.init.constant_(weight, 3.0)
    return model


def however_small():
    """Sample calls that are too small to gain by it."""
    return patch.dict(record.SMALLEST_CALL, cpu=(0, 0), cuda=(0, 0))


@contextmanager
def kept_shares():
    """Yield a list that gets the share of the tiles that each sampled pass keeps."""
    shares = []

    def listen(name, subject):
        if name == timing.SAMPLE:
            shares.append(subject)
        return nullcontext()

    with timing.listening(listen):
        yield shares
    shares[:] = map(float, shares)


def results(*tensors, **options):
    attend = partial(ringflash.attention, return_lse=True)
    return reference.differentiate(attend, *tensors, **{"causal": True} | options)


def errors(found, exact):
    """The relative errors of dQ, dK and dV."""
    pairs = ((found[name].float(), exact[name].float()) for name in GRADIENTS)
    return torch.tensor([float((x - y).norm() / y.norm()) for x, y in pairs])


def convergence(draw, exact, draws):
    """The errors of the mean of `draws` draws, over what independent unbiased draws would leave."""
    total, squares = dict.fromkeys(GRADIENTS, 0), 0
    for seed in range(draws):
        found = draw(seed=seed)
        total = {name: total[name] + found[name].float() / draws for name in GRADIENTS}
        squares += errors(found, exact).square() / draws
    return errors(total, exact) / (squares / draws).sqrt()


@contextmanager
def without_reweighting(module):
    """The fault that `convergence` is for: the tiles that `module` draws count once."""
    draw = module.draw_levels
    with patch.object(module, "draw_levels", lambda *args: [x * (x == 255) for x in draw(*args)]):
        yield
