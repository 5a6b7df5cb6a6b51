"""Starting a command's local ranks through torchrun, and ending a rank that fails."""

import hashlib
import logging
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

_LOOPBACK = "127.0.0.1"


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def start(ranks: int, arguments: list[str]) -> None:
    """Run `ringflash ARGUMENTS` as `ranks` processes, and exit as the first that fails does."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if ranks < 1:
        raise ValueError(f"ranks is {ranks}, and must be at least 1.")
    _prepare_environment(ranks)
    store = _loopback_store()
    logging.disable(logging.ERROR)  # The ranks explain their own failures.
    place = [f"--master-addr={_LOOPBACK}", f"--master-port={store.port}", f"--nproc-per-node={ranks}"]
    try:
        torchrun.run(torchrun.parse_args([*place, "-m", "--", "ringflash", *arguments]))
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            fail(f"rank {rank} was ended by {signal.Signals(-failure.exitcode).name}.")
        sys.exit(failure.exitcode)


def join(ranks: int | None) -> None:
    """Check `--ranks` against the job that torchrun started, and never outlive torchrun."""
    world = int(os.environ["WORLD_SIZE"])
    if ranks not in (None, world, int(os.environ.get("LOCAL_WORLD_SIZE", world))):
        raise ValueError(f"ranks is {ranks}, but torchrun started {world}. Leave it out.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()


def fail(message: str) -> NoReturn:
    """Print an error, once however many ranks meet it, and exit."""
    if _first_to_say(message):
        print(f"ringflash: error: {message}", file=sys.stderr, flush=True)
    if under_torchrun():
        sys.stdout.flush()
        os._exit(1)  # An orderly exit can wait for ever on transfers that no peer will answer.
    sys.exit(1)


def _prepare_environment(ranks: int) -> None:
    linux = sys.platform == "linux"
    cores = len(os.sched_getaffinity(0)) if linux else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, min(8, cores // ranks))))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if linux else "lo0")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # After SIGTERM the ranks finish their step and save, which can take more than torchrun's 30 s.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1800")


def _loopback_store() -> dist.TCPStore:
    """A store on a free port, which torchrun adopts. Its own would listen on every interface."""
    listener = socket.create_server((_LOOPBACK, 0))
    return dist.TCPStore(
        _LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def _exit_with(parent: int) -> None:
    """Exit when torchrun does. If it is killed, its ranks would otherwise go on holding their GPUs."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def _first_to_say(message: str) -> bool:
    """Whether no other rank of this node has printed the message. Each leaves a file in torchrun's folder."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file:
        return True
    digest = hashlib.sha256(message.encode(errors="replace")).hexdigest()
    try:
        (Path(error_file).parent.parent / digest).touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
