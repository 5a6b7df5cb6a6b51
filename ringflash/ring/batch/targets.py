"""`Targets`: the rows that a rank's head scores, and the way from their scores back to the batch.

In a tree, a token where documents part has several targets, and a shared token may be a target in only some
of its documents. So a rank scores each of its tokens once, and after them its forks' further targets.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringflash.base.handles import lookup
from ringflash.base.masks.spec import upload
from ringflash.ring.batch.packing import IGNORED, Packed
from ringflash.ring.batch.prefixes import copies_of
from ringflash.ring.batch.sharding import BatchLayout, restored
from ringflash.ring.layout import Layout
from ringflash.ring.partition import Partition


class Targets(NamedTuple):
    labels: Tensor  # (1, rows), shifted. Some are `IGNORED`.
    origins: Tensor  # (1, rows): for each, a token of the flattened batch that has this target
    restore: Callable[[Tensor], Tensor]  # gathers (1, rows, ...) into the batch's own shape
    tokens: Tensor | None = None  # (rows,): each row's token in the shard, unless they are the same
    copies: Tensor | None = None  # (rows,): how many of the batch's targets each stands for, unless one

    def hidden_states(self, shard: Tensor) -> Tensor:
        """The head's input, given the backbone's output of (1, shard, width)."""
        return shard if self.tokens is None else copies_of(shard[0], self.tokens)[None]


def find_targets(layout: BatchLayout, packed: Packed, merges: bool) -> Targets:
    """If it `merges`, a token's equal targets in several documents are scored once. Nothing is sent."""
    labels, origins = packed.columns["shift_labels"], layout.origins
    if layout.shared is None:
        return Targets(layout.take(labels, IGNORED), layout.take(origins), layout.restore)

    targets = np.flatnonzero(labels.numpy() != IGNORED)
    kinds = labels.numpy() if merges else np.arange(len(labels))  # Targets of one kind can share a row.
    rows = layout.shared.places.numpy()[targets]
    chosen = np.full(layout.tokens, -1)  # for each row, one of its targets
    chosen[rows] = targets
    further = np.flatnonzero(kinds[chosen][rows] != kinds[targets])
    keys = rows[further] * (kinds.max() + 1) + kinds[targets[further]]
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    forks = rows[further[firsts]]
    chosen, rows[further] = np.append(chosen, targets[further[firsts]]), layout.tokens + numbers

    tokens = torch.from_numpy(np.append(np.arange(layout.tokens), forks))
    plans, device = lookup(layout.handle), layout.ring.device
    ranks = plans.partition.ranks()[tokens]
    scored = Layout(layout.ring, Partition.of_chunks(torch.ones_like(ranks), ranks, layout.ring.size))
    own = lookup(scored.handle).positions
    own_targets, places = torch.from_numpy(chosen)[own], torch.from_numpy(rows)
    return Targets(
        upload(torch.where(own_targets < 0, IGNORED, labels[own_targets])[None], device),
        upload(origins[own_targets][None], device),
        partial(restored, scored, places, origins[targets], packed.kept.shape),
        upload(torch.searchsorted(plans.positions, tokens[own]), device),
        upload(places.bincount(minlength=len(tokens))[own], device),
    )
