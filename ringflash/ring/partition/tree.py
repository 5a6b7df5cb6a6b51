"""`Tree`: documents that share their prefixes, stored as branches in one sequence.

A branch is a leaf's own tokens. It continues the path that ends at its fork, which is a token of an earlier
branch, or else it is a root. Each branch is followed by the subtrees that fork from it, in the order of their
forks. So what tokens see of their ancestors at one level is a span whose bounds never decrease.

    rows    a b c d e        sequence   a b c d e | x y | z | u
            a b x y          fork           -1       1    5   2
            a b x z          level           0       1    2   1
            a b c u
"""

import torch
from torch import Tensor


class Tree:
    """A forest of branches. All tensors are int64 and on the CPU, and most have a value for each branch.

    Attributes:
        starts, stops: where the branch lies in the sequence.
        forks: the position of the token that the branch continues, or -1 for a root.
        levels: how many branches are above it.
        ancestors: (level, 2, branches): the start and stop of the tokens that the branch sees in its
            ancestor at that level. Both are 0 if it has none there.
        depths: how many tokens of its path come before the branch.
    """

    def __init__(self, lengths: Tensor, forks: Tensor | None = None) -> None:
        """Without `forks`, every branch is a root, as in a row of packed documents."""
        self.stops = lengths.cumsum(0)
        self.starts = self.stops - lengths
        self.forks = torch.full_like(lengths, -1) if forks is None else forks
        self.levels, climbed = torch.zeros_like(lengths), []
        branches = (self.forks >= 0).nonzero()[:, 0]
        reached = self.forks[branches]
        while len(branches):
            parents = self.branch_of(reached)
            climbed.append((branches, self.starts[parents], reached + 1))
            self.levels[branches] += 1
            reached = self.forks[parents]
            branches, reached = branches[reached >= 0], reached[reached >= 0]
        self.ancestors = lengths.new_zeros(len(climbed), 2, len(lengths))
        for height, (branches, *bounds) in enumerate(climbed, 1):
            self.ancestors[self.levels[branches] - height, :, branches] = torch.stack(bounds, 1)
        self.depths = self.ancestors.diff(dim=1).sum((0, 1))

    def branch_of(self, positions: Tensor) -> Tensor:
        """The branch that holds each position. For padding it is the number of branches."""
        return torch.searchsorted(self.stops, positions.contiguous(), right=True)

    def depth_of(self, positions: Tensor) -> Tensor:
        """How many tokens of its path come before each position. None come before padding."""
        branches = self.branch_of(positions)
        shifts = torch.nn.functional.pad(self.depths - self.starts, (0, 1))
        return (positions + shifts[branches]) * (branches < len(self.stops))

    def earlier(self, positions: Tensor, distances: Tensor) -> Tensor:
        """The tokens that come `distances` before `positions` on their paths, which must be that long."""
        found = positions - distances
        climbing = (distances > 0).nonzero()[:, 0]
        branches = self.branch_of(positions[climbing])
        while len(climbing):
            is_above = found[climbing] < self.starts[branches]
            climbing, branches = climbing[is_above], branches[is_above]
            found[climbing] += self.forks[branches] + 1 - self.starts[branches]
            branches = self.branch_of(self.forks[branches])
        return found

    def subtree_stops(self) -> Tensor:
        """For each branch, the number of the first branch after it that is not in its subtree."""
        stops = torch.empty_like(self.levels)
        for level in range(len(self.ancestors) + 1):
            outer = (self.levels <= level).nonzero()[:, 0]
            following = torch.nn.functional.pad(outer, (0, 1), value=len(stops))[1:]
            is_at_level = self.levels[outer] == level
            stops[outer[is_at_level]] = following[is_at_level]
        return stops
