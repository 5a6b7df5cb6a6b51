"""Decoding with the Triton kernels: the choice of tiles and splits, and the launches."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.decode import kernels
from ringflash.decode.memory import Shape
from ringflash.decode.step import FP8, MAX_SPLITS, Step
from ringflash.kernels import tuning
from ringflash.kernels.common.operands import tile_width
from ringflash.kernels.common.target import current_target


class Tiles(NamedTuple):
    """How the attending kernel is cut."""

    slots: int  # Keys per iteration.
    warps: int
    stages: int
    residents: int  # Programs to start per multiprocessor.


# For heads of 128 dims, by query rows per tile and bytes per cached number. Measured on an H200.
_TILES = {
    (16, 1): Tiles(16, 1, 4, 8),
    (32, 1): Tiles(128, 4, 3, 2),
    (64, 1): Tiles(64, 4, 3, 2),
    (16, 2): Tiles(128, 4, 3, 1),
    (32, 2): Tiles(64, 4, 3, 2),
    (64, 2): Tiles(64, 4, 3, 2),
    (16, 4): Tiles(32, 4, 2, 2),
}
# Where scaling those to another head size is much slower: by that size, then as above.
_OTHER_TILES = {(64, 16, 1): Tiles(64, 1, 3, 8), (256, 16, 1): Tiles(32, 2, 3, 4)}
_PAGED_TILES = _OTHER_TILES | {(64, 16, 2): Tiles(128, 2, 2, 4)}
_LEAST_TILES = 2  # in a split
_MERGED_AT_ONCE = 4096  # partial sums in a program of the merging kernel


def key_of(q: Tensor, keys: Tensor, values: Tensor) -> str:
    bits = 32 if q.dtype == torch.float32 else 8 * keys.itemsize
    return f"decode {bits}-bit {_width(q, values)}, {_row_tile(q, values)} rows"


def built_in(q: Tensor, keys: Tensor, values: Tensor, paged: bool = False) -> Tiles:
    width, kind = _width(q, values), (_row_tile(q, values), 4 if q.dtype == torch.float32 else keys.itemsize)
    if other := (_PAGED_TILES if paged else _OTHER_TILES).get((width, *kind)):
        return other
    tiles = _TILES[kind]
    shrink = (2 if width > 128 else 1) * (2 if current_target().shared_bytes < 160 * 1024 else 1)
    if len(q) * values.shape[2] > 2 * current_target().processors and kind[1] == 2:
        # Many short programs: several small ones then share a multiprocessor.
        tiles = Tiles(64, 2, 2, 4) if kind[0] == 16 else tiles._replace(stages=2)
    return tiles._replace(slots=max(16, tiles.slots * (2 if width <= 64 else 1) // shrink))


def run(step: Step) -> tuple[Tensor, Tensor]:
    """Append the new tokens, and return the output and the log-sum-exp."""
    with torch.cuda.device_of(step.q):
        tuned = tuning.choice(key_of(*step[:3]), step.q.device)
        tiles = Tiles(*tuned) if tuned else built_in(*step[:3], paged=step.table is not None)
        shape = _shape(step, tiles)
        programs = len(step.q) * step.keys.shape[2] * _ceil_div(_rows(step.q, step.values), shape.row_tile)
        most = step.splits or _filling_splits(programs, current_target().processors * tiles.residents)
        splits = step.splits or max(1, min(most, _longest(step) // (_LEAST_TILES * tiles.slots)))
        out, lse = step.empty_results()
        parts = (lse, lse) if splits == 1 else tuple(lse.new_empty(x.numel() * splits) for x in (out, lse))
        _attend(step, shape, tiles, (programs, splits), (out, lse, *parts))
        if splits > 1:
            _merge(shape, splits, most, (*parts, out, lse))
    return out, lse


def _attend(
    step: Step, shape: Shape, tiles: Tiles, grid: tuple[int, int], results: tuple[Tensor, ...]
) -> None:
    # Page numbers are fetched as far ahead of the keys as the keys are of their use.
    stages = 2 * tiles.stages - 1 if shape.page else tiles.stages
    kernels.attend[grid](
        _strided(step.q), _strided(step.keys), _strided(step.values), _strided(_in_pairs(step.values)),
        _strided(step.key_scale), _strided(step.value_scale),
        _pair(step.new_keys, step.new_values), _pair(step.cos, step.sin),
        step.table, *((0, 0) if step.table is None else step.table.stride()),
        _strided(step.lengths), _strided(step.starts), _pair(step.query_positions, step.key_positions),
        step.length, step.added, step.q.shape[1], step.keys.shape[2], step.capacity, len(step.keys),
        0 if step.cos is None else len(step.cos),
        step.before, step.after, int(step.consecutive),
        step.scale, step.softcap, _strided(step.slopes), _strided(step.sinks),
        *results, shape, num_warps=tiles.warps, num_stages=stages, **_options(shape),
    )  # fmt: skip


def _merge(shape: Shape, splits: int, most: int, results: tuple[Tensor, ...]) -> None:
    batch, heads, queries = results[-1].shape
    split_tile = tile_width(most)  # Not of `splits`: a new length must not compile a new kernel.
    dim_tile = min(shape.value_tile, max(8, _MERGED_AT_ONCE // split_tile))
    kernels.merge[batch * heads * queries, _ceil_div(shape.value_dim, dim_tile)](
        *results, splits, queries, heads, shape.value_dim, split_tile, dim_tile, shape.chained,
        num_warps=1 if split_tile * dim_tile < _MERGED_AT_ONCE else 4, **_options(shape),
    )  # fmt: skip


def _options(shape: Shape) -> dict[str, bool]:
    return {"enable_fp_fusion": True, **({"launch_pdl": True} if shape.chained else {})}


def _shape(step: Step, tiles: Tiles) -> Shape:
    _, slots, key_heads, value_dim = step.values.shape
    return Shape(
        group=step.q.shape[2] // key_heads,
        key_dim=step.q.shape[3],
        value_dim=value_dim,
        page=0 if step.table is None or step.table.shape[1] == 1 else slots,
        rotary_dim=0 if step.cos is None else 2 * step.cos.shape[1],
        interleaved=step.interleaved,
        row_tile=_row_tile(step.q, step.values),
        slot_tile=tiles.slots,
        key_tile=tile_width(step.q.shape[3]),
        value_tile=tile_width(value_dim),
        chained=current_target().capability >= 90,
    )


def _rows(q: Tensor, values: Tensor) -> int:
    """The query vectors that share a key head."""
    return q.shape[1] * q.shape[2] // values.shape[2]


def _width(q: Tensor, values: Tensor) -> int:
    return tile_width(max(q.shape[3], values.shape[3]))


def _row_tile(q: Tensor, values: Tensor) -> int:
    most = 16 if q.dtype == torch.float32 else 64 if _width(q, values) <= 128 else 32
    return min(tile_width(_rows(q, values)), most)


def _longest(step: Step) -> int:
    """The most slots that a row reads, as far as the host knows."""
    filled = step.capacity if step.lengths is not None else step.length + step.added
    return min(filled, step.before + step.after + step.q.shape[1])


@functools.lru_cache(maxsize=1024)
def _filling_splits(programs: int, room: int) -> int:
    """The fewest splits that leave the GPU nearly full in every wave of programs."""

    def fill(splits: int) -> float:
        return programs * splits / (_ceil_div(programs * splits, room) * room)

    if (one_wave := min(room // programs, MAX_SPLITS)) and fill(one_wave) >= 0.7:
        return one_wave
    return next((splits for splits in range(1, MAX_SPLITS) if fill(splits) >= 0.85), MAX_SPLITS)


def _in_pairs(values: Tensor) -> Tensor | None:
    """FP8 values as 16-bit words, where their layout allows: the GPU can transpose those as it loads them."""
    if values.dtype != FP8 or values.stride(3) != 1 or values.shape[3] <= 16:
        return None
    sizes = (*values.stride()[:3], values.shape[3], values.storage_offset())
    return None if any(size % 2 for size in sizes) else values.view(torch.int16)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _strided(tensor: Tensor | None) -> tuple[Tensor, tuple[int, ...]] | None:
    return None if tensor is None else (tensor, tensor.stride())


def _pair(first: Tensor | None, second: Tensor | None) -> tuple[object, object] | None:
    return None if first is None else (_strided(first), _strided(second))
