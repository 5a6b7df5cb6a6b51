"""Recurrent layers on flash-linear-attention's Triton kernels. No other module imports that library."""

import torch
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.modules.norm.layernorm_gated import rmsnorm_fn
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gla import chunk_gla
from fla.ops.kda import chunk_kda
from fla.ops.simple_gla import chunk_simple_gla
from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_7_1
from torch import Tensor

from ringflash.kernels.gating import GatedNorm
from ringflash.kernels.recurrent import eager
from ringflash.kernels.recurrent.contract import Offsets, ScanInputs

_LARGEST_KEY_DIM = 256
_LARGEST_GROUP_BYTES = 65536


def scan_refusal(v: Tensor, key_dim: int) -> str | None:
    if IS_NVIDIA_HOPPER and not TRITON_ABOVE_3_7_1:
        return "on Hopper, fla's backward needs Triton 3.7.1 or later, which comes with torch 2.12.1"
    if v.dtype == torch.float32:
        return "fla would round float32 inputs to TF32. Train in bfloat16"
    if key_dim > _LARGEST_KEY_DIM:
        return f"fla takes keys of size up to {_LARGEST_KEY_DIM}, not {key_dim}"
    return None


def scan(
    inputs: ScanInputs, offsets: Offsets, first: Tensor | None, scale: float, normalize: bool
) -> tuple[Tensor, Tensor]:
    q, k, v, decay, beta = inputs
    options = {
        "g": decay,
        "scale": scale,
        "initial_state": first,
        "output_final_state": first is not None,
        "cu_seqlens": offsets.device,
        "cu_seqlens_cpu": offsets.host,
    }
    if beta is not None:
        delta_rule = chunk_gated_delta_rule if decay.ndim == 3 else chunk_kda
        return delta_rule(q, k, v, beta=beta, use_qk_l2norm_in_kernel=normalize, **options)
    if normalize:
        q, k = eager.unit_length(q), eager.unit_length(k)
    copies = v.shape[2] // k.shape[2]
    if copies > 1:
        q, k = q.repeat_interleave(copies, 2), k.repeat_interleave(copies, 2)
    return (chunk_simple_gla if decay.ndim == 3 else chunk_gla)(q, k, v, **options)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, silu: bool) -> Tensor:
    if dilation > 1:  # fla has no dilation, but a wider kernel with zeros between its taps is the same.
        weight = torch.nn.functional.pad(weight[..., None], (dilation - 1, 0)).flatten(1)[:, dilation - 1 :]
    return causal_conv1d(x, weight, bias, activation="silu" if silu else None)[0]


def takes_gated_norm(x: Tensor, form: GatedNorm) -> bool:
    return form.group * x.itemsize <= _LARGEST_GROUP_BYTES and (_is_by_row(x, form) or not form.sigmoid)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, form: GatedNorm) -> Tensor:
    if _is_by_row(x, form):
        return rms_norm_gated(x, gate, weight, None, "sigmoid" if form.sigmoid else "swish", eps=epsilon)
    return rmsnorm_fn(x, weight, None, gate, epsilon, form.group, norm_before_gate=not form.gate_is_first)


def _is_by_row(x: Tensor, form: GatedNorm) -> bool:
    """Whether it suits fla's kernel for short rows, such as one head's, which takes many rows at once."""
    return form.group == x.shape[-1] and not form.gate_is_first
