"""The parts of Gluon that are private or differ between Triton versions."""

import functools
from types import SimpleNamespace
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


@builtin
def reinterpret(memory: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    method = getattr(memory, "reinterpret", None) or memory._reinterpret  # public from 3.9
    return method(dtype, shape, layout, _semantic=_semantic)


def described(base: Tensor, shape: Sizes, strides: Sizes, block: Sizes) -> TensorDescriptor:
    """A descriptor of aligned memory. Triton's checks are slow, so each shape has them once."""
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__ = {**_checked_fields(base.dtype, shape, strides, block), "base": base}
    return descriptor


@functools.lru_cache(maxsize=1024)
def _checked_fields(dtype: torch.dtype, shape: Sizes, strides: Sizes, block: Sizes) -> dict[str, Any]:
    layout = (
        gl.NVMMASharedLayout(0, 32, rank=1)
        if len(block) == 1
        else gl.NVMMASharedLayout.get_default_for(list(block), _DTYPES[dtype])
    )
    stand_in = SimpleNamespace(dtype=dtype, data_ptr=lambda: 0)
    return vars(TensorDescriptor(stand_in, list(shape), list(strides), list(block), layout))
