"""Tile sizes, and loading tiles."""

import functools
from typing import Any, Literal, NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ringflash.kernels import tuning
from ringflash.kernels.common import tile_lists
from ringflash.kernels.common.operands import aligned, tile_width
from ringflash.kernels.common.target import current_target
from ringflash.kernels.common.tile_ranges import TileRange
from ringflash.kernels.contract import TILE_KEYS, TILE_QUERIES

Kernel = Literal["forward", "dq", "dkdv"]


class Tiles(NamedTuple):
    resident: int  # tokens that a program holds throughout: queries, or keys in "dkdv"
    streamed: int  # tokens of the other kind that it loads in each iteration
    warps: int
    stages: int

    def options(self, kernel: Kernel) -> dict[str, Any]:
        """BLOCK_M counts queries, and BLOCK_N keys."""
        m, n = (self.streamed, self.resident) if kernel == "dkdv" else (self.resident, self.streamed)
        sizes = {"BLOCK_M": m, "BLOCK_N": n}
        return {**sizes, "num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}

    def for_sampling(self, kernel: Kernel) -> "Tiles":
        """These tiles, cut down so that each lies within one that is sampled."""
        most = (TILE_KEYS, TILE_QUERIES) if kernel == "dkdv" else (TILE_QUERIES, TILE_KEYS)
        warps = min(self.warps, 4) if self.resident > most[0] else self.warps
        return Tiles(min(self.resident, most[0]), min(self.streamed, most[1]), warps, self.stages)


# For 16-bit heads, by their size. Registers set these limits; shared memory may lower them.
_LARGEST: dict[Kernel, dict[int, Tiles]] = {
    "forward": {
        64: Tiles(128, 64, 4, 3),
        128: Tiles(128, 128, 8, 3),
        256: Tiles(128, 64, 8, 2),
        512: Tiles(64, 32, 8, 2),
    },
    "dq": {
        64: Tiles(128, 64, 8, 3),
        128: Tiles(128, 64, 8, 3),
        256: Tiles(128, 32, 8, 2),
        512: Tiles(64, 16, 8, 2),
    },
    "dkdv": {
        64: Tiles(128, 64, 8, 3),
        128: Tiles(128, 64, 8, 3),
        256: Tiles(64, 32, 8, 2),
        512: Tiles(64, 16, 8, 2),
    },
}
_FLOAT32 = Tiles(32, 32, 4, 1)  # exact fp32 matmuls bypass the tensor cores, and need many registers
ACCUMULATORS: dict[Kernel, int] = {"forward": 1, "dq": 1, "dkdv": 2}  # fp32 tiles in a program


def tiles_for(kernel: Kernel, q: Tensor, v: Tensor) -> Tiles:
    tuned = tuning.choice(key_of(kernel, q, v), q.device)
    return fitting(kernel, Tiles(*tuned), q, v) if tuned else built_in(kernel, q, v)


def key_of(kernel: Kernel, q: Tensor, v: Tensor) -> str:
    return f"{kernel} {8 * q.element_size()}-bit {_width(q, v)}"


def built_in(kernel: Kernel, q: Tensor, v: Tensor) -> Tiles:
    return fitting(kernel, _FLOAT32 if q.element_size() == 4 else _LARGEST[kernel][_width(q, v)], q, v)


def fitting(kernel: Kernel, tiles: Tiles, q: Tensor, v: Tensor) -> Tiles:
    """`tiles`, or smaller ones that fit the GPU's shared memory."""
    return _fitting(kernel, tiles, _width(q, v) * q.element_size(), current_target().shared_bytes)


def _width(q: Tensor, v: Tensor) -> int:
    return tile_width(max(q.shape[3], v.shape[3]), 64)


@functools.cache
def _fitting(kernel: Kernel, tiles: Tiles, row_bytes: int, shared_bytes: int) -> Tiles:
    kept = 1 if kernel == "forward" else 2
    while (kept * tiles.resident + 2 * tiles.stages * tiles.streamed) * row_bytes + 2048 > shared_bytes:
        if tiles.streamed > 32 and 2 * tiles.streamed >= tiles.resident:
            tiles = tiles._replace(streamed=tiles.streamed // 2)
        elif tiles.stages > 2:
            tiles = tiles._replace(stages=2)
        elif tiles.resident > tiles.streamed:
            tiles = tiles._replace(resident=tiles.resident // 2, warps=4)
        elif tiles.streamed > 16:
            tiles = tiles._replace(streamed=16)
        else:
            return tiles._replace(stages=1)
    return tiles


class Strided(NamedTuple):
    """A (batch, tokens, heads, dim) tensor whose rows are contiguous."""

    base: Any
    batch: Any
    head: Any
    token: Any


Source: TypeAlias = Any  # a Strided or a TensorDescriptor; quoted in kernels, whose annotations Triton reads


def strided(x: Tensor) -> Strided:
    base, _, strides = aligned(x)
    return Strided(base, *strides[:3])


def source(x: Tensor, rows: int) -> Source:
    """Wrap `x` as an argument for `load_tile`, which uses TMA if the GPU has it."""
    if current_target().capability < 90 or x.element_size() == 4:
        return strided(x)
    base, shape, strides = aligned(x)
    return TensorDescriptor(base, list(shape), list(strides), [1, 1, rows, tile_width(x.shape[3])])


@triton.constexpr_function
def width(dim: int) -> int:
    """The same as `tile_width`, for use inside a kernel."""
    return max(1 << (dim - 1).bit_length(), 16)


@triton.jit
def load_tile(
    x: "Source",
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """ROWS tokens of one head, with zeros past the last token and past DIM."""
    if isinstance(x, tl.tensor_descriptor):
        tile = x.load([batch, head, first, 0]).reshape(ROWS, width(DIM))
    else:
        rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, width(DIM))[None, :]
        base = (
            x.base + batch.to(tl.int64) * x.batch + head.to(tl.int64) * x.head + first.to(tl.int64) * x.token
        )
        tile = tl.load(base + (rows * x.token + dims), (rows < tokens - first) & (dims < DIM), 0.0)
    return tile


@triton.jit
def dense_tile(
    batch: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    JOINT_WIDTH: tl.constexpr = 0,
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets into a contiguous (batch, tokens, heads, JOINT_WIDTH or DIM), and which are in bounds."""
    dims = tl.arange(0, width(DIM))[None, :]
    rows = (batch.to(tl.int64) * tokens + token[:, None]) * heads + head
    return rows * (JOINT_WIDTH if JOINT_WIDTH else DIM) + dims, (token[:, None] < tokens) & (dims < DIM)


@triton.jit
def tile_count(tile_range: TileRange, MASKED: tl.constexpr, own_list: "tl.tensor | None" = None) -> tl.tensor:
    """A range runs as two loops: one over the tiles that need masking, and one over the rest.

    The list of a sampled backward pass runs in the first alone.
    """
    if own_list is None:
        full = tile_range.full_to - tile_range.full_from
        count = tile_range.count - full if MASKED else full
    else:
        count = tl.load(own_list) if MASKED else 0
    return count


@triton.jit
def nth_tile(
    tile_range: TileRange,
    n: tl.tensor,
    MASKED: tl.constexpr,
    TILE: tl.constexpr,
    own_list: "tl.tensor | None" = None,
) -> tuple[tl.tensor, tl.tensor]:
    """The first token of a loop's n-th tile, and the level of that tile."""
    level = 0.0
    if own_list is not None:
        tile, level = tile_lists.entry_of(own_list, n)
    elif MASKED:
        tile = n + tl.where(n < tile_range.full_from, 0, tile_range.full_to - tile_range.full_from)
    else:
        tile = n + tile_range.full_from
    return tile_range.start + tile * TILE, level


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """total + a @ b, in b's dtype. fp32 stays fp32: Triton would round it to TF32."""
    if b.dtype == tl.float32 and total is not None:
        # Summing each tile by itself rounds less. Written with a plus, Triton would fuse it into the dot.
        total -= tl.dot(-a, b, input_precision="ieee")
    else:
        total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
    return total
