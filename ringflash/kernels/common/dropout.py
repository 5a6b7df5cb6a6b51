"""Dropout's mask, from the seed, batch row, head and global positions alone.

Each query and each key gets a well-mixed odd 32-bit code. A weight is kept if the product of its
two codes, wrapped to int32, is at least a threshold: one multiplication a score, where a
counter-based generator would take dozens of instructions.
"""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def query_codes(seed: Tensor, batch: int, heads: range, positions: Tensor) -> Tensor:
    """int32 (batch, heads, queries)."""
    rows = torch.arange(batch, device=seed.device)[:, None, None]
    head = torch.arange(heads.start, heads.stop, device=seed.device)[:, None]
    return _codes(_mix(_mix(seed ^ 0x51) + (rows << 32) + head), positions)


def key_codes(seed: Tensor, positions: Tensor) -> Tensor:
    """int32 (keys,)."""
    return _codes(_mix(seed), positions)


def threshold(dropout: float) -> int:
    """A weight is kept if the product of its two codes is at least this."""
    return min(round(dropout * 2**32), _WORD) - 2**31


def _codes(stream: Tensor, positions: Tensor) -> Tensor:
    return (_mix(stream + positions) >> 32).int() | 1


def _mix(x: Tensor) -> Tensor:
    """Scramble int64s: each multiplication carries low bits upwards, and each shift high ones down."""
    for odd in (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15):
        x = (x ^ (x >> 32 & _WORD)) * odd
    return x
