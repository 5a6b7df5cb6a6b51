"""`recurrence` and `causal_conv`: the layers of hybrid models, on packed documents and across a ring."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringflash.base.checks import flag, instance_of, real_number, whole_number
from ringflash.base.handles import lookup, uncompiled
from ringflash.base.masks.spec import MaskSpec
from ringflash.distributed.signatures import signature_of
from ringflash.distributed.transport import Communicator
from ringflash.kernels.contract import DTYPES
from ringflash.kernels.recurrent import eager
from ringflash.kernels.recurrent.choice import choose_backend
from ringflash.kernels.recurrent.contract import ScanInputs
from ringflash.ops.attention import checked_documents, in_compute_dtype
from ringflash.ring import Layout
from ringflash.ring.partition import partition_tokens
from ringflash.ring.plan.cache import PlanCache
from ringflash.ring.recurrence.halo import Halos
from ringflash.ring.recurrence.runs import plan_on_runs
from ringflash.ring.recurrence.stitching import Stitching

Documents = Sequence[int] | Sequence[Sequence[int]] | Tensor


@uncompiled
def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor | None = None,
    *,
    documents: Documents | None = None,
    layout: Layout | None = None,
    scale: float | None = None,
    normalize: bool = False,
    backend: str | None = None,
) -> Tensor:
    """A gated linear recurrence: the gated delta rule, Kimi delta attention, Mamba-2 and their like.

    Each head has a state S of shape (key_dim, value_dim), which is zero before a document.
    For each token, `S = exp(decay) * S`, then `S += outer(k, write)`, and the output is `scale * q @ S`.
    With `beta`, `write = beta * (v - k @ S)`, which is the delta rule. Without, `write = v`, as in Mamba-2.

    Args:
        q, k: (batch, tokens, key heads, key_dim). Each key head serves the same number of consecutive heads.
        v: (batch, tokens, heads, value_dim).
        decay: logarithms, so at most 0: (batch, tokens, heads), or with a last dimension of key_dim.
        beta: (batch, tokens, heads).
        documents, layout: as for `attention`. Padding gives zeros.
        scale: the default is 1 / sqrt(key_dim).
        normalize: divide q and k by their L2 norms first.
        backend: "fla" or "eager". The default is the fastest that fits.
    """
    _check_scan(ScanInputs(q, k, v, decay, beta))
    q, k, v = in_compute_dtype(q, k, v)
    scale = k.shape[3] ** -0.5 if scale is None else real_number("scale", scale)
    options: dict[str, Any] = {"scale": scale, "normalize": flag("normalize", normalize)}
    kernel = partial(choose_backend(v, backend, k.shape[3]).scan, **options)
    shapes = {"keys": tuple(k.shape[2:]), "values": tuple(v.shape[2:]), "decay": tuple(decay.shape[2:])}
    call = signature_of(**shapes, **options, delta_rule=beta is not None, batch=len(v), dtype=v.dtype)

    def scan_row(plans: PlanCache, *tensors: Tensor | None) -> Tensor:
        inputs = ScanInputs._make(x if x is None else x.contiguous() for x in tensors)
        stitching, signature = _planned(plans, inputs.v, call, Stitching)
        return stitching.scan(kernel, inputs, signature)

    return _by_row(scan_row, [q, k, v, decay.float(), beta], documents, layout)


@uncompiled
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    documents: Documents | None = None,
    layout: Layout | None = None,
    dilation: int = 1,
    silu: bool = False,
    backend: str | None = None,
) -> Tensor:
    """A short causal convolution of each channel, with zeros before a document.

    Args:
        x: (batch, tokens, channels). The result has its shape and dtype.
        weight: (channels, width). The last column multiplies the token itself, as in `nn.Conv1d`.
        bias: (channels,).
        documents, layout: as for `attention`. Padding gives zeros.
        dilation: the distance between the tokens of a window.
        silu: apply SiLU to the result, in the same kernel.
        backend: "fla" or "eager". The default is the fastest that fits.
    """
    _check_convolution(x, weight, bias)
    dilation = whole_number("dilation", dilation, least=1)
    options: dict[str, Any] = {"dilation": dilation, "silu": flag("silu", silu)}
    padded, valid = (
        partial(function, weight=weight, bias=bias, **options)
        for function in (choose_backend(x, backend).convolve, eager.convolve_after)
    )
    call = signature_of(weight=tuple(weight.shape), **options, batch=len(x), dtype=x.dtype)

    def convolve_row(plans: PlanCache, row: Tensor) -> Tensor:
        halos, signature = _planned(plans, row, call, Halos, (weight.shape[1] - 1) * dilation)
        return halos.convolve(padded, valid, row, signature)

    return _by_row(convolve_row, [x], documents, layout)


def _planned(
    plans: PlanCache, x: Tensor, call: dict[str, str], kind: Callable[..., Any], *options: int
) -> Any:
    """Return the layout's cached `Stitching` or `Halos`, and the signature that the ranks compare."""
    if plans.signature.get("strategy") == "striped" and plans.partition.size > 1:
        raise ValueError(
            "Recurrent and convolutional layers cannot run on a 'striped' layout, which cuts a document "
            "after every token. Use 'balanced', 'zigzag' or 'contiguous'."
        )

    return plan_on_runs(plans, x, call, kind, *options)


def _by_row(run: Callable[..., Tensor], tensors: list[Any], documents: Any, layout: Layout | None) -> Tensor:
    """Call `run(plans, *tensors)` on one batch row at a time. Padding is zeroed in inputs and output."""
    shape, device = tensors[0].shape[:2], tensors[0].device
    lengths = checked_documents(documents, layout)
    if layout is None:  # Without a ring, the rows are joined into one sequence.
        rows = ((shape[1],),) if lengths is None else tuple(map(tuple, lengths.tolist()))
        plans, padding = _packed_rows(rows, *shape, device)
        tensors = [x if x is None else x.flatten(0, 1)[None] for x in tensors]
    else:
        plans = lookup(instance_of("layout", layout, Layout).handle)
        real = sum(plans.partition.document_lengths)
        is_padded = len(plans.positions) == shape[1] > 0 and plans.positions[-1] >= real
        padding = layout.positions.to(device) >= real if is_padded else None

    def zeroed(x: Any) -> Any:
        return x if x is None or padding is None else x.masked_fill(padding.view(-1, *[1] * (x.ndim - 2)), 0)

    with torch.cuda.device_of(tensors[0]), torch.autocast(device.type, enabled=False):
        if len(tensors[0]) == 1:
            out = run(plans, *map(zeroed, tensors))
        else:
            rows_of = ([None] * shape[0] if x is None else zeroed(x).split(1) for x in tensors)
            out = torch.cat([run(plans, *row) for row in zip(*rows_of, strict=True)])
    return zeroed(out).reshape(*shape, *out.shape[2:])


@functools.lru_cache(maxsize=8)
def _packed_rows(
    documents: tuple[tuple[int, ...], ...], batch: int, tokens: int, device: torch.device
) -> tuple[PlanCache, Tensor | None]:
    """Plan a batch as one sequence, with each row's padding as a document. Also return the padding's mask."""
    MaskSpec(documents=documents).check(batch, tokens, tokens)
    rows = documents * batch if len(documents) == 1 else documents
    lengths = [length for row in rows for length in (*row, tokens - sum(row))]
    plans = PlanCache(Communicator((0,), 0), partition_tokens(batch * tokens, 1, lengths), {})
    ends = torch.tensor([sum(row) for row in rows], dtype=torch.int64, device="cpu")
    with torch.inference_mode(False):  # It is kept for later calls, which may save it for backward.
        padding = (torch.arange(tokens, device="cpu") >= ends[:, None]).flatten()
        return plans, padding.to(device) if padding.any() else None


def _check_scan(inputs: ScanInputs) -> None:
    given = {name: x for name, x in inputs._asdict().items() if x is not None or name != "beta"}
    _check_tensors(given)
    q, k, v, decay, *beta = (tuple(x.shape) for x in given.values())
    if not (len(k) == len(v) == 4 and q == k and k[:2] == v[:2] and min(*k[2:], *v[2:]) and v[2] % k[2] == 0):
        raise ValueError(
            f"q, k and v have shapes {q}, {k} and {v}. q and k must be (batch, tokens, key heads, key_dim), "
            "and v (batch, tokens, a multiple of the key heads, value_dim)."
        )
    if decay not in (v[:3], (*v[:3], k[3])):
        raise ValueError(f"decay has shape {decay}, but must be {v[:3]} or {(*v[:3], k[3])}.")
    if beta and beta[0] != v[:3]:
        raise ValueError(f"beta has shape {beta[0]}, but must be {v[:3]}.")


def _check_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    _check_tensors({"x": x, "weight": weight} | ({} if bias is None else {"bias": bias}))
    if x.ndim != 3 or weight.ndim != 2 or len(weight) != x.shape[2] or not weight.numel():
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}, but they must be "
            "(batch, tokens, channels) and (channels, width). From an nn.Conv1d, pass weight.squeeze(1)."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but must be ({len(weight)},).")


def _check_tensors(tensors: dict[str, Any]) -> None:
    first_name, first = next(iter(tensors.items()))
    for name, x in tensors.items():
        if instance_of(name, x, Tensor).dtype not in DTYPES:
            raise TypeError(f"{name} is {x.dtype}, but must be bfloat16, float16 or float32.")
        if x.device != first.device:
            raise ValueError(f"{name} is on {x.device} and {first_name} on {first.device}. Use one device.")
