"""The back end for H100 and H200, in Gluon: TMA loads, wgmma and warp specialisation."""

import torch
from torch import Tensor

from ringflash.kernels.common.target import current_target
from ringflash.kernels.contract import LARGEST_TILE, AttentionParams
from ringflash.kernels.hopper.backward_pass import backward, writes_key_gradients
from ringflash.kernels.hopper.forward_pass import forward
from ringflash.kernels.hopper.query_sums import new_query_sums, rounded
from ringflash.kernels.portable import row_stats

NAME = "hopper"


def refusal(q: Tensor, v: Tensor, params: AttentionParams) -> str | None:
    if not q.is_cuda or current_target().capability != 90:
        return (
            f"it needs an H100 or H200, not {torch.cuda.get_device_name(q.device) if q.is_cuda else q.device}"
        )
    if q.dtype == torch.float32:
        return "it takes bfloat16 and float16, not float32"
    batch, tokens, heads, _ = q.shape
    for dim in (q.shape[3], v.shape[3]):
        if dim > 512 or dim % 8:
            return f"it takes head sizes that are multiples of 8, up to 512, not {dim}"
    if batch * heads * (tokens + LARGEST_TILE) >= 2**30:  # TMA coordinates are 32 bits wide
        return f"{batch} rows of {tokens} tokens and {heads} heads are more than it can address"
    return None
