"""One decoding step, as both back ends receive it.

Row `b` of the batch holds its keys in slots `starts[b] <= j < lengths[b]`. The new keys and values
go into the slots that follow, and the last query stands at the last of those. Slots outside that
range are never read, whatever they hold.

Lengths and page numbers live on the device, where checking them would stall it. So a row that
reaches outside its cache, its pages or the rotary table touches nothing there, and gives NaN.
"""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MAX_SLOTS = 2**29
MAX_SPLITS = 512
UNBOUNDED = 2**30  # Farther than any two positions lie apart, and still safe to add in int32.


class Step(NamedTuple):
    """Checked arguments. They are flat because they are also a custom op's."""

    q: Tensor  # (batch, queries, heads, dim)
    keys: Tensor  # (batch or pages, slots, key heads, dim)
    values: Tensor
    table: Tensor | None  # (batch, pages)
    key_scale: Tensor | None  # (key heads,)
    value_scale: Tensor | None
    lengths: Tensor | None  # (batch,)
    length: int  # Every row's, where `lengths` is None.
    starts: Tensor | None  # (batch,)
    new_keys: Tensor | None  # (batch, new tokens, key heads, dim)
    new_values: Tensor | None
    cos: Tensor | None  # (positions, rotated dims / 2)
    sin: Tensor | None
    interleaved: bool
    query_positions: Tensor | None  # (batch, queries)
    key_positions: Tensor | None  # (batch, capacity)
    before: int  # A query at p sees the keys from p - before to p + after.
    after: int
    consecutive: bool  # Whether query i rotates at length + i, or all of them at length.
    scale: float
    softcap: float | None
    slopes: Tensor | None  # (batch, heads)
    sinks: Tensor | None  # (heads,)
    splits: int | None
    out_dtype: torch.dtype

    @property
    def capacity(self) -> int:
        """The slots of one row."""
        return self.keys.shape[1] * (1 if self.table is None else self.table.shape[1])

    @property
    def added(self) -> int:
        """The new tokens of one row."""
        return 0 if self.new_keys is None else self.new_keys.shape[1]

    @property
    def turns(self) -> int:
        """How many rows of the rotary table a row of the batch uses."""
        return max(self.added, self.q.shape[1] if self.consecutive else 1)

    @property
    def room(self) -> int:
        """The greatest length that a row may have before the step."""
        in_cache = self.capacity - self.added
        return in_cache if self.cos is None else min(in_cache, len(self.cos) - self.turns)

    def empty_results(self) -> tuple[Tensor, Tensor]:
        """Room for the output and the log-sum-exp."""
        batch, queries, heads, _ = self.q.shape
        out = self.q.new_empty((batch, queries, heads, self.values.shape[3]), dtype=self.out_dtype)
        return out, self.q.new_empty((batch, heads, queries), dtype=torch.float32)
