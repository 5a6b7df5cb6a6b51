"""The error rule on sampled blocks of queries and of keys, for causal attention too long to check whole."""

import random
from functools import cache

import torch

from tests.reference import BLOCK, assert_within, dense, expectations, heads_first, inputs

MILLION = 1 << 20


def long_inputs(tokens):
    return inputs(tokens, heads=(2, 1) if tokens < MILLION else (1, 1), dims=(128, 128))


def assert_long_results_match(blocks, tokens):
    """`blocks` are what `take` returns of causal attention on `long_inputs(tokens)`, at `sampled_blocks`."""
    assert_sample_matches(blocks, _long_expectations(tokens))


@cache
def _long_expectations(tokens):
    """Kept, because they take a whole forward pass in float64."""
    expected = sampled_expectations(*long_inputs(tokens), sampled_blocks(tokens))
    torch.cuda.empty_cache()  # Ranks may need the memory.
    return expected


def sampled_blocks(tokens, drawn=5):
    """First rows of blocks: both ends, both sides of the middle, and one drawn from each of `drawn` parts."""
    starts, generator = range(0, tokens, BLOCK), random.Random(0)
    some = [starts[int((part + generator.random()) * len(starts) / drawn)] for part in range(drawn)]
    return sorted({starts[0], starts[len(starts) // 2 - 1], starts[len(starts) // 2], starts[-1], *some})


def take(results, starts):
    """The sampled blocks of `results`, by name and first row. They are small enough to send between ranks."""
    return {
        (name, start): (x[..., start : start + BLOCK] if name == "lse" else x[:, start : start + BLOCK]).cpu()
        for name, x in results.items()
        for start in starts
    }


def sampled_expectations(q, k, v, dout, starts):
    """An `Expected` for each block that `take` returns. Every query and key that bears on it counts."""
    out, lse = _exact_forward(q, k, v)
    expected = {}
    for start in starts:
        of_queries = _of_queries(q, k, v, dout, start)
        expected |= {(name, start): of_queries[name] for name in ("out", "lse", "dq")}
        of_keys = _of_keys(q, k, v, dout, out, lse, start)
        expected |= {(name, start): of_keys[name] for name in ("dk", "dv")}
    return expected


def assert_sample_matches(blocks, expected):
    assert blocks.keys() == expected.keys()
    for (name, start), block in blocks.items():
        assert_within(name, block, expected[name, start], start)


def _of_queries(q, k, v, dout, start):
    rows, keys = slice(start, start + BLOCK), slice(start + BLOCK)
    return expectations(q[:, rows], k[:, keys], v[:, keys], dout[:, rows], _causal(q, rows, keys))


def _of_keys(q, k, v, dout, out, lse, start):
    """The other keys reach this block's gradients through two numbers for each query.

    Their share of the softmax acts as a sink, and their share of rowsum(dO * O) as a gradient of lse.
    """
    rows, keys = slice(start, None), slice(start, start + BLOCK)
    seen = _causal(q, rows, keys)
    q, k, v, dout, out, lse = q[:, rows], k[:, keys], v[:, keys], dout[:, rows], out[:, rows], lse[..., rows]
    own_out, own_lse = dense(q.double(), k.double(), v.double(), seen)
    share = (own_lse - lse).exp().clamp(max=1)
    others_delta = (dout * (out - share.mT[..., None] * own_out)).sum(3).mT
    return expectations(q, k, v, dout, seen, -others_delta, sinks=lse + (-share).log1p())


def _causal(q, rows, keys):
    positions = torch.arange(q.shape[1], device=q.device)
    return positions[keys] <= positions[None, rows, None]


def _exact_forward(q, k, v, step=1024):
    """`dense` in float64, `step` queries at a time. Scores below 700 need no maximum to be subtracted."""
    q, k, v = (heads_first(x.double(), q) for x in (q, k, v))
    out, totals = q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3])
    for start in reversed(range(0, q.shape[2], step)):  # The longest come first, so their memory is reused.
        rows, keys = slice(start, start + step), slice(start + step)
        weights = ((q[:, :, rows] * q.shape[3] ** -0.5) @ k[:, :, keys].mT).exp_()
        weights[..., start:] = weights[..., start:].tril()
        out[:, :, rows], totals[:, :, rows] = weights @ v[:, :, keys], weights.sum(3)
        del weights
    return (out / totals[..., None]).transpose(1, 2), totals.log()
