"""Run a function of single tokens, such as an MLP, a tile at a time, keeping only its input."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import get_device_states, set_device_states

TILE_TOKENS = 8192

TokenWise = Callable[..., Tensor]


def tiled(function: TokenWise, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> Tensor:
    """`function(*inputs)`, for inputs with a row per token and a result shaped like the first.

    `parameters` are all other tensors that need a gradient. Each gets it once, however many tiles
    there are, so ranks with different numbers of tokens still reduce gradients in the same order.
    """
    if not torch.is_grad_enabled():
        return _forward(function, inputs)
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    anchor = _Backward.apply(function, len(inputs), *inputs, *trained)
    return _Forward.apply(anchor, function, tuple(inputs))


def _tiles(tokens: int) -> list[slice]:
    return [slice(start, start + TILE_TOKENS) for start in range(0, tokens, TILE_TOKENS)]


def _forward(function: TokenWise, inputs: Sequence[Tensor]) -> Tensor:
    if len(inputs[0]) <= TILE_TOKENS:
        return function(*inputs)
    first, *others = _tiles(len(inputs[0]))
    part = function(*(x[first] for x in inputs))
    result = part.new_empty(inputs[0].shape)
    result[first] = part
    for rows in others:
        result[rows] = function(*(x[rows] for x in inputs))
    return result


class _Forward(torch.autograd.Function):
    """Computes the values. It is applied after `_Backward`, and saves nothing.

    A checkpoint stops recomputing at the last tensor saved, so it never runs this a second time.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, function: TokenWise, inputs: Sequence[Tensor]) -> Tensor:
        return _forward(function, inputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream, None, None


class _Backward(torch.autograd.Function):
    """Computes the gradients. Its result is a placeholder of the right shape that takes no memory."""

    @staticmethod
    def forward(ctx: Any, function: TokenWise, count: int, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors[:count])
        # Not saved: a hook would hand back copies, and `function` uses these very objects.
        ctx.function, ctx.parameters = function, tensors[count:]
        ctx.conditions = _Conditions(tensors[0])
        return tensors[0].new_empty(()).expand_as(tensors[0])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, parameters = ctx.saved_tensors, ctx.parameters
        needed = [i for i in range(len(inputs)) if ctx.needs_input_grad[2 + i]]
        results = {i: torch.empty_like(inputs[i]) for i in needed}
        sums = [torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in parameters]
        with ctx.conditions.random_state():
            for rows in _tiles(len(upstream)):
                tile = [x[rows].detach().requires_grad_(i in needed) for i, x in enumerate(inputs)]
                with torch.enable_grad(), ctx.conditions.autocast:
                    part = ctx.function(*tile)
                sources = [*(tile[i] for i in needed), *parameters]
                found = torch.autograd.grad(part, sources, upstream[rows], materialize_grads=True)
                for i, gradient in zip(needed, found, strict=False):
                    results[i][rows] = gradient
                for total, gradient in zip(sums, found[len(needed) :], strict=True):
                    total += gradient
        return None, None, *(results.get(i) for i in range(len(inputs))), *sums


class _Conditions:
    """The autocast mode and random state under which a function first ran."""

    def __init__(self, like: Tensor) -> None:
        self._kind = kind = like.device.type
        self._host_state = torch.get_rng_state()
        self._devices, self._device_states = get_device_states(like)
        self.autocast = torch.autocast(
            kind, torch.get_autocast_dtype(kind), enabled=torch.is_autocast_enabled(kind)
        )

    @contextmanager
    def random_state(self) -> Iterator[None]:
        with torch.random.fork_rng(self._devices, device_type=self._kind):
            torch.set_rng_state(self._host_state)
            if self._devices:
                set_device_states(self._devices, self._device_states, device_type=self._kind)
            yield
