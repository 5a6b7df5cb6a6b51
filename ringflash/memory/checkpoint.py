"""Activation checkpointing that keeps attention's results, so attention never runs twice."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ringflash.memory.offload import Shelf
from ringflash.ops import Call, ForwardPass, intercept

Kept = Callable[[], Tensor]


class Checkpoint:
    """Calls a model's layers, keeping only their positional inputs and what attention returned.

    With `offload`, those wait in pinned host memory. One instance serves all layers of a model.
    """

    def __init__(self, offload: bool = False) -> None:
        self._offload = offload
        self._last_shelf: Callable[[], Shelf | None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self._offload,)

    @torch.compiler.disable  # A traced layer would call attention past `intercept`.
    def __call__(self, layer: Callable[..., Any], *inputs: Any) -> Any:
        if not torch.is_grad_enabled():
            return layer(*inputs)
        shelf = Shelf(self._last_shelf())
        self._last_shelf = weakref.ref(shelf)
        keep = shelf.park if self._offload else _hold
        with saved_tensors_hooks(keep, _take) if self._offload else nullcontext():
            result = checkpoint(partial(_Replay(keep).run, layer), *inputs, use_reentrant=False)
        shelf.release_previous()
        return result


def _hold(tensor: Tensor) -> Kept:
    return tensor.detach().detach


def _take(kept: Kept) -> Tensor:
    return kept()


class _Replay:
    """Runs a layer. The first run records attention's results, and later runs get them back."""

    def __init__(self, keep: Callable[[Tensor], Kept]) -> None:
        self._keep = keep
        self._results: list[list[Kept]] = []

    def run(self, layer: Callable[..., Any], *inputs: Any) -> Any:
        with intercept(partial(self._attend, iter(tuple(self._results)))):
            return layer(*inputs)

    def _attend(self, earlier: Iterator[list[Kept]], forward_pass: ForwardPass, call: Call) -> list[Tensor]:
        if kept := next(earlier, None):
            return [take() for take in kept]
        results = forward_pass(call)
        self._results.append([self._keep(x) for x in results])
        return results
