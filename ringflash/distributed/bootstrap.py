"""This process's place in the job: its device, and the start of torch.distributed."""

import os
import socket
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

# Start-up gets at least this long, even if the ring's timeout is shorter: ranks load at their own pace.
START_SECONDS = 120.0


def initialize(timeout: float = 600) -> torch.device:
    """Start torch.distributed if torchrun launched us and nobody has; return the rank's device."""
    if not dist.is_initialized() and "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        _start(timeout)
    if not torch.cuda.is_available() or (dist.is_initialized() and not _world_serves_gpus()):
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ and torch.cuda.current_device() == 0:
        torch.cuda.set_device(_gpu_index())
    return torch.device("cuda", torch.cuda.current_device())


def initialize_single_process(device: torch.device) -> None:
    """Outside torchrun, give a framework that needs torch.distributed a world of one."""
    if not dist.is_initialized():
        _prefer_loopback()
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        os.environ.setdefault("LOCAL_RANK", str(device.index or 0))


def sharing_gpus() -> bool:
    """Whether this node runs more ranks than it has GPUs, so that ranks take turns on them."""
    return torch.cuda.is_available() and _local_ranks() > torch.cuda.device_count()


def _start(timeout: float) -> None:
    one_node = _local_ranks() == int(os.environ["WORLD_SIZE"])
    if one_node:
        _prefer_loopback()
    if sharing_gpus():
        _let_nccl_share(one_node)
    if torch.cuda.is_available():
        torch.cuda.set_device(_gpu_index())
    start_timeout = timedelta(seconds=max(timeout, START_SECONDS))
    store, rank, size = next(dist.rendezvous("env://", timeout=start_timeout))
    store.set_timeout(start_timeout)
    dist.init_process_group(
        "nccl" if torch.cuda.is_available() else "gloo",
        store=dist.PrefixStore(f"attempt{_attempt(store, rank, size, start_timeout)}", store),
        rank=rank,
        world_size=size,
        timeout=start_timeout,
    )
    assert dist.group.WORLD is not None
    dist.group.WORLD.set_timeout(timedelta(seconds=timeout))


def _prefer_loopback() -> None:
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def _attempt(store: dist.Store, rank: int, size: int, start_timeout: timedelta) -> int:
    """A number that all ranks of this launch share, and no earlier launch had.

    torchrun may keep its store when it restarts workers, dead ranks' addresses included, and its
    count of restarts can differ between nodes. So every process takes a ticket from a counter in the
    store, and rank 0 tells the holder of each new ticket its own, which is that number.
    """
    ticket = store.add("ringflash/tickets", 1)
    if rank > 0:
        attempt = int(store.get(f"ringflash/answer/{ticket}"))
        store.add(f"ringflash/answered/{attempt}", 1)
        return attempt
    answered, deadline = max(ticket - size, 0), time.monotonic() + start_timeout.total_seconds()
    while (arrived := 1 + store.add(f"ringflash/answered/{ticket}", 0)) < size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Only {arrived} of {size} ranks started within {start_timeout}.")
        drawn = store.add("ringflash/tickets", 0)
        for other in range(answered + 1, drawn + 1):
            store.set(f"ringflash/answer/{other}", str(ticket))
        answered = drawn
        time.sleep(0.02)
    return ticket


def _let_nccl_share(one_node: bool) -> None:
    """NCCL refuses two ranks on one GPU unless each seems to be on a host of its own."""
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank{os.environ['RANK']}"
    os.environ["NCCL_NVLS_ENABLE"] = "0"
    if one_node:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ["NCCL_IB_DISABLE"] = "1"
    # DeepSpeed and others take LOCAL_RANK for the index of the GPU.
    os.environ["LOCAL_RANK"] = str(_gpu_index())


def _world_serves_gpus() -> bool:
    return str(dist.get_backend()) != "gloo"


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _gpu_index() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
