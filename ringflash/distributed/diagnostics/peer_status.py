"""Asking other ranks what they are doing. A thread in every rank answers, through the job's store."""

import contextlib
import gc
import json
import os
import sys
import sysconfig
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ringflash.distributed.errors import group_by_value
from ringflash.distributed.rendezvous import serves_store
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
_PYTHON, _TORCH = sysconfig.get_path("stdlib"), str(Path(torch.__file__).parent)
_COLLECTIVES = str(Path(dist.__file__).parent)
_FOR_EVER = 2**62
_UNANSWERED = "[0]"
_SILENT = "no answer, so dead or stopped, or its link is down"
_MOST_LINES = 5
_LINGER_SECONDS = 10.0
COMPILING, EXITED = "compiling", "has exited"


class Status(NamedTuple):
    doing: str
    signature: CallSignature


class StatusRequest:
    """Collects the answers of some ranks for as long as it exists."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = ranks
        self.number: int | None = None  # its place among all requests of the job; older answers are stale
        self.answers: dict[int, Status] = {}

    def report(self, asker: int) -> list[str]:
        """What the other ranks are doing, in a few lines. Those that only wait come last."""
        if not self.answers:  # Even the asker's own answer comes through the store.
            node = os.environ.get("MASTER_ADDR", "its node")
            return [
                f"rank 0: the job's store on {node} gives no answer, so dead or stopped, or its link is down."
            ]
        doing = {
            rank: self.answers.get(rank, Status(_SILENT, {})).doing for rank in self.ranks if rank != asker
        }
        groups = sorted(group_by_value(doing), key=lambda group: (group[1] != _SILENT, "waiting" in group[1]))
        return [f"{ranks}: {what}." for ranks, what in groups[:_MOST_LINES]]


class PeerStatus:
    """Polls the store for requests, and answers them. All ranks together poll at most 500 times a second.

    Only its thread touches the store, because a call to a store that is cut off blocks.

    Attributes:
        job_fault: the first message that any rank has given to `announce`.
    """

    def __init__(self, store: Any, waiting: Callable[[], Status | None]) -> None:
        self.rank, self.everyone = dist.get_rank(), range(dist.get_world_size())
        self.interval = max(0.1, len(self.everyone) / 500)
        self.job_fault: str | None = None
        self.stopped = threading.Event()
        self._store, self._waiting = store.clone(), waiting
        self._requests: weakref.WeakSet[StatusRequest] = weakref.WeakSet()
        self._final: Status | None = None
        self._announcement: str | None = None
        self._linger_until = 0.0
        self._lock, self._published = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="ringflash peer status", daemon=True)
        self._thread.start()

    def request(self, ranks: Sequence[int]) -> StatusRequest:
        with self._lock:
            self._requests.add(request := StatusRequest(ranks))
        return request

    def ask_everyone(self) -> StatusRequest:
        """Blocks until all have answered, or have had time to."""
        request, deadline = self.request(self.everyone), time.monotonic() + max(1, 5 * self.interval)
        while len(request.answers) < len(self.everyone) and time.monotonic() < deadline:
            time.sleep(0.02)
        return request

    def set_final(self, final: Status) -> None:
        """Publish a status that stays in the store after this process has ended."""
        self._published.clear()
        self._final = final
        self._published.wait(3 * self.interval)

    def announce(self, message: str) -> str:
        """Tell all ranks why the job must end. Returns `job_fault`."""
        self._announcement, deadline = message, time.monotonic() + max(1, 3 * self.interval)
        while self.job_fault is None and time.monotonic() < deadline:
            time.sleep(0.02)
        self.job_fault = self.job_fault or message
        return self.job_fault

    def stop(self, seconds: float = _LINGER_SECONDS) -> None:
        """The rank that serves the store stays for up to `seconds`, until the others have stopped polling."""
        if not self.stopped.is_set():
            error = getattr(sys, "last_value", None)
            self._final = self._final or Status(f"ended with {error!r:.100}" if error else EXITED, {})
            seconds = min(seconds, 2 if error else seconds) * serves_store()
            self._linger_until = time.monotonic() + seconds
            self.stopped.set()
            self._thread.join(seconds + 1)

    def _serve(self) -> None:
        # If the store's host is gone, errors say so.
        with contextlib.suppress(RuntimeError):
            self._store.set(_key(self.rank), _UNANSWERED)  # An earlier attempt may have left its last status.
            answered = 0
            while not self.stopped.wait(self.interval):
                answered = self._poll(answered)
            self._poll(answered)
            self._store.add("left", 1)
            while time.monotonic() < self._linger_until and self._store.add("left", 0) < len(self.everyone):
                time.sleep(0.02)

    def _poll(self, answered: int) -> int:
        """Publish this rank's status if it is asked for, and read the answers to its own requests.

        `answered` is how many requests the job had made at the last poll. Returns how many it has made now.
        """
        with self._lock:
            requests = list(self._requests)
        announcement, self._announcement = self._announcement, None
        if announcement:
            self._store.compare_set("fault", "", announcement.encode(errors="replace"))
        asked = self._store.add("asked", len(requests) + bool(announcement))
        if final := self._final:
            self._store.set(_key(self.rank), json.dumps([_FOR_EVER, *final]))
            self._published.set()
        elif asked != answered:
            self._store.set(_key(self.rank), json.dumps([asked, *self._own_status()]))
        if asked != answered and self._store.check(["fault"]):
            self.job_fault = self._store.get("fault").decode()
        for request in requests:
            request.number = request.number or asked
            request.answers = self._read(request.ranks, since=request.number)
        return asked

    def _read(self, ranks: Sequence[int], since: int) -> dict[int, Status]:
        keys = list(map(_key, ranks))
        if not self._store.check(keys):  # `multi_get` would wait for a rank that has made no Ring.
            for key in keys:
                self._store.compare_set(key, "", _UNANSWERED)
        stored = zip(ranks, map(json.loads, self._store.multi_get(keys)), strict=True)
        return {rank: Status(*answer) for rank, (number, *answer) in stored if number >= since}

    def _own_status(self) -> Status:
        if is_compiling():
            return Status(COMPILING, {})
        if waiting := self._waiting():
            return waiting
        stack = _stacks().get(threading.main_thread().ident, [])
        waits = any(frame.f_code.co_filename.startswith(_COLLECTIVES) for frame, _ in stack[:1])
        return Status(f"{'waiting in a collective' if waits else 'busy elsewhere'}{place_in(stack)}", {})


def place_in(stack: Iterable[tuple[FrameType, int]]) -> str:
    """As in " (loop.py, line 7, in step)": the first frame that is neither Python's nor torch's."""
    for frame, line in stack:
        file = frame.f_code.co_filename
        if not file.startswith(_TORCH) and (not file.startswith(_PYTHON) or "site-packages" in file):
            return f" ({Path(file).name}, line {line}, in {frame.f_code.co_name})"
    return ""


def _key(rank: int) -> str:
    return f"answer{rank}"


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
