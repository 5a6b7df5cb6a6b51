"""Decoding in plain PyTorch, for any device. It too never waits for the device."""

import math

import torch
from torch import Tensor

from ringflash.decode.step import FP8, FP8_MAX, Step

TILE_ELEMENTS = 2**24  # Of the keys or the scores held at once.


def run(step: Step) -> tuple[Tensor, Tensor]:
    """Append the new tokens, and return the output and the log-sum-exp."""
    append(step)
    with torch.autocast(step.q.device.type, enabled=False):
        return _attend(step)


def _attend(step: Step) -> tuple[Tensor, Tensor]:
    batch, queries, heads, dim = step.q.shape
    _, end, sound = extent(step)
    q = rotated_queries(step).float().unflatten(2, (step.keys.shape[2], -1))
    position = step.query_positions
    if position is None:
        position = end - queries + _arange(step, 0, queries)

    m = q.new_full((batch, heads, queries), -math.inf)
    if step.sinks is not None:
        m = torch.maximum(m, step.sinks[:, None].float())
    total = (m != -math.inf).float()
    acc = q.new_zeros(batch, heads, queries, step.values.shape[3])
    longest = step.capacity if step.lengths is not None else step.length + step.added
    tile = max(16, TILE_ELEMENTS // (max(batch, 1) * heads * max(queries, dim)))
    for start in range(0, longest, tile):
        slots = _arange(step, start, min(start + tile, longest)).expand(batch, -1)
        key_position = slots if step.key_positions is None else step.key_positions.gather(1, slots)
        distance = position[:, None, :, None] - key_position[:, None, None, :]
        wanted = (slots < end) & (slots >= (0 if step.starts is None else step.starts[:, None]))
        visible = wanted[:, None, None] & (distance <= step.before) & (distance >= -step.after)
        k, v, missing = read(step, slots, visible.any(2)[:, 0], torch.float32)
        sound = sound & ~missing.any(1, keepdim=True)

        scores = _scores(step, q, k, distance).masked_fill(~visible, -math.inf)
        new_m = torch.maximum(m, scores.amax(3))
        shift = new_m.masked_fill(new_m == -math.inf, 0)
        p, decay = (scores - shift[..., None]).exp(), (m - shift).exp()
        share = torch.einsum("bhgqk,bkhd->bhgqd", p.unflatten(1, q.shape[2:4]), v).flatten(1, 2)
        m, total, acc = new_m, total * decay + p.sum(3), acc * decay[..., None] + share

    total = total.masked_fill(total == 0, 1).masked_fill(~sound[..., None], math.nan)
    out, lse = step.empty_results()
    return out.copy_((acc / total[..., None]).transpose(1, 2)), lse.copy_(m + total.log())


def extent(step: Step) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's length before and after the step, and whether that fits. All are (batch, 1)."""
    if step.lengths is None:
        length = torch.full((len(step.q), 1), step.length, device=step.q.device)
    else:
        length = step.lengths[:, None].long()
    sound = (length >= 0) & (length <= step.room)
    return length * sound, (length + step.added) * sound, sound


def read(step: Step, slots: Tensor, wanted: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The keys and values in some slots of each row, 0 where unwanted, and which have no page."""
    page, place, exists = _locate(step, slots)

    def load(cache: Tensor, scale: Tensor | None) -> Tensor:
        x = _bits(cache)[page, place].view(cache.dtype)
        x = x if scale is None else x.float() * scale[:, None]
        return x.to(dtype).masked_fill(~(wanted & exists)[..., None, None], 0)

    return load(step.keys, step.key_scale), load(step.values, step.value_scale), wanted & ~exists


def append(step: Step) -> None:
    """Rotate and write the new keys, and write the new values."""
    if step.new_keys is None or step.new_values is None:
        return
    if not step.new_keys.numel() or step.added > step.capacity:
        return
    length, _, sound = extent(step)
    slots = length + _arange(step, 0, step.added)
    page, place, exists = _locate(step, slots)
    # Leaving out the tokens that have no place would need their number on the host. So they repeat
    # the write of one that has, or, if none has, write back what was there.
    writes = (exists & sound).flatten()
    source = torch.where(writes, _arange(step, 0, len(writes)), writes.int().argmax())
    page, place = page.flatten()[source], place.flatten()[source]
    for cache, x, scale in (
        (step.keys, _rotate(step, step.new_keys, slots), step.key_scale),
        (step.values, step.new_values, step.value_scale),
    ):
        if scale is not None:
            x = (x.float() / scale[:, None]).clamp(-FP8_MAX, FP8_MAX).to(FP8)
        old = _bits(cache)[page, place]
        _bits(cache)[page, place] = torch.where(writes.any(), _bits(x).flatten(0, 1)[source], old)


def rotated_queries(step: Step) -> Tensor:
    """The queries, turned to their positions if there is a rotary table."""
    turns = _arange(step, 0, step.q.shape[1]) * step.consecutive
    return _rotate(step, step.q, extent(step)[0] + turns)


def _rotate(step: Step, x: Tensor, positions: Tensor) -> Tensor:
    if step.cos is None or step.sin is None:
        return x
    positions = positions.clamp(max=len(step.cos) - 1)
    cos, sin = (table[positions][:, :, None].float() for table in (step.cos, step.sin))
    half = step.cos.shape[1]
    axis, pairs = (4, (half, 2)) if step.interleaved else (3, (2, half))
    a, b = x[..., : 2 * half].unflatten(3, pairs).unbind(axis)
    turned = torch.stack((a * cos - b * sin, a * sin + b * cos), axis).flatten(3)
    return torch.cat((turned.to(x.dtype), x[..., 2 * half :]), 3)


def _scores(step: Step, q: Tensor, k: Tensor, distance: Tensor) -> Tensor:
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q, k).flatten(1, 2) * step.scale
    if step.softcap is not None:
        scores = step.softcap * (scores / step.softcap).tanh()
    if step.slopes is not None:
        scores = scores - step.slopes[:, :, None, None].to(scores.dtype) * distance.abs()
    return scores


def _locate(step: Step, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each slot's page and its place there, always inside the cache, and whether it exists."""
    pages, size = step.keys.shape[:2]
    if step.table is None:
        page = _arange(step, 0, len(slots))[:, None].expand_as(slots)
    else:
        page = step.table.gather(1, slots // size).long()
    return page.clamp(0, pages - 1), slots % size, (page >= 0) & (page < pages)


def _arange(step: Step, start: int, end: int) -> Tensor:
    return torch.arange(start, end, device=step.q.device)


def _bits(x: Tensor) -> Tensor:
    """FP8 as bytes, for which every indexing operation exists."""
    return x.view(torch.uint8) if x.dtype == FP8 else x
