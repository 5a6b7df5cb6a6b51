"""The job's store, and how ranks meet in it before they have any other connection."""

import functools
import os
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from ringflash.distributed.errors import RingFaultError, name_ranks
from ringflash.distributed.launchers import LOOPBACK, Launch

# Start-up gets at least this long, even if the ring's timeout is shorter: ranks load at their own pace.
START_SECONDS = 120.0

_WITH_NVLINK = ((8, 0), (9, 0), (10, 0), (10, 3))  # compute capabilities, but for a few cards on PCIe
_served: list[dist.Store] = []  # kept until the process ends, since other ranks' threads poll it


def open_store(launch: Launch, seconds: float) -> dist.Store:
    """The store at MASTER_ADDR and MASTER_PORT. Rank 0 serves it, unless torchrun does."""
    rank, host, port = launch.rank, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        try:
            _served.append(serve_store(port, launch.on_one_node and host in (LOOPBACK, "localhost")))
        except (OSError, OverflowError, dist.DistError) as error:
            reason = str(error).partition("\n")[0]
            raise OSError(
                f"rank 0 cannot serve the job's store on port {port} of {host}: {reason}. "
                "Set MASTER_PORT to a free port."
            ) from None
    try:
        return dist.TCPStore(host, port, timeout=timedelta(seconds=seconds))
    except dist.DistError as error:
        raise RingFaultError(
            f"rank {rank} could not reach rank 0 at {host}, port {port}, within {seconds:g} s. "
            "Check that it has started, and MASTER_ADDR and MASTER_PORT."
        ) from error


@functools.cache
def serve_store(port: int, loopback: bool) -> dist.TCPStore:
    """Start a store's server. torch's own socket listens on every interface, so `loopback` makes another."""
    listener = None
    if loopback:
        with socket.create_server((LOOPBACK, port)) as server:
            port, listener = server.getsockname()[1], server.detach()
    return dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener,
        use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
    )


def serves_store() -> bool:
    return bool(_served)


def meet(store: dist.Store, ranks: Sequence[int], rank: int, seconds: float) -> dist.Store:
    """Wait for all of `ranks`, and return a part of the store that no earlier meeting has used.

    torchrun may keep its store when it restarts workers, dead ranks' addresses included, and its count of
    restarts can differ between nodes. So every process takes a ticket, a number that no other has had, and
    the part is named after the first rank's ticket. The first rank writes that number under a key for each
    other ticket, where the ticket's holder reads it.
    """
    deadline, pause = time.monotonic() + seconds, max(0.01, len(ranks) / 5000)

    def wait_for(condition: Callable[[], bool], absent: Callable[[], Sequence[int]]) -> None:
        while not condition():
            late = absent() if time.monotonic() > deadline else []
            if late:
                raise RingFaultError(
                    f"rank {rank} waited {seconds:g} s for {name_ranks(late)} to start and make this Ring."
                )
            time.sleep(pause)

    ticket = store.add("tickets", 1)
    if rank != ranks[0]:
        answer = f"answer/{ticket}"
        wait_for(lambda: store.check([answer]), lambda: ranks[:1])
        ticket = int(store.get(answer))
    part, answered = dist.PrefixStore(f"meeting{ticket}", store), max(ticket - len(ranks), 0)

    def all_are_present() -> bool:
        nonlocal answered
        if rank == ranks[0]:
            for other in range(answered + 1, store.add("tickets", 0) + 1):
                store.set(f"answer/{other}", str(ticket))
                answered = other
        return part.add("present", 0) >= len(ranks)

    part.set(f"present/{rank}", _nvlink_node())
    part.add("present", 1)
    wait_for(all_are_present, lambda: [other for other in ranks if not part.check([f"present/{other}"])])
    return part


def have_fast_links(part: dist.Store, ranks: Sequence[int]) -> bool:
    """Whether the ranks that have met in this part are on one node's NVLink. All get the same answer."""
    nodes = set(part.multi_get([f"present/{rank}" for rank in ranks]))
    return len(nodes) == 1 and all(nodes)


def _nvlink_node() -> str:
    """This node's name, or nothing if this rank's GPU is of a kind without NVLink."""
    has_nvlink = torch.cuda.is_initialized() and torch.cuda.get_device_capability() in _WITH_NVLINK
    return socket.gethostname() if has_nvlink else ""
