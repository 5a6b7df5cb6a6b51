"""The running sums of a forward and of a backward pass over any number of KV blocks, on any back end.

`positions` are global, as integer tensors on the device; they may be None unless
`params.needs_positions`. Padding must already be zeroed (`zero_padding`), in `dout` too.
Keys and values come as `encode_kv` returns them.
"""

import importlib
import math
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringflash.base.masks.spec import BlockMask
from ringflash.kernels import eager
from ringflash.kernels.common import dropout
from ringflash.kernels.contract import (
    LARGEST_TILE,
    LOG2_E,
    LOWEST,
    AttentionParams,
    Backend,
    Early,
    Gradients,
    Keys,
    Queries,
    Result,
    State,
)


def encode_kv(k: Tensor, v: Tensor, params: AttentionParams) -> tuple[Tensor, Tensor]:
    """Keys and values as the kernels read them and a ring sends them. Only FP8 changes them."""
    return (_fp8().quantize(k, True), _fp8().quantize(v, False)) if params.fp8 else (k, v)


class ForwardAccumulator:
    """Merges KV blocks into one (m, l, O) state. The result is rounded once.

    `last_blocks` lets queries finish `Early`. If it is given, each `add_block` may have at most one mask,
    with no `blind_queries`, and the final call must pass `last=True`.
    """

    def __init__(
        self,
        backend: Backend,
        q: Tensor,
        value_dim: int,
        params: AttentionParams,
        positions: Tensor | None,
        last_blocks: Tensor | None = None,
    ) -> None:
        batch, tokens, heads, _ = q.shape
        self._backend, self._params = backend, params
        self._queries = _queries(q, params, positions)
        if params.fp8:
            self._queries = self._queries._replace(q=_fp8().quantize(q, True))
        lse = q.new_empty(batch, heads, tokens, dtype=torch.float32)
        self._result = Result(q.new_empty(batch, tokens, heads, value_dim), lse)
        if last_blocks is not None:
            self._queries = self._queries._replace(early=Early(last_blocks, -1, self._result))
        self._state: State | None = None
        self._finished = False

    def add_block(
        self,
        k: Tensor,
        v: Tensor,
        masks: Sequence[BlockMask],
        positions: Tensor | None,
        last: bool = False,
        shares: Tensor | None = None,
    ) -> None:
        """Merge one block. For the `last` one, the kernel writes the result, saving a pass over memory."""
        if early := self._queries.early:
            self._queries = self._queries._replace(early=early._replace(block=early.block + 1))
        if not (k.numel() and self._queries.q.numel()):
            return
        for mask in masks:
            keys = Keys(k, v, mask, *_per_key(self._params, positions), shares=shares)
            if mask.blind_queries is not None:
                self._add_block_with_blind_queries(keys, mask.blind_queries[:, None])
            elif last and mask is masks[-1]:
                self._backend.forward(self._queries, keys, self._params, self._state, self._result)
                self._finished = True
            else:
                after = self._state or eager.new_state(self._result)
                self._backend.forward(self._queries, keys, self._params, self._state, after)
                self._state = after

    def result(self) -> Result:
        if not self._finished:
            eager.finalize(self._started(), self._params, self._result)
        return self._result

    def _started(self) -> State:
        self._state = self._state or eager.clear(eager.new_state(self._result))
        return self._state

    def _add_block_with_blind_queries(self, keys: Keys, blind: Tensor) -> None:
        """Blind queries get m = +1e30 for this block, so that all their weights exp(s - m) are 0."""
        state = self._started()
        lifted = state._replace(m=state.m.masked_fill(blind, -LOWEST))
        self._backend.forward(self._queries, keys, self._params, lifted, lifted)
        torch.where(blind, state.m, lifted.m, out=state.m)


class BackwardAccumulator:
    """Sums the gradients over blocks of keys, in fp32."""

    def __init__(
        self,
        backend: Backend,
        q: Tensor,
        result: Result,
        dout: Tensor,
        dlse: Tensor | None,
        params: AttentionParams,
        positions: Tensor | None,
    ) -> None:
        self._backend, self._params, self._dout = backend if q.numel() else eager, params, dout
        if params.fp8:  # the gradient is that of what the forward pass computed
            q = _fp8().dequantize(_fp8().quantize(q, True), q.shape[3], q.dtype, True)
        self._queries = _queries(q, params, positions)
        self._stats = self._backend.row_stats(result, dout, dlse)
        self._dq = self._backend.new_query_sums(q)

    @property
    def delta(self) -> Tensor:
        """rowsum(dout * out) - dlse, as (batch, heads, queries)."""
        return self._stats[:, :, 1, : self._dout.shape[1]]

    def add_block(
        self,
        k: Tensor,
        v: Tensor,
        masks: Sequence[BlockMask],
        positions: Tensor | None,
        dk: Tensor,
        dv: Tensor,
        levels: Tensor | None = None,
    ) -> None:
        """Add one block's share to dq, and to its `dk` and `dv`; see `Gradients`."""
        if not (k.numel() and self._queries.q.numel()):
            return
        if self._params.fp8:
            k = _fp8().dequantize(k, dk.shape[3], self._queries.dtype, True)
            v = _fp8().dequantize(v, dv.shape[3], self._queries.dtype, False)
        for mask in masks:
            stats = self._stats
            if mask.blind_queries is not None:
                stats = stats.clone()
                stats[:, :, 0, : mask.blind_queries.shape[1]].masked_fill_(
                    mask.blind_queries[:, None], math.inf
                )
            keys = Keys(k, v, mask, *_per_key(self._params, positions), levels=levels)
            sums = Gradients(self._dq, dk, dv)
            self._backend.backward(self._queries, keys, self._params, self._dout, stats, sums)

    def result(self) -> tuple[Tensor, Tensor | None]:
        """Return dq in the inputs' dtype, and the fp32 gradient of the sinks."""
        dq = self._backend.rounded(self._dq, self._params.scale, self._queries.q)
        if self._params.sinks is None:
            return dq, None
        lse, delta = self._stats.unbind(2)
        return dq, -(torch.exp2(self._params.sinks[:, None] * LOG2_E - lse) * delta).sum((0, 2))


def _fp8() -> ModuleType:
    return importlib.import_module("ringflash.kernels.fp8")  # it needs Triton


def _queries(q: Tensor, params: AttentionParams, positions: Tensor | None) -> Queries:
    if not params.needs_positions:
        return Queries(q, q.dtype, None, None)
    assert positions is not None
    positions = pad(positions, (0, -len(positions) % LARGEST_TILE))
    heads = range(params.first_head, params.first_head + q.shape[2])
    seed = params.dropout_seed
    codes = None if seed is None else dropout.query_codes(seed, len(q), heads, positions)
    return Queries(q, q.dtype, None if params.slopes is None else positions.float(), codes)


def _per_key(params: AttentionParams, positions: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """`Keys.positions` and `Keys.codes`."""
    if not params.needs_positions:
        return None, None
    assert positions is not None
    positions = pad(positions, (0, LARGEST_TILE))
    codes = None if params.dropout_seed is None else dropout.key_codes(params.dropout_seed, positions)
    return None if params.slopes is None else positions.float(), codes
