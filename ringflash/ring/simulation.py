"""A ring's passes played out on paper: the real plan, with ranks waiting for each other at every step."""

from collections.abc import Sequence

from torch import Tensor

from ringflash.masks.spec import MaskSpec
from ringflash.ring.balance import Hints
from ringflash.ring.deal import Deal
from ringflash.ring.traffic import Traffic, finish
from ringflash.ring.work import pairs_between


class Simulation:
    """
    Attributes:
        work: each rank's unmasked pairs.
        rows: (receiver, owner): the keys that travel.
        steps: how many steps use keys that have travelled.
    """

    def __init__(self, deal: Deal, documents: Sequence[int], hints: Hints) -> None:
        pairs = pairs_between(deal, documents, hints)
        traffic = Traffic(deal, MaskSpec(*hints, (tuple(documents),)).parts(deal.tokens, deal.tokens), pairs)
        self.work, self.rows, self.steps = pairs.sum(1), traffic.rows, traffic.steps
        self._pairs, self._mail = traffic.by_step(pairs), traffic.mail

    def forward(self, pair_seconds: float = 1.0, row_seconds: Tensor | float = 0.0) -> float:
        """When the last rank is done. `row_seconds` is what a key takes to send, by (receiver, owner)."""
        return finish(
            [(work, self._mail(n + 1)) for n, work in enumerate(self._pairs * pair_seconds)], row_seconds
        )

    def backward(self, pair_seconds: float = 1.0, row_seconds: Tensor | float = 0.0) -> float:
        """Two thirds of a rank's own block come last, while the last gradients go home in fp32."""
        own, *others = self._pairs * pair_seconds
        computing = enumerate([own / 3, *others, 2 * own / 3])
        return finish(
            [(work, self._mail(n + 1) + 2 * self._mail(n - 1).T) for n, work in computing], row_seconds
        )
