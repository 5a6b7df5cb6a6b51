"""A communicator's gloo and NCCL process groups. Every private name of torch.distributed stands here.

They are built directly, because `new_group` needs every rank of the job and one ring may start alone.
"""

import atexit
import contextlib
import itertools
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ringflash.base.timing import WAIT, timed

Messages = Sequence[tuple[int, Tensor]]  # a peer, and a contiguous tensor that is not empty
_NCCL_DTYPES = (torch.bfloat16, torch.float32, torch.float16, torch.uint8)  # Others are sent as bytes.
_LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
_UNUSED_TAG = 2**30
_CONNECTION_BYTES = 400 << 20  # about what NCCL allocates for a peer on the same node
_numbers = itertools.count()


def job_store() -> dist.Store:
    return dist.PrefixStore("ringflash", dist.distributed_c10d._get_default_store())


def job_device() -> str:
    """The type of device on which torch's default group gathers values from the host."""
    return dist.distributed_c10d._get_object_coll_device()


def forget_earlier_failures(store: dist.Store) -> None:
    """Delete the key that a failed NCCL group leaves in the store, which torchrun may keep across a restart.

    A new group that found it would end the healthy job 8 minutes later, and hold up its exit until then.
    """
    store.delete_key("exception_dump")


def order_nccl_launches() -> None:
    """Make NCCL start the kernels of all communicators in the order of the host's calls.

    Otherwise a ring's transfer and an all-gather of ZeRO or FSDP can deadlock. NCCL reads the variable only
    once, so if it has already started, the variable is left unset for `check_launch_order` to notice.
    """
    if not any(map(_has_started, _job_backends("nccl"))):
        os.environ.setdefault(_LAUNCH_ORDER, "1")
        if torch.version.hip:  # RCCL is reported to crash if it orders launches without this.
            os.environ.setdefault("RCCL_ENABLE_CONTEXT_TRACKING", "1")


def check_launch_order() -> None:
    if _LAUNCH_ORDER not in os.environ:
        raise ValueError(
            "NCCL was used before ringflash was imported, so a ring could deadlock with other collectives. "
            f"Import ringflash before init_process_group, or start the job with {_LAUNCH_ORDER}=1."
        )


def set_group_timeouts(seconds: float) -> None:
    """Set the timeout of all process groups, and the default for later ones, which do not inherit it."""
    c10d: Any = dist.distributed_c10d
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout = timedelta(seconds=seconds)
    for backend in _job_backends("gloo", "nccl"):
        _set_timeout(backend, timeout)


def a_job_group_has_failed() -> bool:
    """Whether a collective on GPUs has failed or timed out, in any of the job's process groups."""
    with contextlib.suppress(RuntimeError):  # Another thread may be making or destroying a group.
        return any(map(_has_failed, _job_backends("nccl")))
    return False


def _job_backends(*libraries: str) -> list[Any]:
    """The back ends of the job's groups that run on these libraries. Torch has several classes for NCCL."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    backends = [group._get_backend(device) for group in groups for device in group._device_types]
    unwrapped = [getattr(backend, "wrapped_pg", backend) for backend in backends]  # TORCH_DISTRIBUTED_DEBUG
    return [backend for backend in unwrapped if backend.name().startswith(libraries)]


def _set_timeout(backend: Any, timeout: timedelta) -> None:
    setter = getattr(backend, "_set_default_timeout", None) or backend.set_timeout
    setter(timeout)


def _has_started(nccl: Any) -> bool:
    """The class that torch uses from 2.15 on cannot be asked, and starts NCCL as soon as it is made."""
    return not hasattr(nccl, "_is_initialized") or nccl._is_initialized()


class GlooChannel:
    """A channel for CPU tensors. Waiting blocks the host."""

    def __init__(self, store: dist.Store, ranks: tuple[int, ...], seconds: float, limit: float) -> None:
        """Connecting times out after `seconds`, and a later wait after `limit` seconds."""
        rank = ranks.index(dist.get_rank())
        self._group: Any = dist.ProcessGroupGloo(store, rank, len(ranks), timedelta(seconds=seconds))
        self.limit = timedelta(seconds=limit)
        _set_timeout(self._group, self.limit)

    def post(self, peer: int, x: Tensor, tag: int, sending: bool) -> dist.Work:
        return (self._group.send if sending else self._group.recv)([_bytes(x)], peer, tag)

    def close(self) -> None:
        """Make every wait fail, on the peers too: when one receive times out, gloo closes all connections."""
        for peer in set(range(self._group.size())) - {self._group.rank()}:
            with contextlib.suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                self.post(peer, nothing, _UNUSED_TAG, sending=False).wait(timedelta(milliseconds=1))


class NcclChannel:
    """A channel for GPU tensors, on a high-priority stream. Waiting blocks only the current stream.

    A connection costs GPU memory, so two ranks get one only at their first message, which blocks the host.
    The collectives connect each rank only to its neighbours.
    """

    def __init__(self, store: dist.Store, ranks: tuple[int, ...], device: torch.device, limit: float) -> None:
        options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout, options.global_ranks_in_group = timedelta(seconds=limit), list(ranks)
        options.group_name = f"ringflash{next(_numbers)}"
        self._group: Any = dist.ProcessGroupNCCL(store, ranks.index(dist.get_rank()), len(ranks), options)
        self._device, self._connected = device, set[int]()
        atexit.register(self._group.abort)  # an orderly end would wait for peers that may be gone
        # The first call makes the communicator, and so must involve every rank.
        self.all_gather(list(torch.zeros(len(ranks), 1, device=device)), torch.zeros(1, device=device)).wait()
        torch.cuda.current_stream(device).synchronize()

    def post(self, sends: Messages, receives: Messages) -> dist.Work:
        new = {peer for peer, _ in (*sends, *receives)} - self._connected
        if not new:
            return self._post(sends, receives)
        self._connected |= new
        if torch.cuda.mem_get_info(self._device)[0] < len(new) * _CONNECTION_BYTES:
            torch.cuda.empty_cache()  # NCCL cannot use what torch's allocator holds in reserve.
        with timed(WAIT):  # Connecting blocks, and the monitor must not take a late peer for a hung kernel.
            return self._post(sends, receives)

    def all_gather(self, everyone: Sequence[Tensor], x: Tensor) -> dist.Work:
        return self._group.allgather([list(map(_bytes, everyone))], [_bytes(x)])

    def reduce_scatter(self, total: Tensor, parts: Sequence[Tensor]) -> dist.Work:
        return self._group.reduce_scatter([total], [list(parts)])

    def has_failed(self) -> bool:
        return _has_failed(self._group)

    def _post(self, sends: Messages, receives: Messages) -> dist.Work:
        self._group._start_coalescing()
        for peer, x in receives:
            self._group.recv([_for_nccl(x)], peer, 0)
        for peer, x in sends:
            self._group.send([_for_nccl(x)], peer, 0)
        return self._group._end_coalescing()


def _has_failed(nccl: Any) -> bool:
    return nccl.get_error().name != "SUCCESS"


def _for_nccl(x: Tensor) -> Tensor:
    return x if x.dtype in _NCCL_DTYPES else _bytes(x)


def _bytes(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)
