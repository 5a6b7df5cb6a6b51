"""The order of a launch's tasks. A task is one tile of tokens, in one set of query heads.

Tiles come in the mask's `TileOrder`, longest first, for one wave of sets after another. A small wave keeps
its operands in the L2 cache, but too small a one leaves the GPU idle while its last long task runs.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ringflash.kernels.common.target import current_target
from ringflash.kernels.common.tile_ranges import LARGEST_TILE, WorkTile, in_waves
from ringflash.kernels.contract import Keys
from ringflash.masks.tile_order import TILE

MOST_TASKS = gl.constexpr(31)  # of a forward program, which has one overflow bit for each
# The tiles that a forward program computes before it makes room for other kernels. One takes about 1.5 us.
_LIFETIME, _LIFETIME_BESIDE_TRANSFERS = 512, 128
_FORWARD_WAVE, _BACKWARD_WAVE = 2, 2  # tiles of keys in a wave, for each multiprocessor
_ITERATIONS, _LEAST_PROGRAMS = 128, 4  # to which a backward program takes more heads; for each multiprocessor


class Schedule(NamedTuple):
    order: Tensor | None  # None for the order of the tokens
    entries: int  # a set's tasks
    sets: int  # Their heads span the batch, unless its rows have masks of their own.
    sets_per_wave: int


def forward_schedule(q: Tensor, keys: Keys, all_tiles: bool, is_last: bool) -> tuple[Schedule, int, int]:
    """The schedule, the number of programs, and the most tasks that one takes."""
    (batch, _, heads, _), (_, n_keys, kv_heads, _) = q.shape, keys.k.shape
    order, processors = keys.mask.query_order, current_target().processors
    entries, sets = (
        order.tiles.shape[0] if all_tiles else order.busy,
        batch * heads // keys.mask.by_query.shape[0],
    )
    kv_heads_per_wave = max(round(_FORWARD_WAVE * processors * TILE / n_keys), 1)
    schedule = Schedule(order.tiles, entries, sets, min(kv_heads_per_wave * heads // kv_heads, sets))
    lifetime = _LIFETIME if is_last else _LIFETIME_BESIDE_TRANSFERS
    tasks = min(int(lifetime / (order.mean_length / TILE + 1)) + 1, MOST_TASKS.value)
    return schedule, min(entries * sets // tasks + processors, entries * sets), tasks


def backward_schedule(q: Tensor, keys: Keys, tile: int, deterministic: bool) -> tuple[Schedule, int]:
    """The schedule and the heads of a set. If deterministic, one task sums all of a tile's dK and dV."""
    (batch, _, heads, _), order, processors = q.shape, keys.mask.key_order, current_target().processors
    group, all_heads = heads // keys.k.shape[2], batch * heads // keys.mask.by_key.shape[0]
    entries = (order.tiles.shape[0] if deterministic else order.busy) * (TILE // tile)
    # Heads share one prologue and epilogue. More than two long ones would crowd the L2 cache.
    most = max(int(_ITERATIONS / (order.mean_length / 64 + 1)), 2)
    most = min(most, group, entries * all_heads // (_LEAST_PROGRAMS * processors))
    size = group if deterministic else next((n for n in range(most, 1, -1) if group % n == 0), 1)
    sets_per_wave = max(round(_BACKWARD_WAVE * processors / max(entries, 1)), 1)
    return Schedule(None if deterministic else order.tiles, entries, all_heads // size, sets_per_wave), size


@gluon.jit
def task_of(
    index: gl.tensor,
    schedule: Schedule,
    tokens: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    heads_per_set: gl.tensor,
    TILE: gl.constexpr,
) -> WorkTile:
    """If TILE is half of the order's, the last half may lie past the end."""
    PARTS: gl.constexpr = LARGEST_TILE // TILE
    head_set, rank = in_waves(index, schedule.entries, schedule.sets, schedule.sets_per_wave)
    entry = rank // PARTS if schedule.order is None else gl.load(schedule.order + rank // PARTS)
    tiles, batch_head = (tokens + LARGEST_TILE - 1) // LARGEST_TILE, head_set * heads_per_set
    head, first = batch_head % heads, entry % tiles * LARGEST_TILE + rank % PARTS * TILE
    return WorkTile(batch_head // heads + entry // tiles, head, head // group, first)
