"""What both decoding back ends are given, and what they must do.

Row `b` of the batch holds its keys in slots `starts[b] <= j < lengths[b]`. The new keys and values
go into the slots that follow, and the last query is aligned with the last of those. Slots outside that
range are never read, whatever they hold.

Lengths and page numbers live on the device, where checking them would stall it. So a row that
reaches outside its cache, its pages or the rotary table touches nothing there, and gives NaN.
"""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FEW_QUERIES = 16  # Up to here, queries against a cache are faster on the decoding kernel.
MAX_SLOTS = 2**29
MAX_SPLITS = 512
UNBOUNDED = 2**30  # Farther than any two positions lie apart, and still safe to add in int32.


class DecodeArgs(NamedTuple):
    """`decode`'s checked arguments. They are flat because a custom operator takes them too."""

    q: Tensor  # (batch, queries, heads, dim)
    keys: Tensor  # (batch or pages, slots, KV heads, dim)
    values: Tensor
    table: Tensor | None  # (batch, pages)
    key_scale: Tensor | None  # (KV heads,)
    value_scale: Tensor | None
    lengths: Tensor | None  # (batch,)
    length: int  # The length of every row, if `lengths` is None.
    starts: Tensor | None  # (batch,)
    new_keys: Tensor | None  # (batch, new tokens, KV heads, dim)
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
        """The number of slots in one row."""
        return self.keys.shape[1] * (1 if self.table is None else self.table.shape[1])

    @property
    def n_new(self) -> int:
        """The number of new tokens in one row."""
        return 0 if self.new_keys is None else self.new_keys.shape[1]

    @property
    def rotary_rows(self) -> int:
        """How many rows of the rotary table a row of the batch uses."""
        return max(self.n_new, self.q.shape[1] if self.consecutive else 1)

    @property
    def max_length(self) -> int:
        """The greatest length that a row may have before the new tokens are appended."""
        in_cache = self.capacity - self.n_new
        return in_cache if self.cos is None else min(in_cache, len(self.cos) - self.rotary_rows)

    def empty_results(self) -> tuple[Tensor, Tensor]:
        """Uninitialised tensors for the output and the LSE."""
        batch, queries, heads, _ = self.q.shape
        out = self.q.new_empty((batch, queries, heads, self.values.shape[3]), dtype=self.out_dtype)
        return out, self.q.new_empty((batch, heads, queries), dtype=torch.float32)
