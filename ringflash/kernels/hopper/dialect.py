"""The parts of Gluon that are private or differ between Triton versions."""

import functools
from typing import Any

import torch
from torch import Tensor
from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

Sizes = tuple[int, ...]

_DTYPES = {
    torch.bfloat16: gl.bfloat16,
    torch.float16: gl.float16,
    torch.float32: gl.float32,
    torch.float8_e4m3fn: gl.float8e4nv,
}

copy_to_shared = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # renamed in 3.9


@builtin
def _reduce_add(source: Any, at: Any, tile: Any, _semantic: Any = None) -> None:
    at = _semantic._convert_to_ir_values(at, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, source.handle, at, tile.handle)


add_to_global = getattr(tma, "async_atomic_add", _reduce_add)


def unchecked_descriptor(base: Tensor, shape: Sizes, strides: Sizes, block: Sizes) -> TensorDescriptor:
    """A TMA descriptor, without Triton's slow checks. The memory must be aligned and not empty."""
    descriptor, fields = object.__new__(TensorDescriptor), _block_fields(base.dtype, block)
    descriptor.__dict__ = {**fields, "base": base, "shape": list(shape), "strides": list(strides)}
    return descriptor


@functools.cache
def _block_fields(dtype: torch.dtype, block: Sizes) -> dict[str, Any]:
    """The fields that depend only on the dtype and block, from a descriptor that Triton builds."""
    layout = (
        gl.NVMMASharedLayout(0, 32, rank=1)
        if len(block) == 1
        else gl.NVMMASharedLayout.get_default_for(list(block), _DTYPES[dtype])
    )
    whole = torch.empty(block, dtype=dtype, device="meta")
    return vars(TensorDescriptor.from_tensor(whole, list(block), layout))
