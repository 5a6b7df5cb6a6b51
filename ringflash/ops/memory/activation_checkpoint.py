"""Activation checkpointing that keeps attention's results, so attention never runs twice."""

import operator
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ringflash.ops.autograd import Call, ForwardPass, intercept
from ringflash.ops.memory.arena import HostArena
from ringflash.ops.memory.offload import LayerOffload

Kept = Callable[[], Tensor]


class ActivationCheckpoint:
    """Calls a model's layers, keeping only their positional inputs and what attention returned.

    With `offload`, those are kept in pinned host memory. One instance serves all layers of a model.
    """

    def __init__(self, offload: bool = False) -> None:
        self.offload = offload
        self._arenas: dict[torch.device, HostArena] = {}
        self._last_layer: Callable[[], LayerOffload | None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return ActivationCheckpoint, (self.offload,)

    def __call__(self, layer: Callable[..., Any], *inputs: Any) -> Any:
        if not torch.is_grad_enabled():
            return layer(*inputs)
        if torch.compiler.is_compiling() and not self.offload:
            return checkpoint(layer, *inputs, use_reentrant=False, context_fn=_kept_results)
        return self._uncompiled(layer, *inputs)

    @torch.compiler.disable
    def _uncompiled(self, layer: Callable[..., Any], *inputs: Any) -> Any:
        offloaded = LayerOffload(self._last_layer(), self._arenas)
        self._last_layer = weakref.ref(offloaded)
        keep = offloaded.offload if self.offload else _hold
        with saved_tensors_hooks(keep, operator.call) if self.offload else nullcontext():
            result = checkpoint(partial(_Replay(keep).run, layer), *inputs, use_reentrant=False)
        offloaded.release_previous()
        return result


def allowing_side_effects() -> AbstractContextManager[object]:
    """Let torch.compile take a checkpointed layer whole even if it has side effects, as hooks do.

    They then happen in the forward pass alone, and not again in the recomputation.
    """
    if torch.compiler.is_compiling():
        return nullcontext()
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def _kept_results() -> Any:
    """Tells torch.compile what not to recompute: attention, and a whole tensor's maximum.

    A float8 matmul scales each operand by its maximum, which is one number but takes a pass to find.
    """
    return create_selective_checkpoint_contexts(
        [torch.ops.ringflash.attention.default, torch.ops.aten.max.default]
    )


def _hold(tensor: Tensor) -> Kept:
    return tensor.detach().detach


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
