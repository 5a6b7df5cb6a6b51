"""An evaluation's batches, each on one ring, so that the results are those of one process."""

from collections.abc import Iterator
from itertools import islice
from math import ceil
from typing import Any

import torch
from accelerate.utils import concatenate, find_batch_size, recursively_apply
from torch.utils.data import DataLoader

from ringflash.integrations.hf.trainer.processes import RingProcesses
from ringflash.ring import Ring


class EvaluationBatches:
    """Gives each batch of a loader to one ring. In the last turn, a ring left without gets a filler.

    So no sample counts twice, and all ranks make as many calls, which sharded weights need.

    Attributes:
        is_filler: whether the results of this ring's present batch must be dropped.
        samples: the rows of all rings' batches so far.
    """

    def __init__(self, loader: DataLoader[Any], ring: Ring) -> None:
        self._loader, self._ring = loader, ring
        self.dataset = loader.dataset
        self.sized = hasattr(loader.dataset, "__len__")
        self.is_filler, self.samples, self._index = False, 0, 0

    def __len__(self) -> int:
        return ceil(len(self._loader) / self._ring.data_size)

    def __iter__(self) -> Iterator[Any]:
        batches, rank = iter(self._loader), self._ring.data_rank
        self.samples, self._index = 0, rank
        while turn := list(islice(batches, self._ring.data_size)):
            self.samples += sum(find_batch_size(batch) for batch in turn)
            self.is_filler = rank >= len(turn)
            yield turn[0 if self.is_filler else rank]
            self._index += self._ring.data_size

    def gather(self, processes: RingProcesses, results: Any) -> Any:
        """The per-sample results of all rings' present batches. Trainer repeats a loss to a full batch."""
        own = recursively_apply(lambda x: torch.atleast_1d(x)[: self._samples_if_short()].cpu(), results)
        return concatenate(processes.from_all_rings([] if self.is_filler else [own]))

    def _samples_if_short(self) -> int | None:
        size = self._loader.batch_size
        if not (self.sized and size):
            return None
        left = len(self.dataset) - self._index * size  # type: ignore[arg-type]
        return left if left < size else None
