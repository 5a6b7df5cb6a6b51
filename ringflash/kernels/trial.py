"""A small call on which a back end can be compared with another, before it is trusted with a real one."""

from typing import NamedTuple

import torch
from torch import Tensor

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
        """The output, the LSE, dq, dk and dv, in fp32."""
        tokens, heads, generator = (
            sum(_DOCUMENTS),
            2 * self.group,
            torch.Generator(self.device).manual_seed(0),
        )
        q, k, v, dout = (
            torch.randn(1, tokens, *shape, generator=generator, device=self.device, dtype=self.dtype)
            for shape in ((heads, self.dim), (2, self.dim), (2, self.value_dim), (heads, self.value_dim))
        )
        local = LocalAttention(MaskSpec(True, documents=(_DOCUMENTS,)), 1, tokens, tokens, self.device)
        params = AttentionParams(self.dim**-0.5, deterministic=self.deterministic)
        result = local.forward(q, k, v, params, backend)
        gradients = local.backward(BackwardInputs(q, k, v, result, dout, None), params, backend)
        return [x.float() for x in (*result, *gradients[:3])]
