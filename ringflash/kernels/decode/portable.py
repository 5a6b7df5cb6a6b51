"""Decoding with the Triton kernels: the choice of tiles and splits, and the launches."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.kernels import tuning
from ringflash.kernels.common.operands import tile_width
from ringflash.kernels.common.target import current_target
from ringflash.kernels.decode import kernels
from ringflash.kernels.decode.contract import FP8, MAX_SPLITS, DecodeArgs
from ringflash.kernels.decode.kv_cache import KernelConfig


class Tiles(NamedTuple):
    """The tuned parameters of `kernels.attend`."""

    slots: int  # Keys per iteration.
    warps: int
    stages: int
    programs_per_sm: int  # Programs to start per multiprocessor.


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
# Head sizes for which scaling those tiles is much slower. The key starts with the head size.
_OTHER_TILES = {(64, 16, 1): Tiles(64, 1, 3, 8), (256, 16, 1): Tiles(32, 2, 3, 4)}
_PAGED_TILES = _OTHER_TILES | {(64, 16, 2): Tiles(128, 2, 2, 4)}
_LEAST_TILES = 2  # The fewest tiles that a split is worth making for.
_MERGED_AT_ONCE = 4096  # partial sums in a program of the merging kernel


def key_of(q: Tensor, keys: Tensor, values: Tensor) -> str:
    bits = 32 if q.dtype == torch.float32 else 8 * keys.itemsize
    return f"decode {bits}-bit {_width(q, values)}, {_row_tile(q, values)} rows"


def built_in(q: Tensor, keys: Tensor, values: Tensor, paged: bool = False) -> Tiles:
    width, kind = _width(q, values), (_row_tile(q, values), 4 if q.dtype == torch.float32 else keys.itemsize)
    if other := (_PAGED_TILES if paged else _OTHER_TILES).get((width, *kind)):
        return other
    tiles = _TILES[kind]
    if len(q) * values.shape[2] > 2 * current_target().processors and kind[1] == 2:
        # Many short programs: several small ones then share a multiprocessor.
        tiles = Tiles(64, 2, 2, 4) if kind[0] == 16 else tiles._replace(stages=2)
    return tiles._replace(slots=max(16, tiles.slots * 128 // max(width, 64)))


def run(args: DecodeArgs) -> tuple[Tensor, Tensor]:
    """Append the new tokens, and return the output and the log-sum-exp."""
    with torch.cuda.device_of(args.q):
        tuned = tuning.choice(key_of(*args[:3]), args.q.device)
        tiles = Tiles(*tuned) if tuned else built_in(*args[:3], paged=args.table is not None)
        tiles = _fitting(tiles, *args[:3])
        config = _config(args, tiles)
        programs = len(args.q) * args.keys.shape[2] * _ceil_div(_rows(args.q, args.values), config.row_tile)
        most = args.splits or _filling_splits(programs, current_target().processors * tiles.programs_per_sm)
        splits = args.splits or max(1, min(most, _longest(args) // (_LEAST_TILES * tiles.slots)))
        out, lse = args.empty_results()
        parts = (lse, lse) if splits == 1 else tuple(lse.new_empty(x.numel() * splits) for x in (out, lse))
        _attend(args, config, tiles, (programs, splits), (out, lse, *parts))
        if splits > 1:
            _merge(config, splits, most, (*parts, out, lse))
    return out, lse


def _fitting(tiles: Tiles, q: Tensor, keys: Tensor, values: Tensor) -> Tiles:
    """`tiles`, or smaller ones whose stages of keys and values fit in shared memory beside the queries."""
    width = _width(q, values)
    room = current_target().shared_bytes - _row_tile(q, values) * width * q.itemsize - 2048
    while tiles.stages * tiles.slots * 2 * width * keys.itemsize > room and tiles.stages * tiles.slots > 16:
        smaller = {"slots": tiles.slots // 2} if tiles.slots > 16 else {"stages": tiles.stages - 1}
        tiles = tiles._replace(**smaller)
    return tiles


def _attend(
    args: DecodeArgs, config: KernelConfig, tiles: Tiles, grid: tuple[int, int], results: tuple[Tensor, ...]
) -> None:
    # Paging adds a dependent load, so the pipeline needs about twice the stages.
    stages = 2 * tiles.stages - 1 if config.page else tiles.stages
    kernels.attend[grid](
        _strided(args.q), _strided(args.keys), _strided(args.values), _strided(_in_pairs(args.values)),
        _strided(args.key_scale), _strided(args.value_scale),
        _pair(args.new_keys, args.new_values), _pair(args.cos, args.sin),
        args.table, *((0, 0) if args.table is None else args.table.stride()),
        _strided(args.lengths), _strided(args.starts), _pair(args.query_positions, args.key_positions),
        args.length, args.n_new, args.q.shape[1], args.keys.shape[2], args.capacity, len(args.keys),
        0 if args.cos is None else len(args.cos),
        args.before, args.after, int(args.consecutive),
        args.scale, args.softcap, _strided(args.slopes), _strided(args.sinks),
        *results, config, num_warps=tiles.warps, num_stages=stages, **_options(config),
    )  # fmt: skip


def _merge(config: KernelConfig, splits: int, most: int, results: tuple[Tensor, ...]) -> None:
    batch, heads, queries = results[-1].shape
    split_tile = tile_width(most)  # Using `splits` would compile a kernel for each new length.
    dim_tile = min(config.value_tile, max(8, _MERGED_AT_ONCE // split_tile))
    kernels.merge[batch * heads * queries, _ceil_div(config.value_dim, dim_tile)](
        *results, splits, queries, heads, config.value_dim, split_tile, dim_tile, config.pdl,
        num_warps=1 if split_tile * dim_tile < _MERGED_AT_ONCE else 4, **_options(config),
    )  # fmt: skip


def _options(config: KernelConfig) -> dict[str, bool]:
    return {"enable_fp_fusion": True, **({"launch_pdl": True} if config.pdl else {})}


def _config(args: DecodeArgs, tiles: Tiles) -> KernelConfig:
    _, slots, key_heads, value_dim = args.values.shape
    return KernelConfig(
        group=args.q.shape[2] // key_heads,
        key_dim=args.q.shape[3],
        value_dim=value_dim,
        page=0 if args.table is None or args.table.shape[1] == 1 else slots,
        rotary_dim=0 if args.cos is None else 2 * args.cos.shape[1],
        interleaved=args.interleaved,
        row_tile=_row_tile(args.q, args.values),
        slot_tile=tiles.slots,
        key_tile=tile_width(args.q.shape[3]),
        value_tile=tile_width(value_dim),
        pdl=current_target().capability >= 90,
    )


def _rows(q: Tensor, values: Tensor) -> int:
    """The number of query vectors that share a KV head."""
    return q.shape[1] * q.shape[2] // values.shape[2]


def _width(q: Tensor, values: Tensor) -> int:
    return tile_width(max(q.shape[3], values.shape[3]))


def _row_tile(q: Tensor, values: Tensor) -> int:
    most = 16 if q.dtype == torch.float32 else min(8192 // _width(q, values), 64)
    return min(tile_width(_rows(q, values)), most)


def _longest(args: DecodeArgs) -> int:
    """The most slots that a row reads, as far as the host knows."""
    filled = args.capacity if args.lengths is not None else args.length + args.n_new
    return min(filled, args.before + args.after + args.q.shape[1])


@functools.lru_cache(maxsize=1024)
def _filling_splits(programs: int, room: int) -> int:
    """The fewest splits that leave the GPU nearly full in every wave of programs."""

    def fill(splits: int) -> float:
        return programs * splits / (_ceil_div(programs * splits, room) * room)

    one_wave = min(room // programs, MAX_SPLITS)
    if one_wave and fill(one_wave) >= 0.7:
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
