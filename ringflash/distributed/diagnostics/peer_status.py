"""Asking other ranks what they are doing. A thread in every rank answers, through the job's store."""

import atexit
import gc
import json
import sys
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ringflash.distributed.signatures import CallSignature

_COMPILERS = (
    "/triton/compiler/",
    "/triton/runtime/build.py",
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
    "/torch/_inductor/async_compile.py",
    "/torch/_inductor/runtime/compile_tasks.py",
    "/torch/utils/cpp_extension.py",
)
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(torch.__file__).parent))
_FOR_EVER = 2**62
COMPILING = "compiling"


class Status(NamedTuple):
    doing: str
    signature: CallSignature


class StatusRequest:
    """Collects the answers of some ranks for as long as it exists."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = ranks
        self.number: int | None = None  # its place among all requests of the job; older answers are stale
        self.answers: dict[int, Status] = {}


class PeerStatus:
    """Polls the store for requests, and answers them. All ranks together poll at most 500 times a second."""

    def __init__(self, store: Any, waiting: Callable[[], Status | None]) -> None:
        self.interval = max(0.1, dist.get_world_size() / 500)
        self._store, self._rank, self._waiting = store.clone(), dist.get_rank(), waiting
        self._requests: weakref.WeakSet[StatusRequest] = weakref.WeakSet()
        self._final: Status | None = None
        self._lock, self._published, self._stopped = threading.Lock(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="ringflash peer status", daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def request(self, ranks: Sequence[int]) -> StatusRequest:
        with self._lock:
            self._requests.add(request := StatusRequest(ranks))
        return request

    def set_final(self, final: Status) -> None:
        """Publish a status that stays in the store after this process has ended."""
        self._published.clear()
        self._final = final
        self._published.wait(3 * self.interval)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)

    def _serve(self) -> None:
        answered = 0
        try:
            while not self._stopped.wait(self.interval):
                answered = self._poll(answered)
        except RuntimeError:  # The store's host is gone. Errors then name only the awaited peers.
            return

    def _poll(self, answered: int) -> int:
        """Status if anybody has asked since request number `answered`, and read the answers to our own."""
        with self._lock:
            requests = list(self._requests)
        asked = self._store.add("asked", len(requests))
        if final := self._final:
            self._store.set(f"answer{self._rank}", json.dumps([_FOR_EVER, *final]))
            self._published.set()
        elif asked != answered:
            self._store.set(f"answer{self._rank}", json.dumps([asked, *self._own_status()]))
        for request in requests:
            request.number = request.number or asked
            request.answers = self._read(request.ranks, since=request.number)
        return asked

    def _read(self, ranks: Sequence[int], since: int) -> dict[int, Status]:
        # Unlike `get`, this does not wait for a key that is missing.
        stored = {rank: json.loads(self._store.compare_set(f"answer{rank}", "", "[0]")) for rank in ranks}
        return {rank: Status(*answer) for rank, (number, *answer) in stored.items() if number >= since}

    def _own_status(self) -> Status:
        if is_compiling():
            return Status(COMPILING, {})
        if waiting := self._waiting():
            return waiting
        for frame, line in _stacks().get(threading.main_thread().ident, []):
            if not frame.f_code.co_filename.startswith(_LIBRARIES):
                where = f"{Path(frame.f_code.co_filename).name}, line {line}, in {frame.f_code.co_name}"
                return Status(f"busy elsewhere ({where})", {})
        return Status("busy elsewhere", {})


def is_compiling(also: tuple[str, ...] = ()) -> bool:
    """Whether another thread is inside a compiler, or in a file whose path contains one of `also`."""
    files = {frame.f_code.co_filename for stack in _stacks().values() for frame, _ in stack}
    return any(part in file for file in files for part in _COMPILERS + also)


def _stacks() -> dict[int | None, list[tuple[FrameType, int]]]:
    """Each thread's frames, innermost first."""
    collecting = gc.isenabled()
    gc.disable()  # a collection inside the next call can deadlock Python 3.11
    try:
        frames = sys._current_frames()
    finally:
        if collecting:
            gc.enable()
    del frames[threading.get_ident()]
    return {thread: list(traceback.walk_stack(frame)) for thread, frame in frames.items()}
