"""Attention's two passes, joined by autograd and registered as custom operators.

Arguments are flat and already checked. Eager calls run the passes directly, which is quicker;
torch.compile and dispatch modes see the operators `ringflash::attention` and its backward.

`intercept` puts a wrapper around every forward pass. That lets a checkpoint keep attention's results
and hand them back when it recomputes, and a guard can inspect them.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringflash.base import timing
from ringflash.base.handles import host_operator, lookup
from ringflash.base.masks.spec import MaskSpec
from ringflash.kernels import choose_backend
from ringflash.kernels.contract import Attention, AttentionParams, Backend, BackwardInputs, Result
from ringflash.kernels.local import local_attention
from ringflash.ring.loop import RingAttention
from ringflash.ring.plan.cache import PlanCache
from ringflash.ring.ulysses import UlyssesAttention


class Call(NamedTuple):
    """One call of attention, as the flat arguments of its operators."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    slopes: Tensor | None
    seed: Tensor | None
    documents: Tensor | None  # (1 or batch, documents), on the CPU
    layout: Tensor | None  # a handle of the layout's `PlanCache`
    spans: Tensor | None  # a handle of a `SpanSet`
    causal: bool
    window: int | None
    scale: float
    softcap: float | None
    dropout: float
    seed_is_random: bool
    fp8: bool
    deterministic: bool
    tolerance: float  # of a sampled backward pass, or 0
    record_size: int  # the bytes that forward keeps for that
    backend: str | None

    def resolve(self) -> tuple[Attention, AttentionParams, Backend]:
        """Choose what runs this call (one device, a ring, or a ring of Ulysses groups), and its back end."""
        documents = None if self.documents is None else tuple(map(tuple, self.documents.tolist()))
        mask = MaskSpec(
            self.causal, self.window, documents, None if self.spans is None else lookup(self.spans)
        )
        deterministic = self.deterministic or torch.are_deterministic_algorithms_enabled()
        params = AttentionParams(
            self.scale,
            self.softcap,
            self.slopes,
            self.sinks,
            self.dropout,
            self.seed,
            deterministic,
            fp8=self.fp8,
            tolerance=self.tolerance,
        )
        backend = choose_backend(self.q, self.v, self.backend, params)
        if self.tolerance and deterministic and backend.NAME == "hopper":
            raise ValueError(
                "The hopper back end cannot make sampled_backward deterministic, which `deterministic` or "
                "torch.use_deterministic_algorithms asks for. Drop one, or pass backend='portable'."
            )
        if self.layout is None:
            return local_attention(mask, self.q, self.k), params, backend
        compared = params._replace(seed=None) if self.seed_is_random else params
        plans: PlanCache = lookup(self.layout)
        ring = RingAttention(plans.comm, *plans.get(mask, self.q, self.k, self.v, compared))
        return ring if plans.partition.head_parallel == 1 else UlyssesAttention(ring), params, backend


_SEED = Call._fields.index("seed")
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? slopes, Tensor? seed, Tensor? documents, "
    "Tensor? layout, Tensor? spans, bool causal, SymInt? window, float scale, float? softcap, "
    "float dropout, bool seed_is_random, bool fp8, bool deterministic, float tolerance, "
    "SymInt record_size, str? backend"
)

ForwardPass = Callable[[Call], list[Tensor]]
Wrapper = Callable[[ForwardPass, Call], list[Tensor]]
_wrappers: ContextVar[tuple[Wrapper, ...]] = ContextVar("wrappers", default=())


@contextmanager
def intercept(wrapper: Wrapper) -> Iterator[None]:
    """In this thread, run `wrapper(forward_pass, call)` in place of `forward_pass(call)`.

    Both return [out, lse]. With dropout or sampling they add the seed that was used, and with sampling the
    record. These tensors join the autograd graph, so a wrapper that stores them must `detach()` them, and
    again when it returns them.
    """
    token = _wrappers.set((*_wrappers.get(), wrapper))
    try:
        yield
    finally:
        _wrappers.reset(token)


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp, both differentiable."""
    if _traced():
        outputs = _forward_op(*call)
    elif torch.is_grad_enabled():
        outputs = _AttentionFunction.apply(call.q, call.k, call.v, call.sinks, call)
    else:
        outputs = _wrapped_forward_pass()(call)
    return _DropoutFactor.apply(outputs[0], call.dropout) if call.dropout else outputs[0], outputs[1]


class _DropoutFactor(torch.autograd.Function):
    """Divides the output by 1 - dropout. `_backward_pass` divides the weights, so dout is not rounded again.

    Backward uses the undivided output. Where one key has all the weight, nothing else cancels dP exactly.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, dropout: float) -> Tensor:
        return out * (1 / (1 - dropout))

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        return dout, None


def _traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _forward_pass(call: Call) -> list[Tensor]:
    with torch.cuda.device_of(call.q):
        attention, params, backend = call.resolve()
        with timing.timed(timing.FORWARD, (call, attention, backend)):
            if call.seed is None:
                return list(attention.forward(call.q, call.k, call.v, params, backend))
            seed = attention.shared_seed(call.seed) if call.seed_is_random and call.dropout else call.seed
            records, params = _new_records(call), params._replace(seed=seed)
            record = records[0] if records and attention.is_worth_sampling(call.q) else None
            result = attention.forward(call.q, call.k, call.v, params, backend, record)
            return [*result, seed.clone(), *records]


def _new_records(call: Call) -> list[Tensor]:
    """The record, if the call asks for sampling. A trace cannot tell whether it will be filled."""
    return [call.q.new_empty(call.record_size, dtype=torch.uint8)] if call.tolerance else []


def _wrapped_forward_pass() -> ForwardPass:
    forward_pass: ForwardPass = _forward_pass
    for wrapper in _wrappers.get():
        forward_pass = partial(wrapper, forward_pass)
    return forward_pass


def _backward_pass(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, record: Tensor | None, *arguments: Any
) -> list[Tensor]:
    call = Call(*arguments)
    if call.dropout:  # The weights are exp(score - lse). lse itself has no factor, so dlse must cancel it.
        lse, dlse = lse + math.log1p(-call.dropout), None if dlse is None else dlse * (1 - call.dropout)
    with torch.cuda.device_of(call.q):
        attention, params, backend = call.resolve()
        with timing.timed(timing.BACKWARD, (call, attention, backend)):
            record = record if call.tolerance and attention.is_worth_sampling(call.q) else None
            inputs = BackwardInputs(call.q, call.k, call.v, Result(out, lse), dout, dlse, record)
            dq, dk, dv, dsinks = attention.backward(inputs, params, backend)
    return [dq, dk, dv] if dsinks is None else [dq, dk, dv, dsinks]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*output[:2], *inputs[:_SEED], *output[2:])
    ctx.rest = inputs[_SEED + 1 :]  # Not saved: a hook's copy of a handle would not keep its object alive.
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: Any) -> tuple[Tensor | None, ...]:
    saved: list[Any] = [*ctx.saved_tensors, None, None]  # The seed and the record are not always there.
    out, lse, q, k, v, sinks, slopes, seed, record = saved[:9]
    dout = torch.zeros_like(out) if gradients[0] is None else gradients[0]
    arguments = q, k, v, sinks, slopes, seed, *ctx.rest
    backward_pass = _backward_op if _traced() else _backward_pass
    results = backward_pass(out, lse, dout, gradients[1], record, *arguments)
    return (*results, *[None] * (len(arguments) - len(results)))


class _AttentionFunction(torch.autograd.Function):
    """The eager path. Autograd spends time on each argument, so only those with gradients are spelt out."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: Call
    ) -> tuple[Tensor, ...]:
        outputs = _wrapped_forward_pass()(call)
        _save(ctx, call, outputs)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_differentiate(ctx, gradients)[:4], None


_forward_op = host_operator(
    "ringflash::attention",
    lambda *arguments: _wrapped_forward_pass()(Call(*arguments)),
    schema=f"({_ARGUMENTS}) -> Tensor[]",
)
_backward_op = host_operator(
    "ringflash::attention_backward",
    _backward_pass,
    schema=f"(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, Tensor? record, {_ARGUMENTS}) -> Tensor[]",
)
_forward_op.register_autograd(_differentiate, setup_context=_save)


@_forward_op.register_fake
def _forward_shapes(*arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    batch, tokens, heads, _ = call.q.shape
    out = call.q.new_empty(batch, tokens, heads, call.v.shape[3])
    lse = call.q.new_empty(batch, heads, tokens, dtype=torch.float32)
    return [out, lse] if call.seed is None else [out, lse, torch.empty_like(call.seed), *_new_records(call)]


@_backward_op.register_fake
def _backward_shapes(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Any, record: Any, *arguments: Any
) -> list[Tensor]:
    call = Call(*arguments)
    return [x.new_empty(x.shape) for x in (call.q, call.k, call.v, call.sinks) if x is not None]
