"""The language-model head and its loss, a tile of tokens at a time: the whole logits never exist."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringflash.ops.memory import softmax
from ringflash.ops.memory.tiles import tiled
from ringflash.ring.batch.packing import IGNORED

TILE_BYTES = 768 << 20
_SLAB = 16384  # rows of the weight's gradient computed at a time
_SPARSE = 0.75  # If fewer of the tokens have a target, it pays to copy out their rows and skip the rest.


class Head(NamedTuple):
    """Logits are `hidden @ weight.T + bias`, then `softcap * tanh(logits / softcap)`."""

    weight: Tensor
    bias: Tensor | None = None
    softcap: float | None = None


class AnyHead(NamedTuple):
    """A head that is any function of (tokens, width). Each token's logits depend on its own row alone."""

    logits: Callable[[Tensor], Tensor]
    parameters: Sequence[Tensor]  # every trainable tensor that `logits` uses
    vocabulary: int


class _Gradients(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def target_log_probs(hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
    """The log-probability of each target, or 0 where it is `IGNORED`. Backward recomputes tiles."""
    rows, arguments = _prepared(hidden, targets, head)
    picked = _LogProbs.apply(*arguments)
    if rows is not None:
        picked = picked.new_zeros(targets.numel()).index_copy(0, rows, picked)
    return picked.view(targets.shape)


def summed_loss(hidden: Tensor, targets: Tensor, head: Head, copies: Tensor | None = None) -> Tensor:
    """Cross-entropy summed over `copies` of each target. Each tile is computed once, with its gradients."""
    rows, arguments = _prepared(hidden, targets, head)
    copies = (torch.ones_like(targets) if copies is None else copies).flatten().to(hidden.device).float()
    copies = copies if rows is None else copies[rows]
    # Half-precision gradients underflow without the loss scale, which only backward knows.
    if arguments[0].dtype == torch.float16 or not torch.is_grad_enabled():
        return -(_LogProbs.apply(*arguments) * copies).sum()
    return _SummedLoss.apply(*arguments, copies)


def token_scores(
    hidden: Tensor, targets: Tensor, head: AnyHead, temperature: float = 1.0, entropy: bool = False
) -> Tensor:
    """(*targets.shape, 1 or 2): each target's log-probability and, if asked for, the entropy there.

    Both are 0 where the target is `IGNORED`. Backward runs the head on each tile again.
    """
    _check_targets(targets, hidden.shape[:-1], head.vocabulary)
    flat = targets.to(hidden.device, torch.int64).flatten()
    computed = flat != IGNORED
    computed[:1] = True  # Without any target the head must still get its gradient, of zeros.
    rows, hidden = computed.nonzero()[:, 0], hidden.flatten(0, -2)
    columns = 2 if entropy else 1
    like = hidden.new_empty(0, columns, dtype=torch.promote_types(hidden.dtype, torch.float32))
    uses_kernel = softmax.is_fused(hidden) and temperature == 1 and not entropy
    scores = tiled(
        partial(_score_tile, head, temperature, entropy),
        [hidden if len(rows) == len(flat) else hidden[rows], flat[rows]],
        head.parameters,
        # The head's steps and their gradients make about four copies, and PyTorch's softmax five in float32.
        tile_tokens=_tile_tokens(head.vocabulary * (4 * hidden.element_size() + (0 if uses_kernel else 20))),
        like=like,
    )
    return scores.new_zeros(len(flat), columns).index_copy(0, rows, scores).view(*targets.shape, -1)


def _score_tile(head: AnyHead, temperature: float, entropy: bool, hidden: Tensor, targets: Tensor) -> Tensor:
    logits = head.logits(hidden).to(hidden.device)
    if temperature != 1 or entropy:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
    scores = [softmax.picked(logits, targets)]
    if entropy:
        scores.append(torch.where(targets == IGNORED, 0, softmax.entropy(logits)))
    return torch.stack(scores, 1)


def _prepared(hidden: Tensor, targets: Tensor, head: Head) -> tuple[Tensor | None, tuple[Any, ...]]:
    """Return the rows to compute (None for all), and the arguments of the autograd functions below."""
    _check_targets(targets, hidden.shape[:-1], vocabulary=len(head.weight))
    hidden, targets = hidden.flatten(0, -2), targets.to(hidden.device, torch.int64).contiguous().flatten()
    rows = (targets != IGNORED).nonzero()[:, 0]
    sparse = len(rows) < _SPARSE * len(targets)
    if sparse:
        hidden, targets = hidden[rows], targets[rows]
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
    bias = None if head.bias is None else head.bias.to(dtype)
    return rows if sparse else None, (hidden.to(dtype), head.weight.to(dtype), bias, targets, head.softcap)


def _check_targets(targets: Tensor, shape: torch.Size, vocabulary: int) -> None:
    if targets.shape != shape or targets.is_floating_point():
        raise ValueError(
            f"The labels are {targets.dtype} of shape {tuple(targets.shape)}: "
            f"pass one integer per token, shape {tuple(shape)}."
        )
    wrong = targets[(targets >= vocabulary) | ((targets < 0) & (targets != IGNORED))]
    if len(wrong):
        raise ValueError(
            f"The label {int(wrong[0])} is outside the vocabulary of {vocabulary:,}. "
            f"Use the model's own tokenizer, and {IGNORED} for a token without a target."
        )


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softcap: float | None
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.softcap = softcap
        return _run_tiles(hidden, targets, Head(weight, bias, softcap))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        head = Head(weight, bias, ctx.softcap)
        gradients = _allocate(hidden, head, ctx.needs_input_grad)
        _run_tiles(hidden, targets, head, upstream.contiguous(), gradients)
        return *gradients, None, None


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        softcap: float | None,
        copies: Tensor,
    ) -> Tensor:
        head = Head(weight, bias, softcap)
        gradients = _allocate(hidden, head, ctx.needs_input_grad)
        loss = -(_run_tiles(hidden, targets, head, -copies, gradients) * copies).sum()
        ctx.save_for_backward(*gradients)
        ctx.dtype = hidden.dtype
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factor = upstream.reshape(1)  # Without a dimension it would be rounded to bfloat16 first.
        scaled = [
            None if x is None else torch.mul(x, factor, out=torch.empty_like(x, dtype=ctx.dtype))
            for x in ctx.saved_tensors
        ]
        return *scaled, None, None, None


def _allocate(hidden: Tensor, head: Head, needed: tuple[bool, ...]) -> _Gradients:
    """Allocate the gradients. Sums over tiles are float32, so that their error does not grow with length."""
    exact = torch.promote_types(hidden.dtype, torch.float32)
    return _Gradients(
        hidden.new_empty(hidden.shape) if needed[0] else None,
        hidden.new_zeros(head.weight.shape, dtype=exact) if needed[1] else None,
        hidden.new_zeros(len(head.weight), dtype=exact) if needed[2] else None,
    )


def _run_tiles(
    hidden: Tensor,
    targets: Tensor,
    head: Head,
    upstream: Tensor | None = None,
    gradients: _Gradients | None = None,
) -> Tensor:
    """The targets' log-probabilities. Given their gradient `upstream`, it fills `gradients`."""
    temporaries = 0 if softmax.is_fused(hidden) else 12  # three float32 copies
    size = _tile_tokens(len(head.weight) * (hidden.element_size() + temporaries))
    buffer = hidden.new_empty(min(size, len(hidden)), len(head.weight))
    picked = hidden.new_empty(len(hidden), dtype=torch.promote_types(hidden.dtype, torch.float32))
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = torch.mm(hidden[rows], head.weight.T, out=buffer[: len(hidden) - start])
            if head.bias is not None:
                logits += head.bias
            factors = None if upstream is None else upstream[rows]
            picked[rows] = softmax.pick(logits, targets[rows], head.softcap, factors)
            if gradients is not None:
                _add_tile(gradients, logits, rows, hidden, head.weight)
    return picked


def _add_tile(into: _Gradients, tile: Tensor, rows: slice, hidden: Tensor, weight: Tensor) -> None:
    if into.hidden is not None:
        torch.mm(tile, weight, out=into.hidden[rows])
    if into.weight is not None and tile.is_cuda and tile.itemsize == 2:  # The matmul adds in float32 itself.
        torch.addmm(into.weight, tile.T, hidden[rows], out_dtype=torch.float32, out=into.weight)
    elif into.weight is not None:
        for total, slab in zip(into.weight.split(_SLAB), tile.T.split(_SLAB), strict=True):
            total += slab @ hidden[rows]
    if into.bias is not None:
        into.bias.add_(tile.sum(0, dtype=into.bias.dtype))


def _tile_tokens(bytes_per_token: int) -> int:
    tokens = TILE_BYTES // bytes_per_token
    return tokens // 128 * 128 or max(tokens, 1)
