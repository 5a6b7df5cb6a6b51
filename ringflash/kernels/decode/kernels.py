"""The Triton kernels of decoding: attend to a share of one key head's cache, then merge the shares.

The query heads that share a key head, times the few new tokens, are the rows of one tile, so each
key is read once. Tensors arrive as `(pointer, strides)` pairs, and an option left out as None.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ringflash.kernels.decode import step

LOG2E = tl.constexpr(1.4426950408889634)
FP8_MAX = tl.constexpr(step.FP8_MAX)
UNBOUNDED = tl.constexpr(step.UNBOUNDED)


class Shape(NamedTuple):
    """What a kernel is compiled for. The `_tile` sizes are powers of two."""

    group: int  # Query heads per key head.
    key_dim: int
    value_dim: int
    page: int  # Slots per page; 0 where a row's slots are all in one.
    rotary_dim: int
    interleaved: bool
    row_tile: int
    slot_tile: int
    key_tile: int
    value_tile: int
    chained: bool  # Whether the launch may begin before the kernel ahead of it has ended.


class Row(NamedTuple):
    """Where one program finds its row of the batch."""

    batch: Any
    head: Any  # The key head.
    table: Any  # This row's page numbers.
    table_stride: Any
    pages: Any  # How many the cache has.
    length: Any
    positions: Any  # How many the rotary table has.


@triton.jit
def _address(tensor, batch, token, head):
    """Pointers to the start of some vectors of a (batch, tokens, heads, dim) tensor."""
    pointer, strides = tensor
    offset = batch.to(tl.int64) * strides[0] + token.to(tl.int64) * strides[1]
    return pointer + (offset + head.to(tl.int64) * strides[2])


@triton.jit
def _vectors(tensor, batch, token, head, dims):
    return _address(tensor, batch, token, head)[:, None] + dims[None, :].to(tl.int64) * tensor[1][3]


@triton.jit
def _item(tensor, index):
    return tl.load(tensor[0] + index * tensor[1][0])


@triton.jit
def _items(tensor, batch, index, mask):
    pointer, strides = tensor
    return tl.load(pointer + batch * strides[0] + index.to(tl.int64) * strides[1], mask, other=0)


@triton.jit
def _locate(row, slots, wanted, S: tl.constexpr):
    """Each slot's page and its place there, always inside the cache, and whether it is wanted and exists."""
    page, place = row.batch, slots
    if row.table is not None:
        if S.page == 0:
            page = tl.load(row.table)
        else:
            slots = slots.to(tl.uint32)  # Halves the cost of dividing.
            page = tl.load(row.table + (slots // S.page).to(tl.int64) * row.table_stride, wanted)
            place = slots % S.page
        wanted &= (page >= 0) & (page < row.pages)
        page = tl.minimum(page.to(tl.uint32), (row.pages - 1).to(tl.uint32))
    return page, place, wanted


@triton.jit
def _load_rotated(tensor, row, token, head, real, rotary, position, S: tl.constexpr):
    """Queries or new keys, each turned to its position if there is a rotary table."""
    dims = tl.arange(0, S.key_tile)
    mask = real[:, None] & (dims < S.key_dim)[None, :]
    x = tl.load(_vectors(tensor, row.batch, token, head, dims), mask, other=0.0)
    if rotary is not None:
        half: tl.constexpr = S.rotary_dim // 2
        if S.interleaved:
            partner, angle, leads = dims ^ 1, dims // 2, dims % 2 == 0
        else:
            leads = dims < half
            partner, angle = tl.where(leads, dims + half, dims - half), dims % half
        known = real & (position >= 0) & (position < row.positions)
        mask = known[:, None] & (dims < S.rotary_dim)[None, :]
        y = tl.load(_vectors(tensor, row.batch, token, head, partner), mask, other=0.0)
        cos = _items(rotary[0], position.to(tl.int64)[:, None], angle[None, :], mask)
        sin = _items(rotary[1], position.to(tl.int64)[:, None], angle[None, :], mask)
        y = tl.where(leads[None, :], -y.to(tl.float32), y.to(tl.float32))
        x = tl.where(mask, (x.to(tl.float32) * cos + y * sin).to(x.dtype), x)
    return x


@triton.jit
def _store(cache, scale, row, slots, wanted, x, DIM: tl.constexpr, S: tl.constexpr):
    if scale is not None:
        x = tl.div_rn(x.to(tl.float32), _item(scale, row.head))
        x = tl.clamp(x, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    dims = tl.arange(0, x.shape[1])
    page, place, exists = _locate(row, slots, wanted, S)
    mask = exists[:, None] & (dims < DIM)[None, :]
    tl.store(_vectors(cache, page, place, row.head, dims), x.to(cache[0].dtype.element_ty), mask)


@triton.jit
def _append(keys, values, key_scale, value_scale, new, rotary, row, first, last, S: tl.constexpr):
    """Write the new tokens that belong in the slots from `first` to `last`."""
    for start in tl.range(first, last, 16, num_stages=1):
        slots = start + tl.arange(0, 16)
        token, wanted = slots - row.length, slots < last
        k = _load_rotated(new[0], row, token, row.head, wanted, rotary, slots, S)
        dims = tl.arange(0, S.value_tile)
        mask = wanted[:, None] & (dims < S.value_dim)[None, :]
        v = tl.load(_vectors(new[1], row.batch, token, row.head, dims), mask)
        _store(keys, key_scale, row, slots, wanted, k, S.key_dim, S)
        _store(values, value_scale, row, slots, wanted, v, S.value_dim, S)
    tl.debug_barrier()  # This program's other threads are about to read them.


@triton.jit
def _load_tile(cache, row, page, place, wanted, DIM: tl.constexpr, TILE: tl.constexpr):
    dims = tl.arange(0, TILE)
    mask = wanted[:, None]
    if DIM < TILE:
        mask &= (dims < DIM)[None, :]
    return tl.load(_vectors(cache, page, place, row.head, dims), mask, other=0.0)


@triton.jit
def _as_half(q):
    """`q` as fp16 times a power of two per row, which is exact whatever bf16 held.

    FP8 widens to fp16 in one instruction, and to bf16 in four.
    """
    q = q.to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(q), 1), 1e-30)
    unit = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return (q * (256.0 / unit)[:, None]).to(tl.float16), unit / 256.0


@triton.jit
def _low_byte(pairs):
    return pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True)


@triton.jit
def _weigh(p, v, acc):
    return tl.dot(p, v.to(p.dtype), acc, input_precision="ieee")


@triton.jit
def _share(first, last, split, splits, TILE: tl.constexpr):
    """One of `splits` nearly equal parts of a range of slots, cut between tiles."""
    origin = first // TILE * TILE
    size = tl.cdiv(tl.cdiv(tl.maximum(last - origin, 0), TILE), splits) * TILE
    return tl.maximum(origin + split * size, first), tl.minimum(origin + (split + 1) * size, last)


_SIZES = ["length", "added", "queries", "capacity", "pages", "rotary_positions", "table_row_stride"]


@triton.jit(do_not_specialize=[*_SIZES, "before", "after", "turn", "key_heads"])
def attend(
    q, keys, values, value_pairs, key_scale, value_scale, new, rotary,
    table, table_row_stride, table_stride, lengths, starts, positions,
    length, added, queries, key_heads, capacity, pages, rotary_positions,
    before, after, turn, scale, softcap, slopes, sinks,
    out, lse, split_out, split_lse,
    S: tl.constexpr,
):  # fmt: skip
    """One tile of query rows against one split of the keys, after writing the new ones in it."""
    row_tiles = tl.cdiv(queries * S.group, S.row_tile)
    first_row = tl.program_id(0) % row_tiles * S.row_tile
    key_head = tl.program_id(0) // row_tiles % key_heads
    batch = (tl.program_id(0) // row_tiles // key_heads).to(tl.int64)
    split, splits = tl.program_id(1), tl.num_programs(1)
    rows = first_row + tl.arange(0, S.row_tile)
    token, head = rows // S.group, key_head * S.group + rows % S.group
    real = token < queries
    if S.chained:
        gdc_wait()

    # The slots that any of these rows sees, and this program's part of them.
    if lengths is not None:
        length = tl.minimum(tl.maximum(_item(lengths, batch), -1), UNBOUNDED).to(tl.int32)
    sound = (length >= 0) & (length + added <= capacity)
    if rotary is not None:
        sound &= length + tl.maximum(added, 1 + (queries - 1) * turn) <= rotary_positions
    length, end = tl.where(sound, length, 0), tl.where(sound, length + added, 0)
    first, last = tl.zeros_like(end), end
    if starts is not None:
        first = tl.minimum(tl.maximum(_item(starts, batch), 0), end).to(tl.int32)
    if positions is None:
        position = end - queries + token
        first = tl.maximum(first, end - queries + first_row // S.group - before)
        last = tl.minimum(last, end - queries + (first_row + S.row_tile - 1) // S.group + after + 1)
    else:
        position = _items(positions[0], batch, token, real).to(tl.int32)
    first, last = _share(first, last, split, splits, S.slot_tile)

    if table is not None:
        table += batch * table_row_stride
    row = Row(batch, key_head, table, table_stride, pages, length, rotary_positions)
    x = _load_rotated(q, row, token, head, real, rotary, length + token * turn, S)
    if new is not None:
        # Each program writes what it will read, so none waits for another. The first and the last
        # also write what a mask hides from all.
        low = tl.where(split == 0, length, tl.maximum(length, tl.minimum(first, last)))
        high = tl.where(split == splits - 1, end, last)
        _append(keys, values, key_scale, value_scale, new, rotary, row, low, high, S)

    row_scale = tl.full((S.row_tile,), scale, tl.float32)
    if key_scale is not None:
        row_scale *= _item(key_scale, key_head)
        if x.dtype != tl.float32:
            x, unit = _as_half(x)
            row_scale *= unit
    row_scale *= LOG2E if softcap is None else 2 * LOG2E / softcap
    if slopes is not None:
        slope = _items(slopes, batch, head, real).to(tl.float32) * LOG2E
    m = tl.full((S.row_tile,), float("-inf"), tl.float32)
    if sinks is not None:
        m = tl.where(split == 0, _item(sinks, head).to(tl.float32) * LOG2E, m)
    total = tl.where(m == float("-inf"), 0.0, 1.0)
    width: tl.constexpr = S.value_tile if value_pairs is None else S.value_tile // 2
    acc = tl.full((S.row_tile, width), 0.0, tl.float32)
    odd_acc = acc
    missing = tl.full((S.slot_tile,), False, tl.int1)

    for tile in range(first // S.slot_tile, (last + S.slot_tile - 1) // S.slot_tile):
        slots = tile * S.slot_tile + tl.arange(0, S.slot_tile)
        wanted = (slots >= first) & (slots < last)
        page, place, exists = _locate(row, slots, wanted, S)
        k = _load_tile(keys, row, page, place, wanted, S.key_dim, S.key_tile)
        if value_pairs is None:
            v = _load_tile(values, row, page, place, wanted, S.value_dim, width)
        else:
            v = _load_tile(value_pairs, row, page, place, wanted, S.value_dim // 2, width)
        if table is not None:
            missing |= wanted & ~exists
        scores = tl.dot(x, tl.trans(k.to(x.dtype)), input_precision="ieee") * row_scale[:, None]
        if softcap is not None:
            scores = (1 - 2 / (tl.exp2(scores) + 1)) * (softcap * LOG2E)
        if positions is None:
            distance = position[:, None] - slots[None, :]
        else:
            distance = position[:, None] - _items(positions[1], batch, slots, wanted).to(tl.int32)
        if slopes is not None:
            scores -= slope[:, None] * tl.abs(distance).to(tl.float32)
        visible = wanted[None, :] & (distance <= before) & (distance >= -after)
        scores = tl.where(visible, scores, float("-inf"))

        new_m = tl.maximum(m, tl.max(scores, 1))
        shift = tl.where(new_m == float("-inf"), 0.0, new_m)
        p, decay = tl.exp2(scores - shift[:, None]), tl.exp2(m - shift)
        m, total = new_m, total * decay + tl.sum(p, 1)
        p = p.to(x.dtype)
        if value_pairs is not None:
            odd_acc = _weigh(p, _low_byte(v >> 8), odd_acc * decay[:, None])
            v = _low_byte(v)
        acc = _weigh(p, v, acc * decay[:, None])

    if value_pairs is not None:
        acc = tl.interleave(acc, odd_acc)
    if S.chained:
        gdc_launch_dependents()
    if table is not None:
        sound &= tl.max(missing.to(tl.int32)) == 0
    total = tl.where(sound, tl.where(total == 0, 1.0, total), float("nan"))
    acc /= total[:, None]
    if value_scale is not None:
        acc *= _item(value_scale, key_head)
    log_total = (m + tl.log2(total)) / LOG2E

    dims = tl.arange(0, S.value_tile)[None, :]
    mask = real[:, None] & (dims < S.value_dim)
    heads = key_heads * S.group
    vector = (batch * queries + token) * heads + head
    if splits == 1:
        tl.store(out + vector[:, None] * S.value_dim + dims, acc, mask)
        tl.store(lse + (batch * heads + head) * queries + token, log_total, real)
    else:
        vector = vector * splits + split
        tl.store(split_out + vector[:, None] * S.value_dim + dims, acc, mask)
        tl.store(split_lse + vector, log_total, real)


@triton.jit(do_not_specialize=["splits", "queries", "heads"])
def merge(
    split_out, split_lse, out, lse, splits, queries, heads,
    DIM: tl.constexpr, SPLIT_TILE: tl.constexpr, DIM_TILE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Some dims of one output vector, from all its splits in one round of loads."""
    vector = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * DIM_TILE + tl.arange(0, DIM_TILE)
    parts = vector * splits + tl.arange(0, SPLIT_TILE)
    real = tl.arange(0, SPLIT_TILE) < splits
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
    logs = tl.load(split_lse + parts, real, other=float("-inf"))
    mask = real[:, None] & (dims < DIM)[None, :]
    outs = tl.load(split_out + parts[:, None] * DIM + dims[None, :], mask, other=0.0)

    m = tl.max(logs)
    weights = tl.exp(logs - tl.where(m == float("-inf"), 0.0, m))
    total = tl.sum(weights)
    total = tl.where(total == 0, 1.0, total)
    tl.store(out + vector * DIM + dims, tl.sum(outs * weights[:, None], 0) / total, dims < DIM)
    batch, token, head = vector // heads // queries, vector // heads % queries, vector % heads
    place = (batch * heads + head) * queries + token
    tl.store(lse + place, m + tl.log(total), tl.program_id(1) == 0)
