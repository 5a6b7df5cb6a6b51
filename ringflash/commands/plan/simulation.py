"""A ring's passes, simulated: the real schedule, with ranks waiting for each other at every step."""

import torch
from torch import Tensor

from ringflash.base.masks.spec import MaskSpec
from ringflash.ring.partition import Partition
from ringflash.ring.partition.cost import pairs_between
from ringflash.ring.plan.comm_schedule import CommSchedule, work_by_step
from ringflash.ring.plan.steps import Transfers, simulate_pass


class Simulation:
    """Simulates a partition under `mask`'s causality and window, with steps of up to `most_rows` keys.

    Attributes:
        work: each owner's unmasked pairs.
        rows: (receiver, owner): the keys that are sent.
        steps: how many steps use other ranks' keys.
        buffer_rows: the most rows that any rank receives in one of them.
    """

    def __init__(
        self, partition: Partition, mask: MaskSpec, most_rows: int, fast_links: bool = False
    ) -> None:
        pairs = pairs_between(partition, mask)
        parts = mask._replace(documents=(partition.document_lengths,)).parts(
            partition.tokens, partition.tokens
        )
        schedule = CommSchedule(partition, parts, pairs, most_rows, fast_links)
        self.work, self.rows, self.steps = pairs.sum(1), schedule.rows, schedule.steps
        self.buffer_rows = int(work_by_step(schedule.rows, schedule.step).max())
        self._pairs, self._step = work_by_step(pairs, schedule.step), schedule.step

    def forward(self, pair_seconds: float = 1.0, row_seconds: Tensor | float = 0.0) -> float:
        """The seconds until the last rank is done. `row_seconds` sends one key, by (receiver, owner)."""
        return simulate_pass(self._pairs * pair_seconds, self._keys(row_seconds))

    def backward(self, pair_seconds: float = 1.0, row_seconds: Tensor | float = 0.0) -> float:
        """Two thirds of a rank's own block come last, while the last gradients go home in fp32."""
        own, others = (self._pairs * pair_seconds).split([1, self.steps])
        keys = self._keys(row_seconds)
        gradients = Transfers(keys.during + 2, keys.senders, keys.receivers, 2 * keys.seconds)
        both = Transfers(*(torch.cat(column) for column in zip(keys, gradients, strict=True)))
        return simulate_pass(torch.cat([own / 3, others, 2 * own / 3]), both)

    def _keys(self, row_seconds: Tensor | float) -> Transfers:
        sent = self.rows.nonzero(as_tuple=True)
        return Transfers(self._step[sent] - 1, sent[0], sent[1], (self.rows.double() * row_seconds)[sent])
