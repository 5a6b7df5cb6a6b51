"""Many queries against a cache. That is bound by arithmetic, so the training kernels run it."""

import functools
import itertools
import math

import torch
from torch import Tensor

from ringflash.decode import eager
from ringflash.decode.step import FP8, Step
from ringflash.kernels.choice import choose_backend
from ringflash.kernels.contract import AttentionParams, Result
from ringflash.kernels.local import LocalAttention
from ringflash.masks.spans import SpanSet
from ringflash.masks.spec import MaskSpec

LEAST_QUERIES = 128  # One tile of the training kernels.


def suits(step: Step) -> bool:
    """Whether the training kernels should run the step. They need its lengths on the host."""
    if step.q.shape[1] < LEAST_QUERIES or step.key_positions is not None or step.splits is not None:
        return False
    return step.out_dtype == step.q.dtype and not (
        step.q.is_cuda and torch.cuda.is_current_stream_capturing()
    )


def run(step: Step, backend: str | None) -> tuple[Tensor, Tensor]:
    """Append the new tokens, and return the output and the log-sum-exp."""
    choose_backend(step.q, step.values, backend)  # A refusal must come before the cache changes.
    with torch.cuda.device_of(step.q), torch.autocast(step.q.device.type, enabled=False):
        extents = _extents(step)
        eager.append(step)
        q, results, row = eager.rotated_queries(step), [], 0
        for slots, alike in itertools.groupby(extents):
            rows = slice(row, row := row + len(list(alike)))
            results.append(_attend(_rows(step._replace(q=q), rows), slots, backend))
    out, lse = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
    return out, lse


def _extents(step: Step) -> list[range | None]:
    """The slots that each row's queries see, or None for a row that does not fit its cache."""
    batch, queries = step.q.shape[:2]
    starts = [0] * batch if step.starts is None else step.starts.tolist()
    ends = [
        n + step.added for n in ([step.length] * batch if step.lengths is None else step.lengths.tolist())
    ]
    return [
        range(max(start, end - queries - step.before, 0), end) if 0 <= end - step.added <= step.room else None
        for start, end in zip(starts, ends, strict=True)
    ]


def _rows(step: Step, rows: slice) -> Step:
    """What attending needs, for some rows of the batch."""
    names = ("q", "slopes", *(("keys", "values") if step.table is None else ("table",)))
    return step._replace(**{name: x[rows] for name in names if (x := getattr(step, name)) is not None})


def _attend(step: Step, slots: range | None, backend: str | None) -> Result:
    if slots is None:
        return Result(*(x.fill_(math.nan) for x in step.empty_results()))
    if (step.table is None and step.keys.dtype != FP8) or not slots:
        k, v = (x[:, slots.start : slots.stop] for x in (step.keys, step.values))
        return _fold(step, k, v, backend)
    index = torch.arange(slots.start, slots.stop, device=step.q.device).expand(len(step.q), -1)
    k, v, missing = eager.read(step, index, index >= 0, step.q.dtype)
    out, lse = _fold(step, k, v, backend)
    lost = missing.any(1)[:, None, None]
    return Result(out.masked_fill_(lost[..., None], math.nan), lse.masked_fill_(lost, math.nan))


def _fold(step: Step, k: Tensor, v: Tensor, backend: str | None) -> Result:
    q = step.q
    slopes, sinks = (None if x is None else x.float().contiguous() for x in (step.slopes, step.sinks))
    plan = _plan(q.shape[1], k.shape[1], step.before, step.after, q.device)
    params = AttentionParams(step.scale, step.softcap, slopes, sinks)
    return plan.forward(q, k, v, params, choose_backend(q, v, backend))


@functools.lru_cache(maxsize=64)  # Every layer meets the same lengths.
def _plan(queries: int, keys: int, before: int, after: int, device: torch.device) -> LocalAttention:
    own = torch.arange(keys - queries, keys, device="cpu")[None]
    band = (own - before).clamp(0, keys), (own + after + 1).clamp(0, keys)
    return LocalAttention(MaskSpec(spans=SpanSet((band,))), 1, queries, keys, device)
