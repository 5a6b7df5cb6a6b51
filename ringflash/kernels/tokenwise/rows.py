"""Tensors as rows of their last dimension, and tiles of those."""

import triton
import triton.language as tl
from torch import Tensor


def as_rows(x: Tensor) -> Tensor:
    """(rows, width) with contiguous rows: a view, if there is one."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


@triton.jit
def load_rows(
    x: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    return tl.load(x + rows * stride + columns, exists, 0.0).to(tl.float32)
