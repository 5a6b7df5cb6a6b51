"""Accelerate's view of a job in which each ring is one process.

With whole batches a ring's ranks hold equal values, so a gather over all ranks would count each many times.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import accelerate
import torch
from accelerate import Accelerator, utils
from torch import Tensor

from ringflash.distributed import job
from ringflash.distributed.signatures import MessageTag
from ringflash.ring import Ring


class RingProcesses:
    """Accelerate's collectives between rings, with one value from each ring. All ranks call them."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._alone = ring, False
        places = job.gather((ring.data_rank, ring.rank))
        self._firsts = [places.index((data_rank, 0)) for data_rank in range(ring.data_size)]
        self._index = ring.data_rank

    @property
    def count(self) -> int:
        return 1 if self._alone else len(self._firsts)

    @property
    def index(self) -> int:
        return 0 if self._alone else self._index

    def install(self, accelerator: Accelerator) -> None:
        accelerator.gather, accelerator.reduce = self.gather, self.reduce
        accelerator.gather_for_metrics = partial(self._gather_for_metrics, accelerator.gather_for_metrics)

    def alone(self) -> AbstractContextManager[object]:
        """Make each ring behave as if it were the only one."""
        return patch.object(self, "_alone", True)

    def rank_by_rank(self) -> AbstractContextManager[object]:
        """Count each rank as a process, while a ring's ranks work on different rows."""
        return patch.multiple(self, _firsts=list(range(job.size())), _index=job.rank(), _alone=False)

    def gather(self, data: Any) -> Any:
        return utils.recursively_apply(self._gather_tensor, data, error_on_other_type=True)

    def gather_object(self, items: list[Any]) -> list[Any]:
        return items if self._alone else self.from_all_rings(items)

    def reduce(self, data: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if self._alone:
            return data
        if reduction == "sum" and job.rank() not in self._firsts:
            data = utils.recursively_apply(torch.zeros_like, data, error_on_other_type=True)
        return utils.reduce(data, reduction, scale)

    def from_all_rings(self, items: list[Any]) -> list[Any]:
        """The rings' lists, one after the other."""
        everyone: list[Any] = job.gather(items if job.rank() in self._firsts else None)
        return [item for rank in self._firsts for item in everyone[rank]]

    def from_own_ring(self, value: Any) -> list[Any]:
        """The values of this ring's ranks."""
        return list(self._ring.comm.gather_values(value, MessageTag.of("share a trainer's values")).values())

    def from_first_rank(self, value: Any) -> Any:
        """The value of this ring's first rank."""
        return self.from_own_ring(None if self._ring.rank else value)[0]

    def _gather_tensor(self, x: Tensor) -> Tensor:
        x = torch.atleast_1d(x)
        if self._alone:
            return x
        everyone = utils.gather(x.detach()).unflatten(0, (job.size(), len(x)))
        return torch.cat([everyone[rank] for rank in self._firsts])

    def _gather_for_metrics(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        with patch.object(accelerate.accelerator, "gather_object", self.gather_object):
            return stock(*args, **kwargs)


class StepAccelerator:
    """An accelerator that counts rings, for a step's code. Saving and loading need the real one."""

    def __init__(self, accelerator: Accelerator, processes: RingProcesses) -> None:
        self._accelerator, self._processes = accelerator, processes

    @property
    def num_processes(self) -> int:
        return self._processes.count

    @property
    def process_index(self) -> int:
        return self._processes.index

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)
