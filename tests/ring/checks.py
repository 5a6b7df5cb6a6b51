"""Attention on shards, compared with the reference on the whole sequence. These run inside ranks."""

from functools import partial

import torch

import ringflash
from tests import reference


def ring_sum(ring, x):
    return torch.stack(ring.comm.all_gather(x, "sum")).sum(0)


def sharded_results(layout, q, k, v, dout, dlse=None, **options):
    """The results of `reference.differentiate` on this rank's shards, gathered."""
    attend = partial(ringflash.attention, layout=layout, return_lse=True)
    dlse = None if dlse is None else layout.shard(dlse, 2)
    results = reference.differentiate(attend, *map(layout.shard, (q, k, v, dout)), dlse, **options)
    return {
        name: ring_sum(layout.ring, x) if name == "dsinks" else layout.gather(x, 2 if name == "lse" else 1)
        for name, x in results.items()
    }


def check(ring, tokens, *, strategy="balanced", documents=None, causal=True, window=None, **shape):
    """Plain attention matches the reference."""
    backend = shape.pop("backend", None)
    layout = ring.layout(tokens, documents, strategy, causal, window)
    inputs = reference.inputs(tokens, **shape)
    results = sharded_results(layout, *inputs, causal=causal, window=window, backend=backend)
    if ring.rank == 0:
        seen = reference.visible(tokens, causal=causal, window=window, documents=documents)
        reference.assert_matches(results, *inputs, seen)
