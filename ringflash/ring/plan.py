"""A layout's plans. The first call of each kind checks that the ranks agree; later ones look it up."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ringflash.kernels.contract import AttentionParams, Backend, Result
from ringflash.masks.spans import SpanSet
from ringflash.masks.spec import LiveTokens, MaskPart, MaskSpec, live_tokens, zero_padding
from ringflash.ring.balance import Hints
from ringflash.ring.courier import Line
from ringflash.ring.errors import named
from ringflash.ring.facts import Facts, Topic, checksum, facts_of
from ringflash.ring.heads import HeadParallel
from ringflash.ring.link import Link
from ringflash.ring.placement import Placement
from ringflash.ring.route import Route
from ringflash.ring.schedule import Schedule, Upstream
from ringflash.ring.work import pairs_between

T = TypeVar("T")
_KEPT = 32  # plans for each layout
_MOST_RUNS = 4096  # of tokens with one owner. Counting the work between more would take too long
_OPTION_NAMES = {"slopes": "alibi_slopes"}
_checksums: weakref.WeakKeyDictionary[SpanSet, str] = weakref.WeakKeyDictionary()


class RingPlan(NamedTuple):
    """The `Plan` of a call on this rank's shard."""

    link: Link
    facts: Facts
    passes: Schedule | HeadParallel
    live: LiveTokens
    work: int

    def pairs(self, q: Tensor) -> int:
        """The unmasked pairs that this rank computes, over all rows and heads."""
        return self.work

    def shared_seed(self, seed: Tensor) -> Tensor:
        """The first rank's seed, shifted by its rank in the job so that rings differ."""
        link, shared = self.link, seed + self.link.ranks[0] * 0x9E3779B97F
        sends = [(peer, shared) for peer in range(1, link.size)] if link.rank == 0 else []
        purpose = "share the dropout seed before step 0 of the forward pass"
        link.exchange(sends, [(0, shared)] if link.rank else [], Topic.of(purpose))()
        return shared

    def forward(self, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, backend: Backend) -> Result:
        with self.link.tagging(q.device, "begin step 0 of the forward pass", self.facts):
            return self.passes.forward(*self._scrubbed(q, k, v), params, backend)

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        result: Result,
        dout: Tensor,
        dlse: Tensor | None,
        params: AttentionParams,
        backend: Backend,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        upstream = Upstream(result, zero_padding(dout, self.live.queries), dlse)
        with self.link.tagging(q.device, "begin step 0 of the backward pass", self.facts):
            dq, dk, dv, dsinks = self.passes.backward(*self._scrubbed(q, k, v), upstream, params, backend)
        return dq, dk.to(k.dtype), dv.to(v.dtype), dsinks

    def _scrubbed(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (
            zero_padding(q, self.live.queries),
            zero_padding(k, self.live.keys),
            zero_padding(v, self.live.keys),
        )


class Planner:
    """What a layout's handle stands for. `facts` describe the layout to the other ranks."""

    def __init__(self, link: Link, placement: Placement, facts: Facts) -> None:
        self.link, self.placement, self.facts = link, placement, facts
        self.positions = placement.positions(link.rank)
        self._plans: OrderedDict[Hashable, RingPlan] = OrderedDict()
        self._routes: OrderedDict[Hashable, tuple[Route, LiveTokens]] = OrderedDict()

    @property
    def used(self) -> bool:
        return bool(self._plans)

    def plan(self, mask: MaskSpec, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> RingPlan:
        """`params.seed` is None unless the caller chose it."""
        options = tuple(isinstance(x, Tensor) or x for x in params)
        key = (_key(mask), q.shape, k.shape, v.shape, q.dtype, q.device, options)
        return _recent(self._plans, key, lambda: self._checked_plan(mask, q, k, v, params))

    def _checked_plan(
        self, mask: MaskSpec, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams
    ) -> RingPlan:
        facts = {**self.facts, **_call_facts(mask, q, v, params)}
        complaint = self._complaint(q, k)
        if complaint and (self.used or self.link.size == 1):  # after the first call, nobody is listening
            raise ValueError(complaint)
        self.link.agree(facts, complaint)
        placement, link, (batch, _, heads, _) = self.placement, self.link, q.shape
        mask = mask._replace(documents=None if placement.documents is None else (placement.documents,))
        params.check_length(placement.tokens)
        mask.check(batch, placement.tokens, placement.tokens)
        if heads % (size := placement.head_parallel):
            raise ValueError(f"head_parallel={size} cannot split {heads} query heads: it must divide them.")
        route, live = _recent(self._routes, (_key(mask), q.device), lambda: self.route(mask, q.device))
        team, member = divmod(link.rank, size)
        schedule = Schedule(route, Line(link, range(member, link.size, size), facts))
        work = int(route.pairs.expand(batch).sum()) * heads // size
        if size == 1:
            return RingPlan(link, facts, schedule, live, work)
        line = Line(link, range(team * size, (team + 1) * size), facts)
        counts = [placement.counts[rank] for rank in line.members]
        return RingPlan(link, facts, HeadParallel(schedule, line, counts, member), live, work)

    def _complaint(self, q: Tensor, k: Tensor) -> str | None:
        if q.shape[1] == k.shape[1] == len(self.positions):
            return None
        return (
            f"{named([self.link.ranks[self.link.rank]])} passed {q.shape[1]} query and {k.shape[1]} key "
            f"tokens, but the layout gives it {len(self.positions)} of {self.placement.tokens}. "
            "Pass shards of the shape that layout.shard makes."
        )

    def route(self, mask: MaskSpec, device: torch.device) -> tuple[Route, LiveTokens]:
        placement = self.placement
        parts = mask.parts(placement.tokens, placement.tokens)
        work = None
        if mask.spans is None and len(placement.deal.owners) <= _MOST_RUNS:
            documents = (placement.tokens,) if placement.documents is None else placement.documents
            work = pairs_between(placement.deal, documents, Hints(mask.causal, mask.window))
        route = Route(placement.deal, parts, self.link.rank // placement.head_parallel, device, work)
        return route, self._live(mask, parts).on(device)

    def _live(self, mask: MaskSpec, parts: Sequence[MaskPart]) -> LiveTokens:
        if mask.spans is not None:
            return live_tokens(parts, self.placement.tokens).on(torch.device("cpu"), self.positions)
        real = self.positions[None] < self.placement.real_tokens
        return LiveTokens(real, real)


def _recent(cache: OrderedDict[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
    if key not in cache:
        cache[key] = make()
        if len(cache) > _KEPT:
            cache.popitem(last=False)
    cache.move_to_end(key)
    return cache[key]


def _key(mask: MaskSpec) -> tuple[Any, ...]:
    """Spans count by their contents: ranks must agree on which calls are new, whoever reuses an object."""
    if mask.spans is not None and mask.spans not in _checksums:
        _checksums[mask.spans] = checksum(*(x for pair in mask.spans.pairs for x in pair))
    return mask.causal, mask.window, None if mask.spans is None else _checksums[mask.spans]


def _call_facts(mask: MaskSpec, q: Tensor, v: Tensor, params: AttentionParams) -> Facts:
    causal, window, spans = _key(mask)
    options = {_OPTION_NAMES.get(name, name): value for name, value in params._asdict().items()}
    options["seed"] = None if params.seed is None else int(params.seed) % 2**64
    options["precision"] = "fp8" if options.pop("fp8") else None
    return facts_of(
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
