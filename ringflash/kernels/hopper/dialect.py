"""The parts of Gluon that are private or differ between Triton versions."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma

copy_to_shared = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # renamed in 3.9


@builtin
def _reduce_add(source: Any, at: Any, tile: Any, _semantic: Any = None) -> None:
    at = _semantic._convert_to_ir_values(at, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, source.handle, at, tile.handle)


add_to_global = getattr(tma, "async_atomic_add", _reduce_add)
