"""A communicator's gloo and NCCL process groups. Every private name of torch.distributed stands here.

They are built directly, because `new_group` needs every rank of the job and one ring may start alone.
"""

import atexit
import contextlib
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ringflash.distributed.bootstrap import START_SECONDS

Messages = Sequence[tuple[int, Tensor]]  # a peer, and a contiguous tensor that is not empty
_UNUSED_TAG = 2**30
_opened: Counter[tuple[Any, ...]] = Counter()


def job_store() -> dist.Store:
    return dist.PrefixStore("ringflash", dist.distributed_c10d._get_default_store())


class GlooChannel:
    """A channel for CPU tensors. Waiting blocks the host."""

    def __init__(self, ranks: tuple[int, ...], timeout: float, limit: float) -> None:
        start_timeout = timedelta(seconds=max(timeout, START_SECONDS))
        self._group: Any = dist.ProcessGroupGloo(*_rendezvous("gloo", ranks), start_timeout)
        self._group._set_default_timeout(timedelta(seconds=limit))
        self.limit = timedelta(seconds=limit)

    def post(self, peer: int, x: Tensor, tag: int, sending: bool) -> Any:
        return (self._group.send if sending else self._group.recv)([_bytes(x)], peer, tag)

    def close(self) -> None:
        """Make every wait fail, on the peers too: when one receive times out, gloo closes all connections."""
        for peer in set(range(self._group.size())) - {self._group.rank()}:
            with contextlib.suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                self.post(peer, nothing, _UNUSED_TAG, sending=False).wait(timedelta(milliseconds=1))


class NcclChannel:
    """A channel for GPU tensors, on a high-priority stream. Waiting blocks only the current stream."""

    def __init__(self, ranks: tuple[int, ...], device: torch.device, limit: float) -> None:
        store, rank, size = _rendezvous("nccl", ranks)
        options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout, options.global_ranks_in_group = timedelta(seconds=limit), list(ranks)
        options.group_name = f"ringflash{_opened.total()}"
        self._group = cast(Any, dist.ProcessGroupNCCL(store, rank, size, options))
        atexit.register(self._group.abort)  # an orderly end would wait for peers that may be gone
        # NCCL connects two ranks at their first message and blocks the host meanwhile, so connect all now.
        warm_up = torch.zeros(2, size, 1, device=device)
        self._group.allreduce([warm_up]).wait()
        sends, receives = ([(peer, x[peer]) for peer in range(size) if peer != rank] for x in warm_up)
        self.post(sends, receives).wait()
        torch.cuda.current_stream(device).synchronize()

    def post(self, sends: Messages, receives: Messages) -> Any:
        self._group._start_coalescing()
        for peer, x in receives:
            self._group.recv([_bytes(x)], peer, 0)
        for peer, x in sends:
            self._group.send([_bytes(x)], peer, 0)
        return self._group._end_coalescing()

    def has_failed(self) -> bool:
        return self._group.get_error().name != "SUCCESS"


def _rendezvous(kind: str, ranks: tuple[int, ...]) -> tuple[dist.Store, int, int]:
    """A part of the store that these ranks alone use, and this process's place among them."""
    _opened[kind, ranks] += 1
    store = dist.PrefixStore(f"{kind}/{hash(ranks)}/{_opened[kind, ranks]}", job_store())
    return store, ranks.index(dist.get_rank()), len(ranks)


def _bytes(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)
