"""A short check of each kernel, and of the ring, against dense attention in float64."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ringflash.base import textfiles
from ringflash.commands.bench.kernels import both
from ringflash.kernels import BACKENDS, refusal
from ringflash.ops.attention import attention
from ringflash.ops.decode import Cache, decode
from ringflash.ring import Ring

GROUP = 2  # query heads for each KV head
_DOCUMENTS = [77, 224]  # Neither ends where a tile does.
_TOKENS = sum(_DOCUMENTS)
_TOLERANCES = {torch.bfloat16: 1e-2, torch.float32: 1e-5}  # relative L2: some three times the usual error
_FAILED = "FAILED"

Results = dict[str, Tensor]


def check_all(ring: Ring, dtype: torch.dtype, head_size: int) -> dict[str, str]:
    """Each check's verdict."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, dout = (
        torch.randn(1, _TOKENS, heads, head_size, generator=generator).to(ring.device, dtype)
        for heads in (2 * GROUP, 2, 2, 2 * GROUP)
    )
    exact = _both_passes(_dense, *(x.cpu().double() for x in (q, k, v, dout)))
    verdicts = {}
    for backend in BACKENDS:
        attend = partial(attention, causal=True, documents=_DOCUMENTS, backend=backend)
        checks = {f"{backend} attention": (partial(_both_passes, attend, q, k, v, dout), exact)}
        if backend in ("portable", "eager"):
            last_row = {"out": exact["out"][:, -1:]}
            checks[f"{backend} decoding"] = (partial(_last_row, q, k, v, backend), last_row)
        reason = refusal(backend, q, v)
        for name, (run, want) in checks.items():
            verdicts[name] = f"not run: {reason}" if reason else _verdict(run, want, dtype)
    if ring.size > 1:
        verdicts["ring attention"] = _verdict(partial(_over_ring, ring, q, k, v, dout), exact, dtype)
    return verdicts


def failed(verdict: str) -> bool:
    return verdict.startswith(_FAILED)


def _verdict(run: Callable[[], Results], exact: Results, dtype: torch.dtype) -> str:
    try:
        errors = {
            name: float((x.cpu() - exact[name]).norm() / exact[name].norm()) for name, x in run().items()
        }
    except Exception as error:  # Whatever breaks one kernel, the others are still to be checked.
        return f"{_FAILED}: {type(error).__name__}: {textfiles.one_line(error)[:300]}"
    wrong = [
        f"{name} is off by {error:.2g}" for name, error in errors.items() if not error <= _TOLERANCES[dtype]
    ]
    return f"{_FAILED}: {', '.join(wrong)}" if wrong else f"right, to {max(errors.values()):.0e}"


def _dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    seen = torch.block_diag(*(torch.ones(length, length).tril() for length in _DOCUMENTS)).bool()
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[3])
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~seen, -math.inf).softmax(3), v)


def _both_passes(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> Results:
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    return dict(zip(("out", "dq", "dk", "dv"), both(attend, inputs, dout), strict=True))


def _last_row(q: Tensor, k: Tensor, v: Tensor, backend: str) -> Results:
    cache = Cache(*(x[:, -_DOCUMENTS[-1] :] for x in (k, v)))
    return {"out": decode(q[:, -1:], cache, backend=backend)}


def _over_ring(ring: Ring, *tensors: Tensor) -> Results:
    layout = ring.layout(_TOKENS, _DOCUMENTS, strategy="zigzag")  # so that every rank needs another's keys
    results = _both_passes(partial(attention, causal=True, layout=layout), *map(layout.shard, tensors))
    return {name: layout.gather(x) for name, x in results.items()}
