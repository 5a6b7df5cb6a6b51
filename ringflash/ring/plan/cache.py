"""`PlanCache`: a layout's plans. Only the first call of each kind checks that the ranks agree."""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ringflash.base.masks.spans import SpanSet
from ringflash.base.masks.spec import MaskSpec
from ringflash.distributed.consistency import check_agreement
from ringflash.distributed.signatures import CallSignature, checksum, signature_of
from ringflash.distributed.transport import Communicator
from ringflash.kernels.contract import AttentionParams
from ringflash.ring.partition import Partition
from ringflash.ring.plan import buffers
from ringflash.ring.plan.planner import cached, plan_for
from ringflash.ring.plan.ring_plan import RingPlan

T = TypeVar("T")
_OPTION_NAMES = {"slopes": "alibi_slopes", "tolerance": "sampled_backward"}
_checksums: weakref.WeakKeyDictionary[SpanSet, str] = weakref.WeakKeyDictionary()
_living: weakref.WeakValueDictionary[int, "PlanCache"] = weakref.WeakValueDictionary()  # oldest first
_numbers = itertools.count()


class PlanCache:
    """A layout's communicator, partition and plans. `signature` describes the layout to the other ranks."""

    def __init__(self, comm: Communicator, partition: Partition, signature: CallSignature) -> None:
        self.comm, self.partition, self.signature = comm, partition, signature
        self.positions = partition.positions(comm.rank)  # on the host
        self._calls: OrderedDict[Hashable, tuple[Any, CallSignature]] = OrderedDict()
        self._plans: OrderedDict[Hashable, Any] = OrderedDict()  # calls with one mask share a plan
        self._number = next(_numbers)
        _living[self._number] = self

    @property
    def used(self) -> bool:
        return bool(self._calls)

    def get(
        self, mask: MaskSpec, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams
    ) -> tuple[RingPlan, CallSignature]:
        """The plan of this call, and its signature. `params.seed` is None unless the caller chose it."""
        options = tuple(isinstance(x, Tensor) or x for x in params)
        key = (_key(mask), q.shape, k.shape, v.shape, q.dtype, q.device, options)
        return cached(self._calls, key, lambda: self._first_call(mask, q, k, v, params))

    def get_other(
        self, key: Hashable, make: Callable[[], T], call: CallSignature, tokens: int
    ) -> tuple[T, CallSignature]:
        """Like `get`, for a recurrence or a convolution. `make` builds its plan, cached under `key`."""

        def first_call() -> tuple[T, CallSignature]:
            signature = self._agreed(call, {tokens}, f"{tokens} tokens")
            return cached(self._plans, key, make), signature

        return cached(self._calls, (key, tokens, *call.items()), first_call)

    def _first_call(
        self, mask: MaskSpec, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams
    ) -> tuple[RingPlan, CallSignature]:
        partition, (batch, _, heads, _) = self.partition, q.shape
        passed = f"{q.shape[1]} query and {k.shape[1]} key tokens"
        signature = self._agreed(_call_signature(mask, q, v, params), {q.shape[1], k.shape[1]}, passed)
        params.check_length(partition.tokens)
        mask.check(batch, partition.tokens, partition.tokens)
        size = partition.head_parallel
        if heads % size:
            raise ValueError(f"head_parallel={size} cannot split {heads} query heads: it must divide them.")
        most_rows = _most_rows(q, v, size)
        plan = self._plan(mask, q.device, most_rows).result()
        following = self._following()
        if following is not None and mask.spans is None:
            following._plan(mask, q.device, most_rows, ahead=True)
        return plan, signature

    def _plan(
        self, mask: MaskSpec, device: torch.device, most_rows: int, ahead: bool = False
    ) -> Future[RingPlan]:
        partition, rank, fast_links = self.partition, self.comm.rank, self.comm.has_fast_links
        key = (_key(mask), device, min(most_rows, partition.tokens), fast_links)
        make = partial(RingPlan, partition, mask, rank, device, most_rows, fast_links)
        return cached(self._plans, key, lambda: plan_for((*self._contents, *key), make, device, ahead))

    @cached_property
    def _contents(self) -> tuple[Hashable, ...]:
        partition = self.partition
        forks = [] if partition.tree is None else [partition.tree.forks]
        chunks = checksum(partition.chunks.stops, partition.owners, *forks)
        return chunks, partition.documents, partition.size, partition.head_parallel, self.comm.rank

    def _following(self) -> "PlanCache | None":
        """The ring's next layout, if one has been made already. It will most likely meet the same masks."""
        later = (cache for number, cache in list(_living.items()) if number > self._number)
        return next((cache for cache in later if cache.comm is self.comm and not cache.used), None)

    def _agreed(self, call: CallSignature, lengths: set[int], passed: str) -> CallSignature:
        """Check that the ranks make the same call, and that each passes its own number of tokens."""
        comm, signature, error = self.comm, {**self.signature, **call}, None
        if lengths != {len(self.positions)}:
            error = (
                f"rank {comm.ranks[comm.rank]} passed {passed}, but the layout gives it "
                f"{len(self.positions)} of {self.partition.tokens}. "
                "Pass shards of the shape that layout.shard makes."
            )
        if error and (self.used or comm.size == 1):  # The other ranks may have a plan, and not check.
            raise ValueError(error)
        check_agreement(comm, signature, error)
        return signature


def _most_rows(q: Tensor, v: Tensor, head_parallel: int) -> int:
    (batch, _, heads, dim), (_, _, kv_heads, value_dim) = q.shape, v.shape
    kv_heads = kv_heads * buffers.kv_head_copies(heads, kv_heads, head_parallel) // head_parallel
    return buffers.most_rows(batch * kv_heads * (dim + value_dim), q.element_size())


def _key(mask: MaskSpec) -> tuple[bool, int | None, str | None]:
    """A mask's cache key. Spans go by checksum, since a miss runs a collective and all ranks must join it."""
    if mask.spans is not None and mask.spans not in _checksums:
        _checksums[mask.spans] = checksum(*(x for pair in mask.spans.pairs for x in pair))
    return mask.causal, mask.window, None if mask.spans is None else _checksums[mask.spans]


def _call_signature(mask: MaskSpec, q: Tensor, v: Tensor, params: AttentionParams) -> CallSignature:
    causal, window, spans = _key(mask)
    options = {_OPTION_NAMES.get(name, name): value for name, value in params._asdict().items()}
    options["seed"] = None if params.seed is None else int(params.seed) % 2**64
    options["precision"] = "fp8" if options.pop("fp8") else None
    return signature_of(
        batch=q.shape[0],
        heads=q.shape[2],
        kv_heads=v.shape[2],
        head_dim=q.shape[3],
        value_dim=v.shape[3],
        dtype=q.dtype,
        device=q.device.type,
        causal=causal,
        window=window,
        spans=spans,
        **options,
    )
