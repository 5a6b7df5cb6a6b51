"""`contract.Backend` on a kernel that only maps (q, k, v, mask) to (out, lse), and has a backward pass.

The kernel rounds each block's results to 16 bits, and they are merged and summed here in fp32. Where a
block is the only one, the kernel writes the call's results itself.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ringflash.base.masks.spec import BlockMask
from ringflash.kernels.contract import (
    LOG2_E,
    AttentionParams,
    BackwardInputs,
    Gradients,
    Keys,
    Queries,
    Result,
    State,
)
from ringflash.kernels.cudnn.library import FlexAttention
from ringflash.kernels.cudnn.merge import merge


class _Block(NamedTuple):
    """A block without the queries at its ends that see no key, and the keys that no query sees.

    In a causal ring that is often half of them, and each one costs several passes over memory.
    """

    rows: slice
    columns: slice
    kernel: FlexAttention

    def of_inputs(self, queries: Queries, keys: Keys) -> tuple[Tensor, Tensor, Tensor]:
        return queries.q[:, self.rows], keys.k[:, self.columns], keys.v[:, self.columns]


_blocks = WeakIdKeyDictionary()  # by mask, then by the inputs' shapes, so that all layers share them


class QuerySums:
    """`Gradients.dq`. It stays in 16 bits until a second block adds to it."""

    total: Tensor | None = None


def forward(
    queries: Queries, keys: Keys, params: AttentionParams, before: State | None, after: State | Result
) -> None:
    (batch, tokens, heads, _), block = queries.q.shape, _block(queries.q, keys)
    rows = slice(0, 0) if block is None else block.rows
    count = rows.stop - rows.start
    if before is None and isinstance(after, Result) and count == tokens and params.sinks is None:
        part = after
    else:
        lse = queries.q.new_empty(batch, heads, count, dtype=torch.float32)
        part = Result(queries.q.new_empty(batch, count, heads, keys.v.shape[3]), lse)
    if block is not None:
        block.kernel.forward(*block.of_inputs(queries, keys), params, part)
    if part is not after:
        merge(queries, part, rows.start, params, before, after)


def writes_key_gradients(q: Tensor, k: Tensor, mask: BlockMask, params: AttentionParams) -> bool:
    return True


def backward(
    queries: Queries, keys: Keys, params: AttentionParams, dout: Tensor, stats: Tensor, sums: Gradients
) -> None:
    block = _block(queries.q, keys)
    if block is None:
        return
    (q, k, v), dout = block.of_inputs(queries, keys), dout[:, block.rows]
    # The kernel computes delta = rowsum(dout * out) - dlse, so an output of zeros lets it be given as -dlse.
    lse, delta = stats[..., block.rows].unbind(2)
    result = Result(dout.new_zeros(dout.shape[3]).expand(dout.shape), lse / LOG2_E)

    is_first, is_only = sums.dq.total is None, sums.dk.dtype == k.dtype
    if is_first:
        new = Tensor.new_empty if q.shape == queries.q.shape else Tensor.new_zeros
        sums.dq.total = new(q, queries.q.shape)
    dq = sums.dq.total[:, block.rows] if is_first else q.new_empty(q.shape)
    dk, dv = (x[:, block.columns] for x in (sums.dk, sums.dv))
    parts = (dk, dv) if is_only else (k.new_empty(k.shape), v.new_empty(v.shape))
    block.kernel.backward(BackwardInputs(q, k, v, result, dout, -delta), params, dq, *parts)
    if not is_first:
        sums.dq.total = sums.dq.total.float()
        sums.dq.total[:, block.rows].add_(dq)
    if not is_only:
        dk.add_(parts[0])
        dv.add_(parts[1])


def new_query_sums(q: Tensor) -> QuerySums:
    return QuerySums()


def rounded(sums: QuerySums, factor: float, q: Tensor) -> Tensor:
    """The kernel has already multiplied each block by the factor."""
    return q.new_zeros(q.shape) if sums.total is None else sums.total.to(q.dtype)


def _block(q: Tensor, keys: Keys) -> _Block | None:
    """None if no query sees a key. The first call for a mask waits for the GPU."""
    by_shape = _blocks.setdefault(keys.mask.by_query, {})
    shape = q.dtype, q.shape, keys.v.shape
    if shape not in by_shape:
        by_shape[shape] = _new_block(q, keys)
    return by_shape[shape]


def _new_block(q: Tensor, keys: Keys) -> _Block | None:
    spans = keys.mask.by_query
    lo, hi = spans.cpu().unbind(1)
    sees = lo < hi
    if not sees.any():
        return None
    seeing = sees.any(0).nonzero()
    rows = slice(int(seeing[0]), int(seeing[-1]) + 1)
    columns = slice(int(lo[sees].min()), int(hi[sees].max()))
    spans = spans[..., rows].clamp(columns.start, columns.stop) - columns.start
    return _Block(rows, columns, FlexAttention(spans, q[:, rows], keys.k[:, columns], keys.v[:, columns]))
