"""The plan of a call on one device: all keys are one block."""

import functools

import torch
from torch import Tensor

from ringflash.kernels.contract import AttentionParams, Backend, Result
from ringflash.kernels.passes import Backward, Forward, pack
from ringflash.masks.spec import MaskSpec, live_tokens, zero_padding


class LocalPlan:
    def __init__(self, mask: MaskSpec, batch: int, queries: int, keys: int, device: torch.device) -> None:
        mask.check(batch, queries, keys)
        if _capturing(device):
            raise RuntimeError(
                "This mask or length is new, and a CUDA graph cannot capture its set-up. "
                "Make the same call once before the capture."
            )
        parts = mask.parts(queries, keys)
        self._masks = [part.block(None, keys, device) for part in parts]
        self._live = live_tokens(parts, keys).on(device)
        self._pairs = sum(int(part.lengths().sum()) * (batch // len(part.lo)) for part in parts if batch)

    def pairs(self, q: Tensor) -> int:
        return self._pairs * q.shape[2]

    def shared_seed(self, seed: Tensor) -> Tensor:
        return seed

    def forward(self, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, backend: Backend) -> Result:
        q_positions, k_positions = _positions(q, k, params)
        forward = Forward(backend, zero_padding(q, self._live.queries), v.shape[3], params, q_positions)
        forward.fold(*self._block(k, v, params), self._masks, k_positions, last=True)
        return forward.result()

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: Result,
        dout: Tensor,
        dlse: Tensor | None,
        params: AttentionParams,
        backend: Backend,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        q_positions, k_positions = _positions(q, k, params)
        q, dout = zero_padding(q, self._live.queries), zero_padding(dout, self._live.queries)
        backward = Backward(backend, q, result, dout, dlse, params, q_positions)
        dk, dv = k.new_zeros(k.shape, dtype=torch.float32), v.new_zeros(v.shape, dtype=torch.float32)
        backward.add(*self._block(k, v, params), self._masks, k_positions, dk, dv)
        dk, dv = dk.to(dtype=k.dtype), dv.to(dtype=v.dtype)
        dq, dsinks = backward.result()
        return dq, dk, dv, dsinks

    def _block(self, k: Tensor, v: Tensor, params: AttentionParams) -> tuple[Tensor, Tensor]:
        return pack(zero_padding(k, self._live.keys), zero_padding(v, self._live.keys), params)


_recent = functools.lru_cache(maxsize=32)(LocalPlan)
_captured: set[LocalPlan] = set()  # a CUDA graph may read these plans' tensors at any time


def local_plan(mask: MaskSpec, q: Tensor, k: Tensor) -> LocalPlan:
    """The plan for this call, made once and reused by every layer."""
    plan = _recent(mask, q.shape[0], q.shape[1], k.shape[1], q.device)
    if _capturing(q.device):
        _captured.add(plan)
    return plan


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _positions(q: Tensor, k: Tensor, params: AttentionParams) -> tuple[Tensor | None, Tensor | None]:
    """The last query stands where the last key does."""
    if not params.needs_positions:
        return None, None
    queries, keys = q.shape[1], k.shape[1]
    params.check_length(max(queries, keys))
    return torch.arange(keys - queries, keys, device=q.device), torch.arange(keys, device=q.device)
