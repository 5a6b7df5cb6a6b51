"""The back end in plain PyTorch. It computes in fp32, a tile at a time, so memory stays linear."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringflash.base.masks.spec import BlockMask
from ringflash.kernels.common import dropout
from ringflash.kernels.contract import (
    LOG2_E,
    LOWEST,
    SHARE_GROUP,
    SHARE_UNIT,
    SKIPPED,
    TILE_KEYS,
    TILE_QUERIES,
    AttentionParams,
    Gradients,
    Keys,
    Queries,
    Result,
    State,
    new_stats,
)
from ringflash.kernels.contract import new_query_sums as new_query_sums
from ringflash.kernels.contract import writes_key_gradients as writes_key_gradients

NAME = "eager"


class _Tile(NamedTuple):
    rows: slice
    columns: slice
    hidden: Tensor | None  # bool (batch, 1, rows, columns): the masked pairs, or None if there are none


def refusal(q: Tensor, v: Tensor, params: AttentionParams) -> str | None:
    return None


def forward(
    queries: Queries, keys: Keys, params: AttentionParams, before: State | None, after: State | Result
) -> None:
    state = before or clear(after if isinstance(after, State) else new_state(after))
    with torch.autocast(queries.q.device.type, enabled=False):
        if keys.shares is not None:
            log_total = (state.m + state.l.log2()) / LOG2_E
            for tile in reversed(list(_tiles(keys))):
                _add_shares(_scores(queries, keys, params, tile)[0], tile, log_total, keys.shares)
        for tile in _tiles(keys):
            _forward_tile(queries, keys, params, tile, state)
    if isinstance(after, Result):
        finalize(state, params, after)


def new_state(result: Result) -> State:
    m, l = torch.empty_like(result.lse), torch.empty_like(result.lse)
    return State(m, l, torch.empty_like(result.out, dtype=torch.float32))


def clear(state: State) -> State:
    return State(state.m.fill_(LOWEST), state.l.zero_(), state.o.zero_())


def finalize(state: State, params: AttentionParams, result: Result) -> None:
    """Write the result: add the sinks, divide by the sum of the weights, and round."""
    m, l, share = state.m, state.l, torch.ones_like(state.l)
    if params.sinks is not None:
        sink = params.sinks[:, None] * LOG2_E
        m = torch.maximum(m, sink)
        share = torch.exp2(state.m - m)
        l = l * share + torch.exp2(sink - m)
    torch.div(m + l.log2(), LOG2_E, out=result.lse)
    factor = torch.where(l == 0, 0.0, share / l)
    torch.mul(state.o, factor.transpose(1, 2)[..., None], out=result.out)


def rounded(total: Tensor, factor: float, q: Tensor) -> Tensor:
    return torch.mul(total, factor, out=torch.empty_like(total, dtype=q.dtype))


def row_stats(result: Result, dout: Tensor, dlse: Tensor | None) -> Tensor:
    stats, queries = new_stats(result.lse), dout.shape[1]
    stats[:, :, 0], stats[:, :, 1] = math.inf, 0.0
    stats[:, :, 0, :queries] = torch.where(result.lse == -math.inf, math.inf, result.lse * LOG2_E)
    delta = (result.out.float() * dout).sum(3).transpose(1, 2)
    delta = delta if dlse is None else delta - dlse
    stats[:, :, 1, :queries] = torch.where(result.lse == -math.inf, 0.0, delta)
    return stats


def backward(
    queries: Queries, keys: Keys, params: AttentionParams, dout: Tensor, stats: Tensor, sums: Gradients
) -> None:
    with torch.autocast(dout.device.type, enabled=False):
        for tile in _tiles(keys):
            _backward_tile(queries, keys, params, tile, dout, stats, sums)


def _tiles(keys: Keys) -> Iterator[_Tile]:
    """Yield the tiles in which some query sees some key."""
    size = 256 if keys.k.device.type == "cpu" else 1024
    lo, hi = keys.mask.by_query.cpu().unbind(1)
    for row in range(0, lo.shape[1], size):
        rows = slice(row, min(row + size, lo.shape[1]))
        (any_lo, all_lo), (all_hi, any_hi) = (map(int, x[:, rows].aminmax()) for x in (lo, hi))
        for key in range(any_lo, any_hi, size):
            columns = slice(key, min(key + size, any_hi))
            is_masked = key < all_lo or columns.stop > all_hi
            yield _Tile(rows, columns, _hidden_pairs(keys.mask, rows, columns) if is_masked else None)


def _hidden_pairs(mask: BlockMask, rows: slice, columns: slice) -> Tensor:
    key = torch.arange(columns.start, columns.stop, device=mask.by_query.device)
    lo, hi = mask.by_query[:, :, None, rows, None].unbind(1)
    return (key < lo) | (key >= hi)


def _forward_tile(queries: Queries, keys: Keys, params: AttentionParams, tile: _Tile, state: State) -> None:
    s, _ = _scores(queries, keys, params, tile)
    m, l, o = state.m[..., tile.rows], state.l[..., tile.rows], state.o[:, tile.rows].transpose(1, 2)
    m_new = torch.maximum(m, s.amax(3))
    decay, p = torch.exp2(m - m_new), s.sub_(m_new[..., None]).exp2_()
    m.copy_(m_new)
    l.mul_(decay).add_(p.sum(3))
    p = _drop(p, queries, keys, params, tile)
    o.mul_(decay[..., None]).add_(_masked_matmul(p, _heads_first(keys.v, tile.columns), tile.hidden))


def _add_shares(s: Tensor, tile: _Tile, log_total: Tensor, shares: Tensor) -> None:
    """Add to `Keys.shares`. `log_total` is each query's natural LSE over its keys so far, and is updated."""
    margins = tile.columns.start % TILE_KEYS, -tile.columns.stop % TILE_KEYS, 0, -s.shape[2] % TILE_QUERIES
    log_weights = pad(s / LOG2_E, margins, value=-math.inf).unflatten(3, (-1, TILE_KEYS)).logsumexp(4)
    before = pad(log_total[..., tile.rows], margins[2:])[..., None]
    log_totals = log_weights.flip(3).logcumsumexp(3).flip(3).logaddexp(before)
    log_total[..., tile.rows] = log_totals[..., : s.shape[2], 0]
    norms = (log_weights - log_totals).exp().nan_to_num().unflatten(2, (-1, SHARE_GROUP)).norm(dim=3)
    is_seen = log_weights.isfinite().unflatten(2, (-1, SHARE_GROUP)).any(3)
    amounts = (norms * SHARE_UNIT).int() + 2 * is_seen
    amounts = amounts.unflatten(2, (-1, TILE_QUERIES // SHARE_GROUP)).sum(3)
    rest = shares[..., tile.rows.start // TILE_QUERIES :, tile.columns.start // TILE_KEYS :]
    rest[..., : amounts.shape[2], : amounts.shape[3]] += amounts


def _factors(levels: Tensor, tile: _Tile) -> Tensor:
    """How many times a sampled backward pass counts each pair. This back end still computes them all."""
    rows, columns = (torch.arange(x.start, x.stop, device=levels.device) for x in tile[:2])
    levels = levels[:, :, rows[:, None] // TILE_QUERIES, columns // TILE_KEYS]
    return torch.where(levels == SKIPPED, 0.0, levels.float().exp2())


def _backward_tile(
    queries: Queries,
    keys: Keys,
    params: AttentionParams,
    tile: _Tile,
    dout: Tensor,
    stats: Tensor,
    sums: Gradients,
) -> None:
    q, do = _heads_first(queries.q, tile.rows), _heads_first(dout, tile.rows)
    k, v = _heads_first(keys.k, tile.columns), _heads_first(keys.v, tile.columns)
    lse, delta = stats[..., tile.rows, None].unbind(2)
    s, cap_slope = _scores(queries, keys, params, tile)
    p = s.sub_(lse).exp2_()
    if keys.levels is not None:
        p *= _factors(keys.levels, tile)
    ds = _drop(_gqa_matmul(do, v.mT), queries, keys, params, tile).sub_(delta).mul_(p)
    if cap_slope is not None:
        ds *= cap_slope
    p, kv_heads = _drop(p, queries, keys, params, tile), k.shape[1]
    hidden_by_key = None if tile.hidden is None else tile.hidden.mT
    dk = _masked_matmul(ds.mT, q, hidden_by_key).unflatten(1, (kv_heads, -1)).sum(2)
    dv = _masked_matmul(p.mT, do, hidden_by_key).unflatten(1, (kv_heads, -1)).sum(2)
    sums.dq[:, tile.rows].add_(_masked_matmul(ds, k, tile.hidden).transpose(1, 2))
    sums.dk[:, tile.columns].add_(dk.transpose(1, 2), alpha=params.scale)
    sums.dv[:, tile.columns].add_(dv.transpose(1, 2))


def _scores(
    queries: Queries, keys: Keys, params: AttentionParams, tile: _Tile
) -> tuple[Tensor, Tensor | None]:
    """Masked scores, (batch, heads, rows, columns), and the softcap's derivative at them."""
    s = _gqa_matmul(_heads_first(queries.q, tile.rows), _heads_first(keys.k, tile.columns).mT)
    cap_slope = None
    if params.softcap is None:
        s *= params.scale * LOG2_E
    else:
        s = s.mul_(params.scale / params.softcap).tanh_()
        cap_slope = 1 - s * s
        s *= params.softcap * LOG2_E
    if params.slopes is not None and queries.positions is not None and keys.positions is not None:
        distance = (queries.positions[tile.rows, None] - keys.positions[tile.columns]).abs()
        s -= params.slopes[..., None, None] * LOG2_E * distance
    if tile.hidden is not None:
        s.masked_fill_(tile.hidden, -math.inf)
    return s, cap_slope


def _drop(x: Tensor, queries: Queries, keys: Keys, params: AttentionParams, tile: _Tile) -> Tensor:
    if queries.codes is None or keys.codes is None:
        return x
    kept = queries.codes[..., tile.rows, None] * keys.codes[tile.columns] >= dropout.threshold(params.dropout)
    return torch.where(kept, x, 0.0)


def _heads_first(x: Tensor, tokens: slice) -> Tensor:
    return x[:, tokens].transpose(1, 2).float()


def _masked_matmul(a: Tensor, b: Tensor, hidden: Tensor | None) -> Tensor:
    """`_gqa_matmul`, to which the `hidden` entries of `a` add nothing, even though 0 * inf is NaN."""
    product = _gqa_matmul(a, b)
    if hidden is None or product.sum().isfinite():
        return product
    # Move each fault from its row of `b` into the matching column of `a`, where the mask can remove it.
    faulty = ~b.isfinite().all(3).repeat_interleave(a.shape[1] // b.shape[1], 1)
    a = a.masked_fill(faulty[:, :, None], math.nan).masked_fill_(hidden, 0.0)
    return _gqa_matmul(a, b.nan_to_num(0.0, 0.0, 0.0))


def _gqa_matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, where `a` has query heads and `b` KV heads. The rows of each group's heads are stacked."""
    return (a.reshape(*b.shape[:2], -1, a.shape[3]) @ b).view(*a.shape[:3], b.shape[3])
