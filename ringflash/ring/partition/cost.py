"""The work of attention: unmasked (query, key) pairs, in closed form for causality and a window."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ringflash.base.masks.spec import MaskPart, MaskSpec
from ringflash.ring.partition.partition import Partition, Ranges

_SAMPLES = 32  # queries of each owner


def pairs_by_owner(partition: Partition, mask: MaskSpec) -> list[int]:
    """Count the pairs of each owner's queries."""
    runs, owners, documents = partition.runs()
    return owners.new_zeros(partition.size).index_add_(0, owners, _pairs(runs, documents, mask)).tolist()


def pairs_between(partition: Partition, mask: MaskSpec) -> Tensor:
    """Count pairs by (owner of the query, owner of the key), in time quadratic in a document's chunks."""
    runs, owners, documents = partition.runs()
    reach = min(mask.window or partition.tokens, partition.tokens)
    first_seen = torch.maximum(documents.starts, runs.starts - reach + 1)
    end_seen = runs.stops if mask.causal else torch.minimum(documents.stops, runs.stops + reach - 1)
    seen = Ranges(
        torch.searchsorted(runs.stops, first_seen, right=True), torch.searchsorted(runs.starts, end_seen)
    )
    a, b = torch.repeat_interleave(seen.lengths), seen.numbers()
    queries, keys = (Ranges(runs.starts[i], runs.stops[i]) for i in (a, b))
    pairs = owners.new_zeros(partition.size, partition.size)
    pairs.index_put_((owners[a], owners[b]), _pairs(queries, keys, mask), accumulate=True)
    return pairs if partition.tree is None else pairs + _pairs_in_spans(partition, *partition.ancestors())


def sampled_pairs_between(partition: Partition, parts: Sequence[MaskPart]) -> Tensor:
    """An estimate of `pairs_between` for any mask, from evenly spaced queries."""
    stride = math.ceil(partition.tokens / (_SAMPLES * partition.size)) or 1
    queries = torch.arange(stride // 2, partition.tokens, stride, device="cpu")
    receivers = partition.owners[torch.searchsorted(partition.chunks.stops, queries, right=True)]
    spans = torch.cat([torch.stack([part.lo[:, queries], part.hi[:, queries]]) for part in parts], 1)
    return _pairs_in_spans(partition, receivers.repeat(spans.shape[1]), stride, spans.flatten(1))


def _pairs_in_spans(partition: Partition, receivers: Tensor, queries: Tensor | int, spans: Tensor) -> Tensor:
    """Count pairs by owners, where so many `queries` of each receiver see each of `spans`, (2, spans)."""
    seen = [partition.owned_by(owner).count_below(spans).diff(dim=0)[0] for owner in range(partition.size)]
    pairs = receivers.new_zeros(partition.size, partition.size)
    return pairs.index_add_(0, receivers, (torch.stack(seen) * queries).T)


def _pairs(queries: Ranges, keys: Ranges, mask: MaskSpec) -> Tensor:
    """Count the pairs between each range of queries and the matching range of keys."""

    def at_least(distance: int) -> Tensor:
        """The pairs whose key is this far or further behind its query."""
        return (
            _triangle(queries.stops - keys.starts - distance)
            - _triangle(queries.starts - keys.starts - distance)
            - _triangle(queries.stops - keys.stops - distance)
            + _triangle(queries.starts - keys.stops - distance)
        )

    span = int(keys.stops.max()) if len(keys.stops) else 0
    reach = min(mask.window or span, span)
    return at_least(0 if mask.causal else 1 - reach) - (at_least(reach) if reach < span else 0)


def _triangle(side: Tensor) -> Tensor:
    return side.clamp(min=0) * (side + 1) >> 1
