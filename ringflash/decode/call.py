"""`decode`: the choice of back end, and the custom operators that torch.compile sees."""

import functools
from typing import Any

import torch
from torch import Tensor

from ringflash.checks import flag
from ringflash.decode import eager, prefill
from ringflash.decode.arguments import Cache, Rotary, Window, checked_step
from ringflash.decode.step import FP8, Step
from ringflash.kernels.choice import refusal


def decode(
    q: Tensor,
    cache: Cache,
    lengths: Tensor | int | None = None,
    *,
    starts: Tensor | None = None,
    new: tuple[Tensor, Tensor] | None = None,
    rotary: Rotary | None = None,
    positions: tuple[Tensor, Tensor] | None = None,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    splits: int | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention of a few queries a row over a cache. It has no backward.

    With fewer than 128 queries a row, or in a CUDA graph, it never waits for the GPU. More queries go
    to the training kernels, for which `lengths` and `starts` are read on the host.

    Args:
        q: (batch, queries, heads, dim). The last query stands at the row's last filled slot.
        cache: the keys and values.
        lengths: the filled slots of each row, before `new`. The default is all of them.
        starts: (batch,). Slots before these are padding.
        new: keys and values to write into the next slots, and to attend to. Advance `lengths` yourself.
        rotary: turn the new keys by their slots, and query `i` by slot `lengths + i`. With neither
            `causal` nor `window`, every query turns by slot `lengths`.
        positions: of the queries, (batch, queries), and of the slots, (batch, slots). Masks and ALiBi use
            these in place of slot numbers, so that a cache may hold any share of a longer sequence.
        causal: see no later key.
        window: see only keys less than this many positions away; or a pair, for before and after.
        scale: the factor on q . k. The default is 1 / sqrt(dim).
        softcap: replace each scaled score s by softcap * tanh(s / softcap).
        alibi_slopes: (heads,) or (batch, heads). Subtracts slope * distance from each score.
        sinks: (heads,). One more logit in each softmax, with no value.
        splits: into how many parts the kernel cuts a row's keys. The default fills the GPU.
        out_dtype: the output's dtype, if not q's. Parts to be merged are best kept in float32.
        return_lse: also return the log-sum-exp, fp32 (batch, heads, queries).
        backend: "portable" or "eager". The default is the fastest that fits.

    Returns:
        The output, (batch, queries, heads, dim of the values). A query that sees no key gives zeros. A
        row whose length or page is outside the cache touches no memory there, and gives NaN.
    """
    step = checked_step(
        q, cache, lengths, starts=starts, new=new, rotary=rotary, positions=positions, causal=causal,
        window=window, scale=scale, softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks, splits=splits,
        out_dtype=out_dtype,
    )  # fmt: skip
    flag("return_lse", return_lse)
    out, lse = run(step, backend)
    return (out, lse) if return_lse else out


def run(step: Step, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of a checked step."""
    if backend not in (None, "portable", "eager"):
        raise ValueError(f"For decoding, backend must be None, 'portable' or 'eager', not {backend!r}.")
    # An operator costs more to call, but can be traced, and raises if a backward pass reaches it.
    if torch.compiler.is_compiling() or wants_gradient(step):
        return (_reading if step.new_keys is None else _appending)(*step, backend)
    return _run(*step, backend)


def wants_gradient(step: Step) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in step)


def _run(*arguments: Any) -> tuple[Tensor, Tensor]:
    step, backend = Step(*arguments[:-1]), arguments[-1]
    nothing_to_read = not (step.q.numel() and step.capacity)
    if prefill.suits(step) and not nothing_to_read:
        return prefill.run(step, backend)
    if backend == "eager" or nothing_to_read or not (backend or step.q.is_cuda):
        return eager.run(step)
    if (reason := _refusal(step, chosen=backend is not None)) is None:
        from ringflash.decode import portable

        return portable.run(step)
    if backend is not None:
        raise ValueError(f"The portable back end cannot run this call: {reason}.")
    return eager.run(step)


def _refusal(step: Step, chosen: bool) -> str | None:
    """Why the Triton kernels cannot run the step, if they cannot."""
    if step.keys.dtype == FP8 and step.q.is_cuda and not has_fp8(step.q.device):
        return "it needs an Ada GPU or later for an FP8 cache"
    return refusal("portable", step.q, step.values, chosen)


@functools.cache
def has_fp8(device: torch.device) -> bool:
    """Whether the kernels can read an FP8 cache on this device."""
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)
    )


def _operator(name: str, written: tuple[str, ...]) -> Any:
    kinds = {
        Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt", int | None: "SymInt?", bool: "bool",
        float: "float", float | None: "float?", torch.dtype: "ScalarType",
    }  # fmt: skip
    arguments = ", ".join(
        f"Tensor({field}!) {field}" if field in written else f"{kinds[kind]} {field}"
        for field, kind in Step.__annotations__.items()
    )
    schema = f"({arguments}, str? backend) -> (Tensor, Tensor)"
    operator = torch.library.custom_op(f"ringflash::{name}", _run, mutates_args=written, schema=schema)
    operator.register_fake(lambda *arguments: Step(*arguments[:-1]).empty_results())
    return operator


_reading = _operator("decode", ())
_appending = _operator("append_and_decode", ("keys", "values"))
