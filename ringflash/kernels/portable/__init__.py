"""The back end in plain Triton, for any GPU that Triton supports and for its interpreter."""

import torch
from torch import Tensor

from ringflash.kernels.common.target import interpreting
from ringflash.kernels.contract import AttentionParams, new_query_sums, writes_key_gradients
from ringflash.kernels.portable.backward_pass import backward
from ringflash.kernels.portable.forward_pass import forward
from ringflash.kernels.portable.rowwise import rounded, row_stats

NAME = "portable"


def refusal(q: Tensor, v: Tensor, params: AttentionParams) -> str | None:
    dim = max(q.shape[3], v.shape[3])
    if dim > (256 if q.dtype == torch.float32 else 512):
        return f"it takes head sizes up to 512, or 256 in float32, not {dim}"
    if interpreting():
        return "Triton's interpreter cannot compute in bfloat16" if q.dtype == torch.bfloat16 else None
    if not q.is_cuda:
        return f"the tensors are on {q.device}, where it needs TRITON_INTERPRET=1 to be set from the start"
    if torch.version.cuda and torch.cuda.get_device_capability(q.device) < (8, 0):
        return f"it needs an Ampere GPU or later, not a {torch.cuda.get_device_name(q.device)}"
    return None
