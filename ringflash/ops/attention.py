"""`attention` and `merge`: what the arguments mean, and the checks on them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ringflash.base.checks import (
    checked_softcap,
    checked_tolerance,
    flag,
    instance_of,
    real_number,
    whole_number,
)
from ringflash.base.masks.spans import Spans, is_integer_tensor
from ringflash.distributed.dtensors import HeadShards, is_dtensor
from ringflash.kernels.choice import checked_backend, is_fp8
from ringflash.kernels.contract import DTYPES
from ringflash.kernels.sampling.record import record_size
from ringflash.ops.autograd import Call, attend
from ringflash.ring import Layout


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    documents: Sequence[int] | Sequence[Sequence[int]] | Tensor | None = None,
    layout: Layout | None = None,
    spans: Spans | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    precision: str | None = None,
    deterministic: bool = False,
    sampled_backward: bool | float = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Exact attention over tensors of shape (batch, tokens, heads, dim), with any strides.

    Args:
        q: the queries. Their heads must be a multiple of the keys'. With tensor parallelism, q, k and v may
            be DTensors that are sharded by heads, and the results are too.
        k: the keys.
        v: the values, whose `dim` may differ from the keys'.
        causal: see no later key. The last query is aligned with the last key.
        window: see only keys less than this many positions away.
        documents: lengths of the documents packed in every row, or a list of them for each row.
            Tokens past their sum are padding.
        layout: q, k and v are this rank's shards of a longer sequence; see `Ring.layout`.
        spans: any other mask, over the whole sequence. All mask options intersect.
        scale: the factor on q . k. The default is 1 / sqrt(dim).
        softcap: replace each scaled score s by softcap * tanh(s / softcap).
        alibi_slopes: (heads,) or (batch, heads). Subtracts slope * distance from each score.
        sinks: (heads,). One more logit in each softmax, with no value. It gets a gradient.
        dropout: the probability of dropping each weight.
        seed: fixes dropout's mask and the sample of tiles. By default it is drawn from torch's generator.
        precision: "fp8" rounds q, k and v to 8 bits, on an H100 or H200. Only the forward pass's q . k
            is computed in 8 bits.
        deterministic: make the gradients the same, bit for bit, in every run.
        sampled_backward: compute a weighted sample of backward's tiles, which leaves the gradients unbiased.
            It is True or a tolerance: the relative L2 error to expect in each of dQ, dK and dV. True is 0.02.
        return_lse: also return the log-sum-exp, fp32 (batch, heads, tokens), differentiable.
        backend: "hopper", "cudnn", "portable" or "eager". The default is the fastest that fits.

    Returns:
        The output, (batch, tokens, heads, dim of v). A query that sees no key gives zeros.
    """
    q, k, v = _checked_inputs(q, k, v)
    dropout, lengths = _checked_dropout(dropout), checked_documents(documents, layout)
    handle = None if layout is None else instance_of("layout", layout, Layout).handle
    sinks, slopes = _per_head("sinks", sinks, q), _checked_slopes(alibi_slopes, q)
    tolerance = checked_tolerance(sampled_backward)
    # The seed is drawn even without gradients, so that a recomputation finds the generator in the same state.
    own_seed, shards = _seed(seed, bool(dropout or tolerance), q.device), None
    if not torch.is_grad_enabled():
        tolerance, own_seed = 0.0, own_seed if dropout else None
    if is_dtensor(q) or is_dtensor(k) or is_dtensor(v) or is_dtensor(sinks) or is_dtensor(slopes):
        shards = HeadShards(q, k, v, () if layout is None else layout.ring.comm.ranks)
        q, k, v = shards.of_inputs(q, k, v)
        sinks, slopes = shards.of_last_dimension(sinks), shards.of_last_dimension(slopes)
        own_seed = None if own_seed is None else shards.own_seed(own_seed)
    call = Call(
        q,
        k,
        v,
        sinks=sinks,
        slopes=slopes,
        seed=own_seed,
        documents=lengths,
        layout=handle,
        spans=None if spans is None else instance_of("spans", spans, Spans)._handle,
        causal=flag("causal", causal),
        window=None if window is None else whole_number("window", window, least=1),
        scale=q.shape[3] ** -0.5 if scale is None else real_number("scale", scale),
        softcap=checked_softcap(softcap),
        dropout=dropout,
        seed_is_random=seed is None,
        fp8=is_fp8(precision),
        deterministic=flag("deterministic", deterministic),
        tolerance=tolerance,
        record_size=record_size(q, v, 1 if layout is None else layout.ring.size) if tolerance else 0,
        backend=checked_backend(backend),
    )
    return_lse = flag("return_lse", return_lse)
    out, lse = attend(call)
    if shards:
        out, lse = shards.joined(out, 2), shards.joined(lse, 1)
    return (out, lse) if return_lse else out


def merge(parts: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Attention over the union of disjoint sets of keys, from each set's (output, log-sum-exp)."""
    parts = _checked_parts(list(parts))
    lses = torch.stack([lse.float() for _, lse in parts])
    empty = (lses == -math.inf).all(0)
    lses = lses.masked_fill(empty, 0.0)  # keeps NaN out of the gradient
    shares = lses.softmax(0).masked_fill(empty, 0.0).transpose(2, 3)[..., None]
    terms = [out * share for (out, _), share in zip(parts, shares, strict=True)]
    return sum(terms[1:], terms[0]).to(parts[0][0].dtype), lses.logsumexp(0).masked_fill(empty, -math.inf)


def _checked_parts(parts: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    if not parts or not all(isinstance(part, tuple | list) and len(part) == 2 for part in parts):
        raise ValueError(
            "merge takes one or more (out, lse) pairs, as attention(return_lse=True) gives them."
        )
    first = parts[0][0]
    for n, (out, lse) in enumerate(parts):
        if out.ndim != 4 or out.shape != first.shape or lse.shape != out.transpose(1, 2).shape[:3]:
            raise ValueError(
                f"Part {n} has out {tuple(out.shape)} and lse {tuple(lse.shape)}. Every out must have the "
                "same shape (batch, tokens, heads, dim), and every lse (batch, heads, tokens)."
            )
        if (out.dtype, out.device, lse.device) != (first.dtype, first.device, first.device):
            raise ValueError(
                f"Part {n} is {out.dtype} on {out.device} with its lse on {lse.device}, but part 0 is "
                f"{first.dtype} on {first.device}. They must agree."
            )
    return parts


def _checked_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    _check_shapes(_shape("q", q), _shape("k", k), _shape("v", v))
    device = q.device
    if not device == k.device == v.device:
        raise ValueError(f"q, k and v are on {device}, {k.device} and {v.device}: move them to one device.")
    return in_compute_dtype(q, k, v)


def in_compute_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cast q, k and v if autocast is on, and check that they then share a supported dtype."""
    kind = q.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        q, k, v = (x.to(dtype) if x.dtype in DTYPES else x for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype or q.dtype not in DTYPES:
        raise TypeError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}: "
            "all three must be bfloat16, or all float16, or all float32."
        )
    return q, k, v


def _shape(name: str, x: Tensor) -> tuple[int, ...]:
    shape = tuple(instance_of(name, x, Tensor).shape)
    if len(shape) != 4 or shape[2] == 0 or shape[3] == 0:
        raise ValueError(f"{name} has shape {shape}, but must be (batch, tokens, heads, dim).")
    return shape


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    if k[:3] != v[:3]:
        raise ValueError(f"k has shape {k} and v {v}: only their last sizes may differ.")
    if q[0] != k[0] or q[3] != k[3]:
        raise ValueError(f"q has shape {q} and k {k}: their batch and head sizes must be equal.")
    if q[2] % k[2]:
        raise ValueError(
            f"{q[2]} query heads cannot share {k[2]} key/value heads: the first must be a multiple of the "
            "second. Tensors are (batch, tokens, heads, dim)."
        )


def _per_head(name: str, x: Tensor | None, q: Tensor, per_row: bool = False) -> Tensor | None:
    if x is None:
        return None
    batch, _, heads, _ = q.shape
    if not instance_of(name, x, Tensor).is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, not {x.dtype}.")
    if x.shape != (heads,) and not (per_row and x.shape == (batch, heads)):
        allowed = f"({heads},) or ({batch}, {heads})" if per_row else f"({heads},)"
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but must be {allowed}: one for each query head."
        )
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device} and q on {q.device}: move them to one device.")
    return (x.expand(batch, heads) if per_row else x).float().contiguous()


def _checked_slopes(slopes: Tensor | None, q: Tensor) -> Tensor | None:
    slopes = _per_head("alibi_slopes", slopes, q, per_row=True)
    if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes requires a gradient, but gets none here. Pass alibi_slopes.detach().")
    return slopes


def _checked_dropout(dropout: float) -> float:
    if not 0 <= real_number("dropout", dropout) < 1:
        raise ValueError(f"dropout must be at least 0 and less than 1, not {dropout}.")
    return float(dropout)


def _seed(seed: int | None, is_needed: bool, device: torch.device) -> Tensor | None:
    """The call's seed. It is drawn on the device, so that each replay of a CUDA graph gets a new one."""
    if seed is None:
        return torch.randint(2**62, (1,), device=device) if is_needed else None
    seed = whole_number("seed", seed)
    if seed >= 2**64:
        raise ValueError(f"seed must be less than 2**64, not {seed}.")
    return torch.full((1,), seed - 2**64 if seed >= 2**63 else seed, device=device) if is_needed else None


def checked_documents(documents: Any, layout: Any) -> Tensor | None:
    if documents is None:
        return None
    if layout is not None:
        raise ValueError("In a ring, documents belong to the layout: pass them to ring.layout() instead.")
    if isinstance(documents, Tensor):
        if not is_integer_tensor(documents) or documents.ndim not in (1, 2):
            raise TypeError(
                f"documents is a {documents.dtype} tensor of shape {tuple(documents.shape)}, but must hold "
                "integer lengths, as (documents,) or (batch, documents)."
            )
        return torch.atleast_2d(documents).to("cpu", copy=True)
    if isinstance(documents, str) or not isinstance(documents, Iterable):
        raise TypeError(f"documents must be a list of lengths, or a list of such lists, not {documents!r}.")
    rows = list(documents)
    if not rows or not all(isinstance(row, Iterable) and getattr(row, "ndim", 1) for row in rows):
        rows = [rows]
    rows = [[whole_number("A document's length", n) for n in row] for row in rows]
    width = max(len(row) for row in rows)
    return torch.tensor([row + [0] * (width - len(row)) for row in rows], dtype=torch.int64, device="cpu")
