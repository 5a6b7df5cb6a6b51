"""Many queries against a cache. That is compute-bound, so the training kernels run it."""

import functools
import itertools
import math

import torch
from torch import Tensor

from ringflash.base.masks.spans import SpanSet
from ringflash.base.masks.spec import MaskSpec
from ringflash.kernels.choice import choose_backend
from ringflash.kernels.contract import AttentionParams, Result
from ringflash.kernels.decode import eager
from ringflash.kernels.decode.contract import FP8, DecodeArgs
from ringflash.kernels.local import LocalAttention, is_capturing

LEAST_QUERIES = 128  # One tile of the training kernels.


def applies(args: DecodeArgs) -> bool:
    """Whether the training kernels should run the call. They need its lengths on the host."""
    if args.q.shape[1] < LEAST_QUERIES or args.key_positions is not None or args.splits is not None:
        return False
    return args.out_dtype == args.q.dtype and not is_capturing(args.q.device)


def run(args: DecodeArgs, backend: str | None) -> tuple[Tensor, Tensor]:
    """Append the new tokens, and return the output and the log-sum-exp."""
    if backend is not None:  # A refusal must come before the cache changes.
        choose_backend(args.q, args.values, backend, AttentionParams(args.scale, args.softcap, args.slopes))
    with torch.cuda.device_of(args.q), torch.autocast(args.q.device.type, enabled=False):
        extents = _extents(args)
        eager.append(args)
        q, results, row = eager.rotated_queries(args), [], 0
        for slots, alike in itertools.groupby(extents):
            rows = slice(row, row + len(list(alike)))
            results.append(_attend(_rows(args._replace(q=q), rows), slots, backend))
            row = rows.stop
    out, lse = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
    return out, lse


def _extents(args: DecodeArgs) -> list[range | None]:
    """The slots that each row's queries see, or None for a row that does not fit its cache."""
    batch, queries = args.q.shape[:2]
    starts = [0] * batch if args.starts is None else args.starts.tolist()
    lengths = [args.length] * batch if args.lengths is None else args.lengths.tolist()
    ends = [length + args.n_new for length in lengths]
    return [
        range(max(start, end - queries - args.before, 0), end)
        if 0 <= end - args.n_new <= args.max_length
        else None
        for start, end in zip(starts, ends, strict=True)
    ]


def _rows(args: DecodeArgs, rows: slice) -> DecodeArgs:
    """The arguments that `_attend` reads, for some rows of the batch."""
    names = ("q", "slopes", *(("keys", "values") if args.table is None else ("table",)))
    tensors = {name: getattr(args, name) for name in names}
    return args._replace(**{name: x[rows] for name, x in tensors.items() if x is not None})


def _attend(args: DecodeArgs, slots: range | None, backend: str | None) -> Result:
    if slots is None:
        return Result(*(x.fill_(math.nan) for x in args.empty_results()))
    if (args.table is None and args.keys.dtype != FP8) or not slots:
        k, v = (x[:, slots.start : slots.stop] for x in (args.keys, args.values))
        return _run_kernels(args, k, v, backend)
    index = torch.arange(slots.start, slots.stop, device=args.q.device).expand(len(args.q), -1)
    k, v, missing = eager.read(args, index, index >= 0, args.q.dtype)
    out, lse = _run_kernels(args, k, v, backend)
    lost = missing.any(1)[:, None, None]
    return Result(out.masked_fill_(lost[..., None], math.nan), lse.masked_fill_(lost, math.nan))


def _run_kernels(args: DecodeArgs, k: Tensor, v: Tensor, backend: str | None) -> Result:
    q = args.q
    slopes, sinks = (None if x is None else x.float().contiguous() for x in (args.slopes, args.sinks))
    plan = _plan(q.shape[1], k.shape[1], args.before, args.after, q.device)
    params = AttentionParams(args.scale, args.softcap, slopes, sinks)
    return plan.forward(q, k, v, params, choose_backend(q, v, backend, params))


@functools.lru_cache(maxsize=64)  # Every layer meets the same lengths.
def _plan(queries: int, keys: int, before: int, after: int, device: torch.device) -> LocalAttention:
    own = torch.arange(keys - queries, keys, device="cpu")[None]
    band = (own - before).clamp(0, keys), (own + after + 1).clamp(0, keys)
    return LocalAttention(MaskSpec(spans=SpanSet((band,))), 1, queries, keys, device)
