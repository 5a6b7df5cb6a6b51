"""Unmasked pairs, counted in closed form."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringflash.ring.balance import Hints
from ringflash.ring.deal import Deal, Ranges, integers


def pairs_by_rank(deal: Deal, documents: Sequence[int], hints: Hints) -> list[int]:
    """The pairs of each rank's queries."""
    pieces, owners, around = _pieces(deal, documents)
    return owners.new_zeros(deal.ranks).index_add_(0, owners, _pairs(pieces, around, hints)).tolist()


def pairs_between(deal: Deal, documents: Sequence[int], hints: Hints) -> Tensor:
    """(rank of the queries, rank of the keys). The cost grows with the square of a document's runs."""
    pieces, owners, around = _pieces(deal, documents)
    mates = Ranges(*(torch.searchsorted(pieces.starts, bound) for bound in around))
    a, b = torch.repeat_interleave(mates.stops - mates.starts), mates.numbers()
    queries, keys = (Ranges(pieces.starts[i], pieces.stops[i]) for i in (a, b))
    pairs = _pairs(queries, keys, hints)
    return owners.new_zeros(deal.ranks, deal.ranks).index_put_((owners[a], owners[b]), pairs, accumulate=True)


def _pieces(deal: Deal, documents: Sequence[int]) -> tuple[Ranges, Tensor, Ranges]:
    """The runs, cut at the documents' ends and without padding; each one's owner and document."""
    bounds = integers([0, *documents]).cumsum(0)
    cuts = torch.cat([deal.runs.starts, bounds]).clamp_(max=sum(documents)).unique()
    owners = deal.owners[torch.searchsorted(deal.runs.stops, cuts[:-1], right=True)]
    following = torch.searchsorted(bounds, cuts[:-1], right=True)
    return Ranges(cuts[:-1], cuts[1:]), owners, Ranges(bounds[following - 1], bounds[following])


def _pairs(queries: Ranges, keys: Ranges, hints: Hints) -> Tensor:
    """For each range of queries, its pairs with the matching range of keys."""

    def at_least(distance: int) -> Tensor:
        """The pairs whose key is this far or further behind its query."""
        return (
            _triangle(queries.stops - keys.starts - distance)
            - _triangle(queries.starts - keys.starts - distance)
            - _triangle(queries.stops - keys.stops - distance)
            + _triangle(queries.starts - keys.stops - distance)
        )

    span = int(keys.stops.max()) if len(keys.stops) else 0
    reach = min(hints.window or span, span)
    return at_least(0 if hints.causal else 1 - reach) - at_least(reach)


def _triangle(side: Tensor) -> Tensor:
    return side.clamp(min=0) * (side + 1) // 2
