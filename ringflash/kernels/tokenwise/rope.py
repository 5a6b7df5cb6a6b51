"""RoPE, as `Rotation` describes it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringflash.kernels.common.launcher import Launcher
from ringflash.kernels.common.operands import tile_width
from ringflash.kernels.rotation import Rotation

_TILE = 2048


def rotated(x: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation, dtype: torch.dtype) -> Tensor:
    """Compute `rotation.formula(x, cos, sin)`, in `dtype`."""
    return _Rotated.apply(x, cos.contiguous(), sin.contiguous(), rotation, dtype)


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.rotation, ctx.dtype = rotation, x.dtype
        return _run(x, cos, sin, rotation, dtype, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _run(dout, cos, sin, ctx.rotation, ctx.dtype, backward=True), *[None] * 4


def _run(
    x: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation, dtype: torch.dtype, backward: bool
) -> Tensor:
    half, second, *neighbours = rotation
    x, out = x if x.stride(3) == 1 else x.contiguous(), x.new_empty(x.shape, dtype=dtype)
    batch, tokens, heads, dim = x.shape
    count, rows = batch * tokens * heads, max(_TILE // tile_width(dim), 1)
    sizes = dim, half, second, cos.shape[2], rows, tile_width(half), tile_width(max(dim - 2 * half, 1))
    with torch.cuda.device_of(x):
        _launch(
            -(-count // rows),
            x,
            *x.stride()[:3],
            cos,
            sin,
            out,
            count,
            tokens,
            heads,
            len(cos),
            *sizes,
            *neighbours[:: -1 if backward else 1],
            backward,
        )
    return out


@triton.jit(do_not_specialize=["count", "tokens", "heads", "table_rows"])
def rope_kernel(
    X: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    Cos: tl.tensor,
    Sin: tl.tensor,
    Out: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    table_rows: tl.tensor,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    SECOND: tl.constexpr,
    TABLE_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    HALF_TILE: tl.constexpr,
    REST_TILE: tl.constexpr,
    READS_NEIGHBOURS: tl.constexpr,
    WRITES_NEIGHBOURS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    batch, token, head = rows // heads // tokens, rows // heads % tokens, rows % heads
    X += (
        batch.to(tl.int64) * batch_stride
        + token.to(tl.int64) * token_stride
        + head.to(tl.int64) * head_stride
    )
    Out += rows.to(tl.int64) * DIM
    columns = tl.arange(0, HALF_TILE)[None, :]
    exists = (rows < count) & (columns < HALF)
    at = (tl.minimum(batch, table_rows - 1) * tokens + token).to(tl.int64) * TABLE_COLUMNS + columns
    both = tl.arange(0, 2 * HALF_TILE)[None, :]
    is_rotated = (rows < count) & (both < 2 * HALF)
    if READS_NEIGHBOURS:
        a, b = tl.split(tl.reshape(tl.load(X + both, is_rotated).to(tl.float32), [ROWS, HALF_TILE, 2]))
    else:
        a, b = _pair(X + columns, HALF, exists)
    cos_a, cos_b = _pair(Cos + at, SECOND, exists)
    sin_a, sin_b = _pair(Sin + at, SECOND, exists)
    if BACKWARD:
        sin_a, sin_b = -sin_b, -sin_a
    a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    if WRITES_NEIGHBOURS:
        tl.store(Out + both, tl.interleave(a, b), is_rotated)
    else:
        tl.store(Out + columns, a, exists)
        tl.store(Out + HALF + columns, b, exists)
    if DIM > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, REST_TILE)[None, :]
        remains = (rows < count) & (rest < DIM)
        tl.store(Out + rest, tl.load(X + rest, remains), remains)


@triton.jit
def _pair(at: tl.tensor, APART: tl.constexpr, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(at, exists).to(tl.float32), tl.load(at + APART, exists).to(tl.float32)


_launch = Launcher(rope_kernel, num_warps=4, enable_fp_fusion=True)
