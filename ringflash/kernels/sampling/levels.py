"""Drawing the sample. Nothing here waits for the device.

A tile whose importance is at least a threshold is always computed. Below that, its chance halves with each
halving of its importance. The threshold is the highest at which the added variance is within the tolerance.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.base import timing
from ringflash.base.masks.spec import upload
from ringflash.kernels.accumulators import BackwardAccumulator
from ringflash.kernels.common import dropout
from ringflash.kernels.contract import SKIPPED, AttentionParams, BackwardInputs
from ringflash.kernels.sampling.importance import CODE_OF_ONE, CODES, importance_of
from ringflash.kernels.sampling.record import CODES_PER_OCTAVE, Table

_HIGHEST_LEVEL = 8  # A draw is one byte, so no chance is below 1 / 256.
_COUNTED = 2**17  # about how many tiles the histogram is made from
_GOLDEN = 159  # 256 over the golden ratio. Its multiples spread evenly over a byte's values.


class Peers(NamedTuple):
    """The ranks that share a call, and so its tolerance. The default is one device."""

    rank: int = 0
    stack: Callable[[Tensor], Tensor] = lambda x: x[None]  # every rank's tensor, along a new first axis


def draw_levels(
    inputs: BackwardInputs,
    sums: BackwardAccumulator,
    params: AttentionParams,
    lengths: Sequence[int],
    peers: Peers,
) -> Sequence[Tensor | None]:
    """`Keys.levels` for KV blocks of these lengths. Without a record they are None: all tiles count."""
    if inputs.record is None:
        return [None] * len(lengths)
    assert params.seed is not None
    table, device = Table(inputs.record, inputs.q, lengths), inputs.q.device
    shares = table.read()
    importance = importance_of(shares, inputs, sums.delta, lambda x: peers.stack(x).sum(0))
    blocks = _block_numbers(tuple(table.widths), device)
    counts = peers.stack(_histogram(importance, shares, blocks, len(lengths)))
    thresholds, kept = _thresholds(counts.double(), params.tolerance, peers.rank)
    with timing.timed(timing.SAMPLE, kept):
        below = importance.neg_().add_(thresholds[blocks].short())
        levels = below.div_(CODES_PER_OCTAVE, rounding_mode="trunc").clamp_(0, _HIGHEST_LEVEL).byte()
        is_skipped = _draws(params.seed, peers.rank, levels.shape) >> (_HIGHEST_LEVEL - levels)
        return levels.masked_fill_(is_skipped.bool(), SKIPPED).split(table.widths, 3)


@functools.lru_cache(32)
def _block_numbers(widths: tuple[int, ...], device: torch.device) -> Tensor:
    """The block that each column of tiles belongs to."""
    return upload(torch.repeat_interleave(torch.tensor(widths, device="cpu")), device)


def _histogram(importance: Tensor, shares: Tensor, blocks: Tensor, n_blocks: int) -> Tensor:
    """How many unmasked tiles of each block have each importance, as (blocks, CODES)."""
    stride = importance.numel() // _COUNTED | 1
    some = torch.arange(0, importance.numel(), stride, device=importance.device)
    bins = blocks[some % max(len(blocks), 1)] * CODES + importance.take(some)
    counts = bins.new_zeros(n_blocks * CODES).scatter_add_(0, bins, (shares.take(some) > 0).long())
    return counts.view(n_blocks, CODES) * stride


def _thresholds(counts: Tensor, tolerance: float, rank: int) -> tuple[Tensor, Tensor]:
    """This rank's threshold for each block, and the share of its tiles that it then computes.

    `counts` is (ranks, blocks, CODES). A ring's step lasts as long as its busiest rank needs. So the other
    ranks lower their thresholds until the step's work is in the proportions that the plan balanced. That
    costs no time, and the variance that it saves lets the busiest rank skip more.
    """
    work, variance = counts @ _outcomes(counts.device)  # each by (rank, block, threshold)
    whole = work[..., :1]
    allowed = work.amax(0) * (whole / whole.amax(0).clamp(min=1))
    common = torch.arange(CODES, device=counts.device)
    own = torch.searchsorted(-work, -allowed).minimum(common)
    is_within = variance.gather(2, own).sum((0, 1)) <= tolerance**2
    thresholds = own[rank].index_select(1, is_within.sum(0, keepdim=True) - 1)
    return thresholds[:, 0], work[rank].gather(1, thresholds).sum() / whole[rank].sum().clamp(min=1)


@functools.cache
def _outcomes(device: torch.device) -> Tensor:
    """A tile's chance and the variance that it adds, as (2, 1, importance, threshold)."""
    codes = torch.arange(CODES, dtype=torch.float64, device=device)
    factor = ((codes - codes[:, None]) // CODES_PER_OCTAVE).clamp(0, _HIGHEST_LEVEL).exp2()
    squares = ((codes[:, None] - CODE_OF_ONE) * (2 / CODES_PER_OCTAVE)).exp2()
    return torch.stack([1 / factor, (factor - 1) * squares])[:, None]


def _draws(seed: Tensor, rank: int, shape: torch.Size) -> Tensor:
    """A uniform byte for each tile. Tiles of queries are independent of each other.

    Along the keys, the bytes are evenly spread in place of independent. The sample then covers the keys
    evenly, so that what neighbouring tiles have in common adds less noise to dQ.
    """
    rows = torch.arange(shape[:3].numel(), device=seed.device) + (rank << 40)
    firsts = (dropout.key_codes(~seed, rows) >> 8).byte().view(*shape[:3], 1)
    return firsts + (torch.arange(shape[3], device=seed.device) * _GOLDEN).byte()
