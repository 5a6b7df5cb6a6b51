"""Each batch of an evaluation runs on one ring, so that the results are those of one process."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice, pairwise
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
        self.is_filler, self.samples = False, 0
        self._samples_if_last: int | None = None  # The last batch of all may be short.

    def __len__(self) -> int:
        return ceil(len(self._loader) / self._ring.data_size)

    def __iter__(self) -> Iterator[Any]:
        batches, rank = iter(self._loader), self._ring.data_rank
        turns = iter(lambda: list(islice(batches, self._ring.data_size)), [])
        self.samples = 0
        for turn, following in pairwise(chain(turns, [[]])):
            self.samples += sum(map(_rows_in, turn))
            self.is_filler = rank >= len(turn)
            is_last = not following and rank == len(turn) - 1
            self._samples_if_last = self._samples_in_last(turn[-1]) if is_last else None
            yield turn[0 if self.is_filler else rank]

    def gather(self, processes: RingProcesses, results: Any) -> Any:
        """Gather the per-sample results of all rings' batches, without Trainer's padding of a short batch."""
        own = recursively_apply(lambda x: torch.atleast_1d(x)[: self._samples_if_last].cpu(), results)
        return concatenate(processes.from_all_rings([] if self.is_filler else [own]))

    def _samples_in_last(self, batch: Any) -> int | None:
        """A collator may pack samples into one row, so the dataset's length is the better guide."""
        if not self.sized:
            return _rows_in(batch)
        size = self._loader.batch_size
        if not size or self._loader.drop_last:
            return None
        return len(self.dataset) % size or None  # type: ignore[arg-type]


def _rows_in(batch: Any) -> int:
    """A trainer that samples its own completions gets a list of the dataset's records."""
    return len(batch) if isinstance(batch, list) and isinstance(batch[0], Mapping) else find_batch_size(batch)
