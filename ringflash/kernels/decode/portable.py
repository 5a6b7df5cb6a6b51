"""Decoding with the Triton kernels: the choice of tiles and splits, and the launches."""

import functools
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ringflash.kernels.decode import kernels
from ringflash.kernels.decode.step import FP8, MAX_SPLITS, Step

MAX_DIM = 256


class Tiles(NamedTuple):
    """How the attending kernel is cut, for heads of 128 dims."""

    slots: int  # Keys per iteration.
    warps: int
    stages: int
    residents: int  # Programs to start per multiprocessor.


# By query rows per tile, and bytes per cached number.
TILES = {
    (16, 1): Tiles(128, 4, 3, 2),
    (32, 1): Tiles(128, 4, 3, 2),
    (64, 1): Tiles(64, 4, 3, 2),
    (16, 2): Tiles(64, 4, 3, 2),
    (32, 2): Tiles(64, 4, 3, 2),
    (64, 2): Tiles(64, 4, 3, 2),
    (16, 4): Tiles(32, 4, 2, 2),
}


class Gpu(NamedTuple):
    """What the choice of tiles depends on."""

    processors: int
    shared_memory: int
    chains: bool  # Whether a kernel can be launched while the one before it ends.
    has_fp8: bool


@functools.cache
def describe(device: torch.device) -> Gpu:
    """The properties of a device. Triton's interpreter stands for a small one."""
    if device.type != "cuda":
        return Gpu(processors=2, shared_memory=99 * 1024, chains=False, has_fp8=True)
    gpu = torch.cuda.get_device_properties(device)
    nvidia = (gpu.major, gpu.minor) if torch.version.hip is None else (0, 0)
    shared = getattr(gpu, "shared_memory_per_block_optin", 64 * 1024)
    return Gpu(gpu.multi_processor_count, shared, nvidia >= (9, 0), nvidia >= (8, 9))


def objection(step: Step) -> str | None:
    """Why these kernels cannot run the step, if they cannot."""
    q = step.q
    if not q.is_cuda and not triton.knobs.runtime.interpret:
        return f"the tensors are on {q.device}, where it needs TRITON_INTERPRET=1"
    if q.dtype == torch.bfloat16 and triton.knobs.runtime.interpret:
        return "Triton's interpreter cannot compute in bfloat16"
    if (dim := max(q.shape[3], step.values.shape[3])) > MAX_DIM:
        return f"heads of {dim} dims are larger than its limit of {MAX_DIM}"
    if step.keys.dtype == FP8 and not describe(q.device).has_fp8:
        return "this GPU has no FP8"
    return None


def _tile(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _choose(step: Step, gpu: Gpu) -> tuple[kernels.Shape, Tiles]:
    _, queries, heads, key_dim = step.q.shape
    _, slots, key_heads, value_dim = step.values.shape
    group, key_tile, value_tile = heads // key_heads, _tile(key_dim), _tile(value_dim)
    width = max(key_tile, value_tile)
    if step.q.dtype == torch.float32:
        rows, size = 16, 4
    else:
        rows, size = min(_tile(queries * group), 64 if width <= 128 else 32), step.keys.itemsize
    tiles = TILES[rows, size]
    shrink = (2 if width > 128 else 1) * (2 if gpu.shared_memory < 160 * 1024 else 1)
    shape = kernels.Shape(
        group=group,
        key_dim=key_dim,
        value_dim=value_dim,
        page=0 if step.table is None or step.table.shape[1] == 1 else slots,
        rotary_dim=0 if step.cos is None else 2 * step.cos.shape[1],
        interleaved=step.interleaved,
        row_tile=rows,
        slot_tile=max(16, tiles.slots * (2 if width <= 64 else 1) // shrink),
        key_tile=key_tile,
        value_tile=value_tile,
        chained=gpu.chains,
    )
    return shape, tiles


@functools.lru_cache(maxsize=1024)
def _filling_splits(programs: int, room: int) -> int:
    """The fewest splits that leave the GPU nearly full in every wave of programs."""

    def fill(splits: int) -> float:
        return programs * splits / (_ceil_div(programs * splits, room) * room)

    if (one_wave := min(room // programs, MAX_SPLITS)) and fill(one_wave) >= 0.7:
        return one_wave
    return next((splits for splits in range(1, MAX_SPLITS) if fill(splits) >= 0.85), MAX_SPLITS)


def _strided(tensor: Tensor | None) -> tuple[Tensor, tuple[int, ...]] | None:
    return None if tensor is None else (tensor, tensor.stride())


def _pair(first: Tensor | None, second: Tensor | None) -> tuple[object, object] | None:
    return None if first is None else (_strided(first), _strided(second))


PAIRS = True


def _in_pairs(values: Tensor) -> Tensor | None:
    """FP8 values as 16-bit words, where their layout allows: the GPU can transpose those as it loads them."""
    *outer, inner = values.stride()
    sizes = (*outer, values.shape[3], values.storage_offset())
    if (
        not PAIRS
        or values.dtype != FP8
        or inner != 1
        or values.shape[3] <= 16
        or any(size % 2 for size in sizes)
    ):
        return None
    return values.view(torch.int16)


def run(step: Step) -> tuple[Tensor, Tensor]:
    """Append the new tokens, and return the output and the log-sum-exp."""
    with torch.cuda.device_of(step.q):
        return _launch(step, describe(step.q.device))


def _launch(step: Step, gpu: Gpu) -> tuple[Tensor, Tensor]:
    shape, tiles = _choose(step, gpu)
    batch, queries, heads, _ = step.q.shape
    key_heads, table = step.keys.shape[2], step.table
    programs = batch * key_heads * _ceil_div(queries * shape.group, shape.row_tile)
    most = step.splits or _filling_splits(programs, gpu.processors * tiles.residents)
    longest = step.capacity if step.lengths is not None else step.length + step.added
    longest = min(longest, step.before + step.after + queries) if step.before < longest else longest
    splits = step.splits or max(1, min(most, longest // (2 * shape.slot_tile)))

    out, lse = step.empty_results()
    split_out = split_lse = lse
    if splits > 1:
        split_out, split_lse = lse.new_empty(out.numel() * splits), lse.new_empty(lse.numel() * splits)
    # Page numbers are fetched as far ahead of the keys as the keys are of their use.
    stages = 2 * tiles.stages - 1 if shape.page else tiles.stages
    chaining = {"launch_pdl": True} if gpu.chains else {}
    kernels.attend[programs, splits](
        _strided(step.q), _strided(step.keys), _strided(step.values), _strided(_in_pairs(step.values)),
        _strided(step.key_scale), _strided(step.value_scale),
        _pair(step.new_keys, step.new_values), _pair(step.cos, step.sin),
        table, *((0, 0) if table is None else table.stride()),
        _strided(step.lengths), _strided(step.starts),
        _pair(step.query_positions, step.key_positions),
        step.length, step.added, queries, key_heads, step.capacity, step.keys.shape[0],
        0 if step.cos is None else step.cos.shape[0],
        step.before, step.after, int(step.consecutive),
        step.scale, step.softcap, _strided(step.slopes), _strided(step.sinks),
        out, lse, split_out, split_lse, shape,
        num_warps=tiles.warps, num_stages=stages, **chaining,
    )  # fmt: skip
    if splits > 1:
        split_tile = _tile(most)  # Not of `splits`: a new length must not compile a new kernel.
        dim_tile = min(shape.value_tile, max(8, 4096 // split_tile))
        kernels.merge[lse.numel(), _ceil_div(shape.value_dim, dim_tile)](
            split_out, split_lse, out, lse, splits, queries, heads,
            shape.value_dim, split_tile, dim_tile, gpu.chains, **chaining,
        )  # fmt: skip
    return out, lse
