"""Calls with one sequence a row."""

import torch
from torch import Tensor

from ringflash.base.checks import check_shape
from ringflash.compat.options import Options
from ringflash.kernels.decode.contract import FEW_QUERIES
from ringflash.ops.attention import attention
from ringflash.ops.decode import Cache, decode


def attend_batched(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_shape(name, x, "batch", "tokens", "heads", "dim")
    if _is_decoding(q, k, v, options):
        params = {**options.params(), "alibi_slopes": options.alibi_slopes}
        return decode(q, Cache(k, v), window=options.window.for_decode(), return_lse=True, **params)
    return attention(q, k, v, **options.window.mask(q.shape[1], k.shape[1]), **options.keywords())


def _is_decoding(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    """Whether to use the decoding kernel. With so few queries, the training kernels leave the GPU idle."""
    trains = options.dropout_p != 0 or (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)))
    plain = q.dtype == k.dtype == v.dtype and not (q.is_meta or torch.is_autocast_enabled(q.device.type))
    return q.shape[1] <= FEW_QUERIES < k.shape[1] and plain and not trains
