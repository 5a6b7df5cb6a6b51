"""Moving tokens to the rows of their experts, and summing them back. Each is the other's gradient.

`places` is (tokens, choices): each choice's row, or -1 if its expert is on another rank. Both kernels go
through the tokens in order, so each reads every number once, and the sum needs no atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringflash.kernels.common.launcher import Launcher
from ringflash.kernels.tokenwise.rows import load_rows

_TOKENS, _COLUMNS = tl.constexpr(2), tl.constexpr(512)


def to_experts(x: Tensor, places: Tensor) -> Tensor:
    """Copy each token of `x` to all its places. Rows that are no token's place are left unwritten."""
    rows = x.new_empty(places.numel(), x.shape[1])
    _run(x.contiguous(), rows, places, summing=False)
    return rows


def from_experts(rows: Tensor, places: Tensor) -> Tensor:
    """Each token's sum over its places."""
    x = rows.new_empty(len(places), rows.shape[1])
    _run(x, rows.contiguous(), places, summing=True)
    return x


def _run(x: Tensor, rows: Tensor, places: Tensor, summing: bool) -> None:
    programs = triton.cdiv(len(x), _TOKENS.value) * triton.cdiv(x.shape[1], _COLUMNS.value)
    with torch.cuda.device_of(x):
        _launch(programs, x, rows, places, *x.shape, places.shape[1], summing)


@triton.jit(do_not_specialize=["count"])
def routing_kernel(
    X: tl.tensor,
    Rows: tl.tensor,
    Places: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    CHOICES: tl.constexpr,
    SUMMING: tl.constexpr,
) -> None:
    tiles = tl.cdiv(width, _COLUMNS)
    tokens = (tl.program_id(0) // tiles).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    columns = tl.program_id(0) % tiles * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    exists = (tokens < count) & (columns < width)
    x = tl.zeros([_TOKENS, _COLUMNS], tl.float32) if SUMMING else load_rows(X, width, tokens, columns, exists)
    for choice in tl.static_range(CHOICES):
        places = tl.load(Places + tokens * CHOICES + choice, tokens < count, -1)
        if SUMMING:
            x += load_rows(Rows, width, places, columns, exists & (places >= 0))
        else:
            tl.store(Rows + places * width + columns, x, exists & (places >= 0))
    if SUMMING:
        tl.store(X + tokens * width + columns, x, exists)


_launch = Launcher(routing_kernel, num_warps=4, enable_fp_fusion=True)
