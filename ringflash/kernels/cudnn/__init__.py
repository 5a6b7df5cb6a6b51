"""The back end for B200 and B300: NVIDIA's `cudnn.flex_attention`. It also runs on an H100 or H200."""

import math

import torch
from torch import Tensor

from ringflash.kernels.contract import AttentionParams
from ringflash.kernels.cudnn import library
from ringflash.kernels.cudnn.adapter import backward, forward, new_query_sums, rounded, writes_key_gradients
from ringflash.kernels.portable import row_stats

NAME = "cudnn"


def refusal(q: Tensor, v: Tensor, params: AttentionParams) -> str | None:
    if library.capability(q.device) != 90 and not library.is_blackwell(q.device):
        name = torch.cuda.get_device_name(q.device) if q.device.type == "cuda" else q.device
        return f"it needs a B200, B300, H100 or H200, not {name}"
    if q.dtype == torch.float32:
        return "it takes bfloat16 and float16, not float32"
    # The adapter always passes a gradient of the LSE, which Blackwell's kernels for heads of 256 do not take.
    large = [(192, 128)] if library.is_blackwell(q.device) else [(192, 128), (256, 256)]
    dim, value_dim = dims = q.shape[3], v.shape[3]
    if dims not in large and any(size > 128 or size % 8 for size in dims):
        others = " or ".join(f"{a}:{b}" for a, b in large)
        return f"it takes head sizes that are multiples of 8 up to 128, or {others}, not {dim}:{value_dim}"
    if dim != value_dim and q.shape[2] != v.shape[2] and not library.is_blackwell(q.device):
        return "on this GPU, heads that share their keys need keys and values of one size"
    if q.shape[0] >= 2**16 or max(math.prod(q.shape[:3]) * max(dims), math.prod(v.shape)) >= 2**31:
        return "it takes batches of fewer than 2^16 rows, and tensors of fewer than 2^31 elements"
    return _option_refusal(params) or library.import_fault()


def _option_refusal(params: AttentionParams) -> str | None:
    lacking = {
        "softcap": params.softcap is not None,
        "alibi_slopes": params.slopes is not None,
        "dropout": params.dropout > 0,
        "sampled_backward": params.tolerance > 0,
        "scale of 0 or less": params.scale <= 0,
    }
    asked = [option for option, is_asked in lacking.items() if is_asked]
    return f"it takes no {' and no '.join(asked)}" if asked else None
