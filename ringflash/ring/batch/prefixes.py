"""Finding the prefixes that a batch's documents share, so that each is stored once, in a `Tree`.

Two tokens are the same if they have the same id and position, and so have all earlier tokens of their
documents. Their targets may differ. Once the documents are sorted, the prefix that each has in common with
the next one describes the whole tree.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from ringflash.base.masks.tile_order import TILE
from ringflash.ring.batch.packing import Packed
from ringflash.ring.partition.partition import Ranges, integers
from ringflash.ring.partition.tree import Tree

_LEAST_GAIN = 1.05  # the batch's tokens over the tree's. Less would not pay for attention's further launches.
_SHORT_PREFIXES = 0.01  # how much a tree may grow, by not sharing prefixes that are shorter than a tile
_MANY_DOCUMENTS, _PREFIX_OF_MANY = 1000, 16  # Among so many, a shorter prefix does not pay for its branch.


class Thresholds(NamedTuple):
    """Below these, sharing would cost a model more than it saves."""

    prefix: int = 1  # the tokens of a shared prefix
    saving: int = 1  # the tokens that the whole batch saves


class SharedPrefixes(NamedTuple):
    tree: Tree
    stored: Tensor  # for each token of the tree, its index among the batch's tokens
    places: Tensor  # for each of the batch's tokens, its position in the tree


def find_prefixes(packed: Packed, least: Thresholds) -> SharedPrefixes | None:
    """The tree of the batch's documents, or None if it would save too little."""
    if len(packed.documents) < 2:
        return None
    lengths = np.array(packed.documents)
    starts, tokens = lengths.cumsum() - lengths, int(lengths.sum())
    order, common = _sorted_documents(packed, starts, lengths)
    smallest = tokens - int(common.sum())
    common[common < max(least.prefix, _shortest_useful(common, smallest))] = 0
    if tokens <= _LEAST_GAIN * smallest or common.sum() < max(least.saving, 1):
        return None

    # A document that the next one begins with needs no branch. It ends on the path of the next leaf.
    is_leaf = np.append(common < lengths[order[:-1]], True)
    leaves, depths, parents = _branches(lengths[order[is_leaf]].tolist(), common[is_leaf[:-1]].tolist())
    documents = torch.from_numpy(order[is_leaf])[leaves]
    first, length = (torch.from_numpy(x)[documents] for x in (starts, lengths))
    shifts = (length - depths).cumsum(0) - length  # position - depth, by branch
    tree = Tree(length - depths, torch.where(parents < 0, -1, shifts[parents] + depths - 1))

    branches = np.empty_like(order)
    branches[order] = leaves.argsort().numpy()[is_leaf.cumsum() - is_leaf]
    places = _paths(tree, torch.from_numpy(branches), torch.from_numpy(lengths))
    return SharedPrefixes(tree, Ranges(first + depths, first + length).numbers(), places)


def copies_of(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, where many copies of a shared token may be taken. Their gradients are summed in float32.

    In bfloat16, a sum of equal terms stops growing at 256 of them.
    """
    summed_in = torch.promote_types(x.dtype, torch.float32) if x.requires_grad else x.dtype
    return x.to(summed_in)[index.to(x.device)].to(x.dtype)


def _sorted_documents(packed: Packed, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
    """The documents' numbers in sorted order, and how many tokens each has in common with the next."""
    ids, positions = (packed.columns[name].numpy() for name in ("input_ids", "position_ids"))
    keys = np.zeros(len(ids) + lengths.max(), np.int64)  # A block may reach past the last document.
    np.multiply(ids, positions.max() + 1, out=keys[: len(ids)])
    keys[: len(ids)] += positions
    memory = keys.data
    texts = [memory[a:b].tobytes() for a, b in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)]
    order = np.array(sorted(range(len(texts)), key=texts.__getitem__))

    # Neighbours are compared in blocks that double, for as long as they are equal.
    starts, common = starts[order], np.minimum(lengths[order[:-1]], lengths[order[1:]])
    pairs, done = np.arange(len(common)), 0
    while len(pairs):
        size = min(done + 4, common[pairs].max() - done)
        blocks = sliding_window_view(keys[done:], size)
        differs = blocks[starts[pairs]] != blocks[starts[pairs + 1]]
        first = np.where(differs.any(1), done + differs.argmax(1), common[pairs])
        common[pairs] = np.minimum(common[pairs], first)
        done += size
        pairs = pairs[common[pairs] > done]
    return order, common


def _shortest_useful(common: np.ndarray, tokens: int) -> int:
    """A few tokens at the start, such as a chat's header, would tie all trees together and save little."""
    savings = np.bincount(common[common < TILE], minlength=TILE) * np.arange(TILE)
    shortest = int(savings.cumsum().searchsorted(_SHORT_PREFIXES * tokens, side="right"))
    return max(shortest, _PREFIX_OF_MANY) if len(common) >= _MANY_DOCUMENTS else shortest


def _branches(lengths: list[int], common: list[int]) -> tuple[Tensor, ...]:
    """Lay out the tree of sorted leaves, given the tokens that each has in common with the next.

    Returns each branch's leaf, its depth, and its parent branch or -1. At a fork, the path goes on into the
    subtree with the most levels, and the others become branches. That leaves at most log2(leaves) levels.
    A fork's shortest branches come first, since under a window they then have the most keys in common.
    """
    levels, depths = [0] * len(lengths), [0] * len(lengths)
    children: dict[int, list[int]] = {}  # the leaves whose branches fork from a leaf's, the last fork first
    roots: list[int] = []
    forks = [(0, roots)]  # along the current path: each fork's depth, and a leaf for each finished subtree
    for leaf, depth in enumerate([*common, 0]):
        while forks[-1][0] > depth:
            fork_depth, subtrees = forks.pop()
            subtrees.append(leaf)
            subtrees.sort(key=lambda leaf: (levels[leaf], lengths[leaf]))
            leaf = subtrees.pop()
            levels[leaf] = max(levels[leaf], levels[subtrees[-1]] + 1)
            children.setdefault(leaf, []).extend(reversed(subtrees))
            for other in subtrees:
                depths[other] = fork_depth
        if forks[-1][0] < depth:
            forks.append((depth, []))
        forks[-1][1].append(leaf)

    leaves: list[int] = []
    parents, waiting = [], [(root, -1) for root in roots]
    while waiting:
        leaf, parent = waiting.pop()
        if leaf in children:
            waiting += [(child, len(leaves)) for child in children[leaf]]
        leaves.append(leaf)
        parents.append(parent)
    return integers(leaves), integers(depths)[leaves], integers(parents)


def _paths(tree: Tree, branches: Tensor, lengths: Tensor) -> Tensor:
    """The positions of the first `lengths` tokens on the path to each of `branches`, end to end."""
    starts, stops = torch.cat([tree.ancestors, torch.stack([tree.starts, tree.stops])[None]]).unbind(1)
    starts, sizes = starts.T[branches], (stops - starts).T[branches]
    sizes = sizes.cumsum(1).clamp(max=lengths[:, None]).diff(prepend=torch.zeros_like(sizes[:, :1]))
    return Ranges(starts[sizes > 0], (starts + sizes)[sizes > 0]).numbers()
