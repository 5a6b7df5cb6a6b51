"""Causal attention on a layout whose documents share prefixes. Windows and chunks count along a path."""

from functools import partial
from typing import Any

from torch import Tensor

from ringflash.base.handles import lookup, uncompiled
from ringflash.distributed.dtensors import along_tokens, is_dtensor
from ringflash.distributed.signatures import signature_of
from ringflash.ops.attention import attention, in_compute_dtype
from ringflash.ring import Layout
from ringflash.ring.recurrence.runs import plan_on_runs
from ringflash.ring.recurrence.window import WindowKeys


@uncompiled
def attention_in_windows(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, window: int | None, chunk: int | None, **options: Any
) -> Tensor:
    """Each query sees the last `window` tokens of its path, within its chunk. `options` are `attention`'s."""
    q, k, v = in_compute_dtype(q, k, v)
    call = signature_of(
        keys=tuple(k.shape[2:]), values=tuple(v.shape[2:]), dtype=k.dtype, window=window, chunk=chunk
    )
    keys, signature = plan_on_runs(lookup(layout.handle), k, call, WindowKeys, window, chunk)
    fetch = partial(keys.fetch, signature=signature)
    k, v = (along_tokens(fetch, x, 1, layout.ring.comm.ranks) if is_dtensor(x) else fetch(x) for x in (k, v))
    return attention(q, k, v, spans=keys.spans, **options)
