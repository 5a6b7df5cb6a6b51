"""Attention on a prefix tree, with a sampled backward pass."""

from functools import partial

import pytest
import torch

import ringflash
from ringflash.kernels import local
from ringflash.ops.tree_attention import attention_in_windows
from ringflash.ring import loop
from ringflash.ring.batch.packing import pack
from ringflash.ring.batch.prefixes import Thresholds, find_prefixes
from ringflash.ring.batch.sharding import BatchLayout
from tests import ranks
from tests.kernels.sampling import peaked
from tests.reference import GPU, HALF, differentiate
from tests.trees import row_of

SCALE, DRAWS, SHAPE = (8, 100, {"dims": (128, 128), "dtype": HALF}) if GPU else (1, 30, {})


def convergence(window):
    """The tree has three levels, and its forks lie inside tiles."""
    prompt, turn = [0] * 600 * SCALE, 110 * SCALE
    packed = pack(row_of([prompt + [1 + n // 2] * turn + [3 + n] * turn for n in range(4)]))
    layout = BatchLayout(ringflash.Ring(), packed, {"window": window}, find_prefixes(packed, Thresholds()))
    tensors = [layout.shard(x) for x in peaked.inputs(layout.tokens, **SHAPE)]

    def attend(*inputs, **options):
        if window:
            return attention_in_windows(*inputs, layout, window, None, return_lse=True, **options)
        return ringflash.attention(*inputs, layout=layout, causal=True, return_lse=True, **options)

    draw = partial(differentiate, attend, *tensors, sampled_backward=0.3)
    exact = draw(sampled_backward=False)
    with peaked.however_small():
        assert torch.equal(draw()["out"], exact["out"])
        unbiased = peaked.convergence(draw, exact, DRAWS)
        with peaked.without_reweighting(local if window else loop):
            return unbiased.max(), peaked.convergence(draw, exact, DRAWS // 2).min()


@pytest.mark.slow
@pytest.mark.gpu_gate
@pytest.mark.parametrize("window", [None, 700 * SCALE])
def test_the_mean_of_many_draws_converges_only_with_the_reweighting(window):
    unbiased, biased = torch.tensor(ranks.run(2, convergence, window)).T
    assert unbiased.max() < 1.5 and biased.max() > 2.5
