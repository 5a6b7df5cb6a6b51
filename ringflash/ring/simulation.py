"""A ring's passes played out on paper: the real plan, with ranks waiting for each other at every step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringflash.masks import Mask
from ringflash.ring.balance import Hints
from ringflash.ring.deal import Deal
from ringflash.ring.traffic import Traffic
from ringflash.ring.work import pairs_between


class Simulation:
    """
    Attributes:
        work: each rank's unmasked pairs.
        rows: (receiver, owner): the keys that travel.
        steps: how many steps use keys that have travelled.
    """

    def __init__(self, deal: Deal, documents: Sequence[int], hints: Hints) -> None:
        traffic = Traffic(deal, Mask(*hints, (tuple(documents),)).parts(deal.tokens, deal.tokens))
        pairs = pairs_between(deal, documents, hints)
        self.work, self.rows, self.steps = pairs.sum(1), traffic.rows, traffic.steps
        self._step = traffic.step
        self._pairs = (
            pairs.new_zeros(deal.ranks, self.steps + 1).scatter_add_(1, traffic.step, pairs).T.double()
        )

    def forward(self, pair_seconds: float = 1.0, row_seconds: Tensor | float = 0.0) -> float:
        """When the last rank is done. `row_seconds` is what a key takes to send, by (receiver, owner)."""
        return self._play(
            [(pairs * pair_seconds, self._mail(n + 1)) for n, pairs in enumerate(self._pairs)], row_seconds
        )

    def backward(self, pair_seconds: float, row_seconds: Tensor | float, gradient_size: float = 2.0) -> float:
        """Two thirds of a rank's own block come last, while the last gradients go home."""
        own, *others = self._pairs * pair_seconds
        computing = [own / 3, *others, 2 * own / 3]
        steps = [
            (seconds, self._mail(n + 1) + gradient_size * self._mail(n - 1).T)
            for n, seconds in enumerate(computing)
        ]
        return self._play(steps, row_seconds)

    def _mail(self, step: int) -> Tensor:
        return torch.where(self._step == step, self.rows, 0).double()

    def _play(self, steps: Sequence[tuple[Tensor, Tensor]], row_seconds: Tensor | float) -> float:
        """A rank's transfers share its link, and start once it and all its peers have reached the step."""
        now = torch.zeros_like(steps[0][0])
        for computing, rows in steps:
            seconds = rows * row_seconds
            ready = torch.where((rows + rows.T) > 0, now, now[:, None]).amax(1)
            now = torch.maximum(now + computing, ready + torch.maximum(seconds.sum(0), seconds.sum(1)))
        return float(now.max())
