"""Spans: the public way to describe any mask as a range of keys for each query."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ringflash.base.checks import whole_number
from ringflash.base.handles import handle_of, lookup


@dataclass(frozen=True, eq=False)
class SpanSet:
    """Disjoint (lo, hi) pairs, each int64, on the CPU and of shape (1 or batch, queries)."""

    pairs: tuple[tuple[Tensor, Tensor], ...]


class Spans:
    """A mask in which query `i` sees the keys `lo[i] <= j < hi[i]`.

    `lo` and `hi` are integer tensors of shape (queries,) or (batch, queries). Leaving aside queries
    that see nothing, neither may ever decrease. `a | b` sees the keys of both, which must not overlap.

    Spans are copied and checked once. Make them outside compiled code, and give every layer the same
    object: what the kernels need is cached for it.
    """

    __slots__ = ("_handle",)

    def __init__(self, lo: Tensor, hi: Tensor) -> None:
        self._handle = handle_of(SpanSet((_checked(lo, hi),)))

    def __or__(self, other: "Spans") -> "Spans":
        if not isinstance(other, Spans):
            return NotImplemented
        ours, theirs = lookup(self._handle).pairs, lookup(other._handle).pairs
        for a, b in product(ours, theirs):
            _check_disjoint(a, b)
        return _of_pairs(ours + theirs)

    def __getstate__(self) -> SpanSet:
        return lookup(self._handle)

    def __setstate__(self, state: SpanSet) -> None:
        self._handle = handle_of(state)

    @staticmethod
    def prefix_lm(tokens: int, prefix: int | Sequence[int]) -> "Spans":
        """Every token sees the first `prefix` tokens (one length, or one a row), and its past."""
        tokens = whole_number("tokens", tokens)
        is_by_row = isinstance(prefix, Sequence) or getattr(prefix, "ndim", 0) > 0
        by_row: Any = prefix if is_by_row else [prefix]
        lengths = [whole_number("prefix", n) for n in by_row]
        if max(lengths, default=0) > tokens:
            raise ValueError(f"A prefix of {max(lengths)} tokens does not fit in {tokens} tokens.")
        hi = torch.maximum(_positions(tokens) + 1, torch.tensor(lengths, device="cpu")[:, None])
        return Spans(torch.zeros_like(hi), hi)

    @staticmethod
    def chunked(tokens: int, chunk: int) -> "Spans":
        """A token sees its own chunk of `chunk` tokens: all of it, unless the call is causal."""
        chunk = whole_number("chunk", chunk, least=1)
        lo = _positions(tokens) // chunk * chunk
        return Spans(lo, (lo + chunk).clamp(max=tokens))

    @staticmethod
    def first_and_window(tokens: int, first: int, window: int) -> "Spans":
        """A token sees the `first` tokens and the last `window` up to itself, but no later token."""
        hi = _positions(tokens) + 1
        start = hi.clamp(max=whole_number("first", first))
        recent = torch.maximum(hi - whole_number("window", window, least=1), start)
        return Spans(torch.zeros_like(hi), start) | Spans(recent, hi)

    @staticmethod
    def shared_prompt(prompt: int, answers: Sequence[int]) -> "Spans":
        """A prompt, then answers of these lengths. Each token sees the prompt and its own past."""
        lengths = [whole_number("prompt", prompt), *(whole_number("An answer's length", n) for n in answers)]
        counts = torch.tensor(lengths, device="cpu")
        hi = _positions(sum(lengths)) + 1
        start = (counts.cumsum(0) - counts).repeat_interleave(counts)
        own = torch.where(hi > prompt, start, prompt)
        return Spans(torch.zeros_like(hi), hi.clamp(max=prompt)) | Spans(own, hi.clamp(min=prompt))


def _of_pairs(pairs: tuple[tuple[Tensor, Tensor], ...]) -> Spans:
    spans = object.__new__(Spans)
    spans.__setstate__(SpanSet(pairs))
    return spans


def _positions(tokens: int) -> Tensor:
    return torch.arange(whole_number("tokens", tokens), device="cpu")


def is_integer_tensor(x: Any) -> bool:
    return isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def _checked(lo: Tensor, hi: Tensor) -> tuple[Tensor, Tensor]:
    for name, x in (("lo", lo), ("hi", hi)):
        if not is_integer_tensor(x):
            raise TypeError(f"Spans takes integer tensors, but {name} is {getattr(x, 'dtype', type(x))}.")
    if lo.shape != hi.shape or lo.ndim not in (1, 2):
        raise ValueError(
            f"lo has shape {tuple(lo.shape)} and hi {tuple(hi.shape)}: "
            "both must be (queries,), or both (batch, queries)."
        )
    lo, hi = (torch.atleast_2d(x).to("cpu", torch.int64, copy=True) for x in (lo, hi))
    live = lo < hi
    _refuse(lo > hi, "lo is greater than hi at {}. For a query that sees nothing, make them equal.")
    _refuse(live & (lo < 0), "lo is negative at {}. Keys are numbered from 0.")
    for name, x in (("lo", lo), ("hi", hi)):
        _refuse(
            live & (x < (x * live).cummax(1).values),
            f"{name} decreases at {{}}. Split the mask into spans that never do, and join them with |.",
        )
    return lo, hi


def _check_disjoint(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> None:
    (rows_a, queries_a), (rows_b, queries_b) = a[0].shape, b[0].shape
    if queries_a != queries_b or (rows_a != rows_b and 1 not in (rows_a, rows_b)):
        raise ValueError(f"Spans of shapes {(rows_a, queries_a)} and {(rows_b, queries_b)} cannot be joined.")
    _refuse(
        torch.maximum(a[0], b[0]) < torch.minimum(a[1], b[1]),
        "The spans overlap at {}, so a key would count twice. Shorten one of them.",
    )


def _refuse(wrong: Tensor, message: str) -> None:
    if wrong.any():
        row, query = wrong.nonzero()[0].tolist()
        raise ValueError(message.format(f"query {query}" + (f" of row {row}" if len(wrong) > 1 else "")))
