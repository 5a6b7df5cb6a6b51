"""A ring's passes, simulated: the real schedule, with ranks waiting for each other at every step."""

from torch import Tensor

from ringflash.masks.spec import MaskSpec
from ringflash.ring.partition import Partition
from ringflash.ring.partition.cost import pairs_between
from ringflash.ring.plan.comm_schedule import CommSchedule, simulate_pass


class Simulation:
    """Of a partition's documents, under `mask`'s causality and window.

    Attributes:
        work: each owner's unmasked pairs.
        rows: (receiver, owner): the keys that are sent.
        steps: how many steps use other ranks' keys.
    """

    def __init__(self, partition: Partition, mask: MaskSpec) -> None:
        pairs = pairs_between(partition, mask)
        parts = mask._replace(documents=(partition.document_lengths,)).parts(
            partition.tokens, partition.tokens
        )
        schedule = CommSchedule(partition, parts, pairs)
        self.work, self.rows, self.steps = pairs.sum(1), schedule.rows, schedule.steps
        self._pairs, self._sent = schedule.work_by_step(pairs), schedule.rows_for_step

    def forward(self, pair_seconds: float = 1.0, row_seconds: Tensor | float = 0.0) -> float:
        """When the last rank is done. `row_seconds` is what a key takes to send, by (receiver, owner)."""
        steps = [(work, self._sent(n + 1)) for n, work in enumerate(self._pairs * pair_seconds)]
        return simulate_pass(steps, row_seconds)

    def backward(self, pair_seconds: float = 1.0, row_seconds: Tensor | float = 0.0) -> float:
        """Two thirds of a rank's own block come last, while the last gradients go home in fp32."""
        own, *others = self._pairs * pair_seconds
        computing = enumerate([own / 3, *others, 2 * own / 3])
        steps = [(work, self._sent(n + 1) + 2 * self._sent(n - 1).T) for n, work in computing]
        return simulate_pass(steps, row_seconds)
