"""A small call on which a back end can be compared with another, before it is trusted with a real one."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.base.masks.spans import SpanSet
from ringflash.base.masks.spec import MaskSpec
from ringflash.kernels.contract import AttentionParams, Backend, BackwardInputs
from ringflash.kernels.local import LocalAttention

_DOCUMENTS = (70, 531)  # Neither ends where a tile does.


class Trial(NamedTuple):
    """What a library's kernels are compiled for, so that the trial runs those that the real call will."""

    device: torch.device
    dtype: torch.dtype
    dim: int
    value_dim: int
    group: int  # query heads for each KV head
    deterministic: bool

    @staticmethod
    def like(q: Tensor, v: Tensor, params: AttentionParams) -> "Trial":
        return Trial(
            q.device, q.dtype, q.shape[3], v.shape[3], q.shape[2] // v.shape[2], params.deterministic
        )

    def results(self, backend: Backend) -> list[Tensor]:
        """The output, the LSE, dq, dk and dv, in fp32, under each of two masks."""
        tokens, heads = sum(_DOCUMENTS), 2 * self.group
        random = partial(
            torch.randn, generator=torch.Generator(self.device).manual_seed(0), device=self.device
        )
        q, k, v, dout = (
            random(1, tokens, *shape, dtype=self.dtype)
            for shape in ((heads, self.dim), (2, self.dim), (2, self.value_dim), (heads, self.value_dim))
        )
        params, found = AttentionParams(self.dim**-0.5, deterministic=self.deterministic), []
        dlse = random(1, heads, tokens, dtype=torch.float32)
        for mask in _masks():
            local = LocalAttention(mask, 1, tokens, tokens, self.device)
            result = local.forward(q, k, v, params, backend)
            found += [
                *result,
                *local.backward(BackwardInputs(q, k, v, result, dout, dlse), params, backend)[:3],
            ]
        return [x.float() for x in found]


def _masks() -> tuple[MaskSpec, MaskSpec]:
    """Documents, which are one block. Then a causal mask in two parts, which are merged as in a ring."""
    hi = torch.arange(1, sum(_DOCUMENTS) + 1, device="cpu")[None]
    cut = hi.clamp(max=_DOCUMENTS[0])
    return MaskSpec(True, documents=(_DOCUMENTS,)), MaskSpec(spans=SpanSet(((0 * hi, cut), (cut, hi))))
