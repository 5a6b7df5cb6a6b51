"""The `balanced` strategy: equal tokens and equal work on every rank, cutting as little as it can.

Work is the number of unmasked (query, key) pairs. Short documents are placed whole. The others are cut into
segments, and each rank is filled up with a mix of the most and the least expensive segments that are left,
so that it reaches both its token count and its share of the work. If the result is uneven, it is tried
again with fewer documents counted as short. In a tree, a short subtree is placed whole too, so that its rank
needs only the path above it from others.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from ringflash.base.masks.spec import MaskSpec
from ringflash.ring.partition.partition import Partition, even_split, integers
from ringflash.ring.partition.tree import Tree

TOKEN_SLACK = 0.004  # how far a rank's tokens may be from the mean, so that any two are within 1%
WORK_SLACK = 0.02  # how far the busiest rank may be above the mean before more documents are cut
CLOSE_ENOUGH = 0.01  # a segment this near the wanted density is not mixed with another
SHORT = (1.0, 0.5, 0.25, 0.125, 0.03, 0.0)  # each attempt's longest whole document, over a rank's load


@dataclass(slots=True)
class Segment:
    """Tokens of one document, along which the work per token is constant or changes linearly."""

    start: int
    stop: int
    density: float  # the mean work per token
    sloped: bool  # whether the work per token changes

    def __len__(self) -> int:
        return self.stop - self.start

    def cut(self, tokens: int) -> list[tuple[int, int]]:
        """Remove tokens of mean density, and return their ranges. A sloped segment loses both ends."""
        back = tokens // 2 if self.sloped else 0
        start, stop = self.start, self.stop
        self.start, self.stop = start + tokens - back, stop - back
        return [(start, self.start), (self.stop, stop)]


def _segments(start: int, length: int, context: int, mask: MaskSpec) -> Iterator[Segment]:
    """Split a document where its work per token changes slope. It follows a path of `context` tokens."""
    start, length = start - context, length + context
    reach = min(mask.window or length, length)
    bends = {0, reach, length} if mask.causal else {0, reach, length - reach, length}
    for a, b in pairwise(sorted({max(bend, context) for bend in bends})):
        first, last = (
            (i + 1 if mask.causal else min(i + reach, length)) - max(i + 1 - reach, 0) for i in (a, b - 1)
        )
        yield Segment(start + a, start + b, (first + last) / 2, sloped=first != last)


class _Document(NamedTuple):
    """A document, a branch or a subtree."""

    length: int
    work: float
    start: int
    branches: range


@dataclass(slots=True)
class _RankLoad:
    """What one rank has been given so far."""

    tokens: int = 0
    work: float = 0.0
    chunks: list[tuple[int, int]] = field(default_factory=list)

    def take(self, chunks: Sequence[tuple[int, int]], work: float) -> None:
        self.chunks += chunks
        self.tokens += sum(stop - start for start, stop in chunks)
        self.work += work


def balanced(
    tokens: int, ranks: int, lengths: Sequence[int], mask: MaskSpec, tree: Tree | None = None
) -> Partition:
    """Partition documents of these lengths, and the padding after them, for `mask`'s causality and window."""
    tree = tree or Tree(integers(lengths))
    starts, depths = list(accumulate(lengths, initial=0)), tree.depths.tolist()

    def segments(branch: int) -> Iterator[Segment]:
        return _segments(starts[branch], lengths[branch], depths[branch], mask)

    works = (sum(len(s) * s.density for s in segments(n)) for n in range(len(lengths)))
    work_before = list(accumulate(works, initial=0.0))

    def document(a: int, b: int) -> _Document:
        return _Document(starts[b] - starts[a], work_before[b] - work_before[a], starts[a], range(a, b))

    subtrees = [document(n, stop) for n, stop in enumerate(tree.subtree_stops().tolist())]
    mean_work = work_before[-1] / ranks
    attempts = []
    for fraction in SHORT:
        loads = [_RankLoad() for _ in range(ranks)]
        longest = fraction * tokens / ranks * (1 + TOKEN_SLACK)
        heaviest = fraction * mean_work * (1 + WORK_SLACK)
        documents, branch = [], 0
        while branch < len(lengths):
            subtree = subtrees[branch]
            stays_whole = len(subtree.branches) == 1 or (
                subtree.length <= longest and subtree.work <= heaviest
            )
            documents.append(subtree if stays_whole else document(branch, branch + 1))
            branch = documents[-1].branches.stop
        documents = sorted((d for d in documents if d.length), key=lambda d: -d.length)
        short = [d for d in documents if d.length <= longest and d.work <= heaviest]
        placed = _place_whole(short, loads, room=math.floor(tokens / ranks * (1 + TOKEN_SLACK)))
        pool = [s for d in documents if d.start not in placed for n in d.branches for s in segments(n)]
        _mix([*pool, Segment(sum(lengths), tokens, 0.0, sloped=False)], loads)
        if min(load.tokens for load in loads) >= math.floor(tokens / ranks * (1 - TOKEN_SLACK)):
            attempts.append(loads)
            if _busiest(loads) <= mean_work * (1 + WORK_SLACK):
                break
    return _partition_of(min(attempts, key=_busiest))


def _busiest(loads: Sequence[_RankLoad]) -> float:
    return max(load.work for load in loads)


def _place_whole(documents: Sequence[_Document], loads: Sequence[_RankLoad], room: int) -> set[int]:
    """Spread documents evenly, longest first. Returns the starts of those that found room.

    Each goes to the rank whose missing work per missing token is highest. One that would take every rank
    past an even share of the tokens goes to the emptiest rank, if that then holds at most `room`.
    """
    even_tokens = sum(document.length for document in documents) / len(loads)
    even_work = sum(document.work for document in documents) / len(loads)
    by_need: list[tuple[float, int]] = []  # the ranks that have room for the current document
    by_tokens = [(0, rank) for rank in range(len(loads))]  # the others
    placed = set()
    for length, work, start, _ in documents:
        while by_tokens and by_tokens[0][0] + length <= even_tokens:
            tokens, rank = heapq.heappop(by_tokens)
            heapq.heappush(by_need, ((loads[rank].work - even_work) / (even_tokens - tokens), rank))
        if not by_need and by_tokens[0][0] + length > room:
            continue
        rank = (heapq.heappop(by_need) if by_need else heapq.heappop(by_tokens))[1]
        loads[rank].take([(start, start + length)], work)
        heapq.heappush(by_tokens, (loads[rank].tokens, rank))
        placed.add(start)
    return placed


def _mix(segments: Sequence[Segment], loads: Sequence[_RankLoad]) -> None:
    """Give out all segments, so that the ranks end with equal tokens and equal work."""
    pool = deque(sorted(filter(len, segments), key=lambda segment: -segment.density))
    gaps = _gaps([load.tokens for load in loads], sum(map(len, pool)))
    waiting = [(load, gap) for load, gap in zip(loads, gaps, strict=True) if gap]
    work = sum(len(s) * s.density for s in pool) + sum(load.work for load, _ in waiting)
    for done, (load, gap) in enumerate(waiting):
        _fill(load, gap, (work / (len(waiting) - done) - load.work) / gap, pool)
        work -= load.work


def _gaps(held: Sequence[int], spare: int) -> list[int]:
    """How many of `spare` more tokens each rank gets, so that the emptiest ones end with equally many."""
    order = sorted(range(len(held)), key=held.__getitem__)
    total = spare + sum(held)
    while held[order[-1]] * len(order) > total:
        total -= held[order.pop()]
    levels = dict(zip(sorted(order), even_split(total, len(order)), strict=True))
    return [levels.get(rank, tokens) - tokens for rank, tokens in enumerate(held)]


def _fill(load: _RankLoad, tokens: int, density: float, pool: deque[Segment]) -> None:
    """Take `tokens` of about this mean density from the two ends of `pool`, which is sorted by density."""
    while tokens:
        dense, light = pool[0], pool[-1]
        if dense.density <= density * (1 + CLOSE_ENOUGH) or dense.density == light.density:
            amounts = [min(tokens, len(dense)), 0]
        elif light.density >= density:
            amounts = [0, min(tokens, len(light))]
        else:
            fraction = (density - light.density) / (dense.density - light.density)
            taken = min(tokens, math.ceil(len(dense) / fraction), math.ceil(len(light) / (1 - fraction)))
            from_dense = min(max(round(taken * fraction), taken - len(light)), len(dense))
            amounts = [from_dense, min(taken - from_dense, len(light))]
        for segment, amount in zip((dense, light), amounts, strict=True):
            load.take(segment.cut(amount), amount * segment.density)
            tokens -= amount
        if not len(dense):
            pool.popleft()
        if pool and not len(light):
            pool.pop()


def _partition_of(loads: Sequence[_RankLoad]) -> Partition:
    chunks = sorted((start, stop, rank) for rank, load in enumerate(loads) for start, stop in load.chunks)
    return Partition.of_chunks(
        integers(b - a for a, b, _ in chunks), integers(rank for *_, rank in chunks), len(loads)
    )
