"""The forms of RoPE that the kernel computes, with their formula in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """RoPE on `half` pairs of dimensions. The dimensions after those stay as they are.

    A pair is dimensions i and i + half, or two neighbours, and the input may differ in that from the result.
    The pairs' second halves read the tables from column `second` on.
    """

    half: int
    second: int
    reads_neighbours: bool = False
    writes_neighbours: bool = False

    def formula(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`x` is (batch, tokens, heads, dim), and the tables are (batch or 1, tokens, columns)."""
        pairs, rest = x.tensor_split([2 * self.half], 3)
        a, b = pairs.unflatten(3, (self.half, 2)).unbind(4) if self.reads_neighbours else pairs.chunk(2, 3)
        (cos_a, cos_b), (sin_a, sin_b) = (
            [table[:, :, None, n : n + self.half] for n in (0, self.second)] for table in (cos, sin)
        )
        pairs = torch.stack(
            [a * cos_a - b * sin_a, b * cos_b + a * sin_b], 4 if self.writes_neighbours else 3
        )
        return torch.cat([pairs.flatten(3), rest], 3)
