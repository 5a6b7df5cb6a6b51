"""The `balanced` strategy: equal tokens and equal work on every rank, cutting as little as it can.

Work is the number of unmasked pairs. Short documents are placed whole. The others are raw material,
from which each rank's remaining tokens and work are blended: the densest stretch that is left with
the lightest. If that ends uneven, it is tried again with fewer documents counted as short.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from ringflash.ring.deal import Deal, even_split, integers

TOKEN_SLACK = 0.004  # how far a rank's tokens may be from the mean, so that any two are within 1%
WORK_SLACK = 0.02  # how far the busiest rank may be above the mean before more documents are cut
CLOSE_ENOUGH = 0.01  # a stretch this near the wanted density is not blended with another
SHORT = (1.0, 0.5, 0.25, 0.125, 0.03, 0.0)  # each attempt's limit, as a part of a rank's tokens and work


@dataclass(slots=True)
class Stretch:
    """Tokens of one document, along which the work per token is constant or changes linearly."""

    start: int
    stop: int
    density: float  # the mean work per token
    sloped: bool

    def __len__(self) -> int:
        return self.stop - self.start

    def cut(self, tokens: int) -> list[tuple[int, int]]:
        """Remove tokens of mean density: from both ends of a slope, or else from the front."""
        back = tokens // 2 if self.sloped else 0
        start, stop = self.start, self.stop
        self.start, self.stop = start + tokens - back, stop - back
        return [(start, self.start), (self.stop, stop)]


class Hints(NamedTuple):
    """The mask that the work is counted for."""

    causal: bool = True
    window: int | None = None

    def stretches(self, start: int, length: int) -> Iterator[Stretch]:
        """A document, split where the window meets its ends."""
        reach = min(self.window or length, length)
        bends = {0, reach, length} if self.causal else {0, reach, length - reach, length}
        for a, b in pairwise(sorted(bends)):
            first, last = (
                (i + 1 if self.causal else min(i + reach, length)) - max(i + 1 - reach, 0) for i in (a, b - 1)
            )
            yield Stretch(start + a, start + b, (first + last) / 2, sloped=first != last)


class _Document(NamedTuple):
    length: int
    work: float
    start: int


@dataclass(slots=True)
class _Hand:
    """What one rank has been dealt so far."""

    tokens: int = 0
    work: float = 0.0
    runs: list[tuple[int, int]] = field(default_factory=list)

    def take(self, runs: Sequence[tuple[int, int]], work: float) -> None:
        self.runs += runs
        self.tokens += sum(stop - start for start, stop in runs)
        self.work += work


def balanced(tokens: int, ranks: int, lengths: Sequence[int], hints: Hints) -> Deal:
    """Deal documents of these lengths, and the padding after them."""
    documents = [
        _Document(length, sum(len(s) * s.density for s in hints.stretches(start, length)), start)
        for start, length in zip(accumulate(lengths, initial=0), lengths, strict=False)
        if length
    ]
    documents.sort(key=lambda document: -document.length)
    mean_work = sum(document.work for document in documents) / ranks
    attempts = []
    for part in SHORT:
        hands = [_Hand() for _ in range(ranks)]
        longest, heaviest = part * tokens / ranks * (1 + TOKEN_SLACK), part * mean_work * (1 + WORK_SLACK)
        short = [d for d in documents if d.length <= longest and d.work <= heaviest]
        placed = _place_whole(short, hands, room=math.floor(tokens / ranks * (1 + TOKEN_SLACK)))
        material = [s for d in documents if d.start not in placed for s in hints.stretches(d.start, d.length)]
        _blend([*material, Stretch(sum(lengths), tokens, 0.0, sloped=False)], hands)
        if min(hand.tokens for hand in hands) >= math.floor(tokens / ranks * (1 - TOKEN_SLACK)):
            attempts.append(hands)
            if _busiest(hands) <= mean_work * (1 + WORK_SLACK):
                break
    return _deal_of(min(attempts, key=_busiest))


def _busiest(hands: Sequence[_Hand]) -> float:
    return max(hand.work for hand in hands)


def _place_whole(documents: Sequence[_Document], hands: Sequence[_Hand], room: int) -> set[int]:
    """Spread documents evenly, longest first. Returns the starts of those that found room.

    Each goes to the rank that lacks the most work for each token that it lacks, or, if it would
    take every rank past its even part, to the emptiest.
    """
    even_tokens = sum(document.length for document in documents) / len(hands)
    even_work = sum(document.work for document in documents) / len(hands)
    by_need: list[tuple[float, int]] = []  # the ranks that have room for the document at hand
    by_tokens = [(0, rank) for rank in range(len(hands))]  # the others
    placed = set()
    for length, work, start in documents:
        while by_tokens and by_tokens[0][0] + length <= even_tokens:
            tokens, rank = heapq.heappop(by_tokens)
            heapq.heappush(by_need, ((hands[rank].work - even_work) / (even_tokens - tokens), rank))
        if not by_need and by_tokens[0][0] + length > room:
            continue
        rank = (heapq.heappop(by_need) if by_need else heapq.heappop(by_tokens))[1]
        hands[rank].take([(start, start + length)], work)
        heapq.heappush(by_tokens, (hands[rank].tokens, rank))
        placed.add(start)
    return placed


def _blend(stretches: Sequence[Stretch], hands: Sequence[_Hand]) -> None:
    """Fill every hand up from the stretches."""
    material = deque(sorted(filter(len, stretches), key=lambda stretch: -stretch.density))
    gaps = _gaps([hand.tokens for hand in hands], sum(map(len, material)))
    waiting = [(hand, gap) for hand, gap in zip(hands, gaps, strict=True) if gap]
    work = sum(len(s) * s.density for s in material) + sum(hand.work for hand, _ in waiting)
    for done, (hand, gap) in enumerate(waiting):
        _fill(hand, gap, (work / (len(waiting) - done) - hand.work) / gap, material)
        work -= hand.work


def _gaps(held: Sequence[int], spare: int) -> list[int]:
    """Share out `spare` tokens so that the emptiest ranks end level."""
    order = sorted(range(len(held)), key=held.__getitem__)
    total = spare + sum(held)
    while held[order[-1]] * len(order) > total:
        total -= held[order.pop()]
    levels = dict(zip(sorted(order), even_split(total, len(order)), strict=True))
    return [levels.get(rank, tokens) - tokens for rank, tokens in enumerate(held)]


def _fill(hand: _Hand, tokens: int, density: float, material: deque[Stretch]) -> None:
    """Take `tokens` of about this mean density from the two ends of `material`."""
    while tokens:
        dense, light = material[0], material[-1]
        if dense.density <= density * (1 + CLOSE_ENOUGH) or dense.density == light.density:
            amounts = [min(tokens, len(dense)), 0]
        elif light.density >= density:
            amounts = [0, min(tokens, len(light))]
        else:
            part = (density - light.density) / (dense.density - light.density)
            batch = min(tokens, math.ceil(len(dense) / part), math.ceil(len(light) / (1 - part)))
            from_dense = min(max(round(batch * part), batch - len(light)), len(dense))
            amounts = [from_dense, min(batch - from_dense, len(light))]
        for stretch, amount in zip((dense, light), amounts, strict=True):
            hand.take(stretch.cut(amount), amount * stretch.density)
            tokens -= amount
        if not len(dense):
            material.popleft()
        if material and not len(light):
            material.pop()


def _deal_of(hands: Sequence[_Hand]) -> Deal:
    runs = sorted((start, stop, rank) for rank, hand in enumerate(hands) for start, stop in hand.runs)
    return Deal.of_runs(integers(b - a for a, b, _ in runs), integers(rank for *_, rank in runs), len(hands))
