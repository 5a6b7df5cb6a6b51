"""Attention on one device: all keys are one block."""

import functools

import torch
from torch import Tensor

from ringflash.base.masks.spec import MaskSpec, live_tokens, zero_padding
from ringflash.kernels.accumulators import BackwardAccumulator, ForwardAccumulator, encode_kv
from ringflash.kernels.contract import AttentionParams, Backend, BackwardInputs, InputGradients, Result
from ringflash.kernels.sampling.levels import Peers, draw_levels
from ringflash.kernels.sampling.record import is_worth_sampling, mean_span, recording


class LocalAttention:
    """Implements `Attention` on one device. Its mask is precomputed for one shape of call."""

    def __init__(self, mask: MaskSpec, batch: int, queries: int, keys: int, device: torch.device) -> None:
        mask.check(batch, queries, keys)
        if is_capturing(device):
            raise RuntimeError(
                "This mask or length is new, and a CUDA graph cannot capture its set-up. "
                "Make the same call once before the capture."
            )
        parts = mask.parts(queries, keys)
        self._masks = [part.block(None, keys, device) for part in parts]
        self._live = live_tokens(parts, keys).on(device)
        self._pairs = sum(int(part.lengths().sum()) * (batch // len(part.lo)) for part in parts if batch)
        self._mean_span = mean_span(parts)

    def pair_count(self, q: Tensor) -> int:
        return self._pairs * q.shape[2]

    def shared_seed(self, seed: Tensor) -> Tensor:
        return seed

    def is_worth_sampling(self, q: Tensor) -> bool:
        return is_worth_sampling(q, q.shape[1], self._mean_span)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        params: AttentionParams,
        backend: Backend,
        record: Tensor | None = None,
    ) -> Result:
        q_positions, k_positions = _positions(q, k, params)
        q, k, v = self._live.zero_padding(q, k, v)
        accumulator = ForwardAccumulator(backend, q, v.shape[3], params, q_positions)
        with recording(record, q, [k.shape[1]]) as (shares,):
            accumulator.add_block(*encode_kv(k, v, params), self._masks, k_positions, True, shares)
        return accumulator.result()

    def backward(self, inputs: BackwardInputs, params: AttentionParams, backend: Backend) -> InputGradients:
        q, k, v, result, dout, dlse, record = inputs
        q_positions, k_positions = _positions(q, k, params)
        q, dout = zero_padding(q, self._live.queries), zero_padding(dout, self._live.queries)
        accumulator = BackwardAccumulator(backend, q, result, dout, dlse, params, q_positions)
        if len(self._masks) == 1 and backend.writes_key_gradients(q, k, self._masks[0], params):
            new = Tensor.new_empty if self._live.keys is None and record is None else Tensor.new_zeros
            dk, dv = new(k, k.shape), new(v, v.shape)
        else:
            dk, dv = k.new_zeros(k.shape, dtype=torch.float32), v.new_zeros(v.shape, dtype=torch.float32)
        k, v = zero_padding(k, self._live.keys), zero_padding(v, self._live.keys)
        inputs = BackwardInputs(q, k, v, result, dout, dlse, record)
        (levels,) = draw_levels(inputs, accumulator, params, [k.shape[1]], Peers())
        accumulator.add_block(*encode_kv(k, v, params), self._masks, k_positions, dk, dv, levels)
        dk, dv = dk.to(dtype=k.dtype), dv.to(dtype=v.dtype)  # before dq, which lowers the peak memory
        dq, dsinks = accumulator.result()
        return InputGradients(dq, dk, dv, dsinks)


_recent = functools.lru_cache(maxsize=32)(LocalAttention)
_captured: set[LocalAttention] = set()  # a CUDA graph may read their tensors at any time


def local_attention(mask: MaskSpec, q: Tensor, k: Tensor) -> LocalAttention:
    """Return the cached `LocalAttention` for this mask and shape, so that all layers share it."""
    attention = _recent(mask, q.shape[0], q.shape[1], k.shape[1], q.device)
    if is_capturing(q.device):
        _captured.add(attention)
    return attention


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _positions(q: Tensor, k: Tensor, params: AttentionParams) -> tuple[Tensor | None, Tensor | None]:
    """Number the queries and keys so that the last of each align, as in FlashAttention 2."""
    if not params.needs_positions:
        return None, None
    queries, keys = q.shape[1], k.shape[1]
    params.check_length(max(queries, keys))
    return torch.arange(keys - queries, keys, device=q.device), torch.arange(keys, device=q.device)
