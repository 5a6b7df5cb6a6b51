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

from ringflash.ring.facts import Facts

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


class Answer(NamedTuple):
    doing: str
    facts: Facts


class Question:
    """Collects the answers of some ranks for as long as it exists."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = ranks
        self.number: int | None = None  # answers that were given before it do not count
        self.answers: dict[int, Answer] = {}


class RollCall:
    """Until somebody asks, it costs the store one request a tick, and the whole job 500 a second."""

    def __init__(self, store: Any, waiting: Callable[[], Answer | None]) -> None:
        self.tick = max(0.1, dist.get_world_size() / 500)
        self._store, self._rank, self._waiting = store.clone(), dist.get_rank(), waiting
        self._questions: weakref.WeakSet[Question] = weakref.WeakSet()
        self._last_words: Answer | None = None
        self._lock, self._spoken, self._stopped = threading.Lock(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="ringflash roll call", daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def ask(self, ranks: Sequence[int]) -> Question:
        with self._lock:
            self._questions.add(question := Question(ranks))
        return question

    def leave(self, last_words: Answer) -> None:
        """Leave an answer that outlives this process."""
        self._spoken.clear()
        self._last_words = last_words
        self._spoken.wait(3 * self.tick)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)

    def _serve(self) -> None:
        answered = 0
        try:
            while not self._stopped.wait(self.tick):
                answered = self._take_turn(answered)
        except RuntimeError:  # The store's host has gone. Errors then name only the peers awaited.
            return

    def _take_turn(self, answered: int) -> int:
        with self._lock:
            questions = list(self._questions)
        asked = self._store.add("asked", len(questions))
        if last_words := self._last_words:
            self._store.set(f"answer{self._rank}", json.dumps([_FOR_EVER, *last_words]))
            self._spoken.set()
        elif asked != answered:
            self._store.set(f"answer{self._rank}", json.dumps([asked, *self._answer()]))
        for question in questions:
            question.number = question.number or asked
            question.answers = self._read(question.ranks, since=question.number)
        return asked

    def _read(self, ranks: Sequence[int], since: int) -> dict[int, Answer]:
        # Unlike `get`, this does not wait for a key that is missing.
        stored = {rank: json.loads(self._store.compare_set(f"answer{rank}", "", "[0]")) for rank in ranks}
        return {rank: Answer(*answer) for rank, (number, *answer) in stored.items() if number >= since}

    def _answer(self) -> Answer:
        if is_compiling():
            return Answer(COMPILING, {})
        if waiting := self._waiting():
            return waiting
        for frame, line in _stacks().get(threading.main_thread().ident, []):
            if not frame.f_code.co_filename.startswith(_LIBRARIES):
                where = f"{Path(frame.f_code.co_filename).name}, line {line}, in {frame.f_code.co_name}"
                return Answer(f"busy elsewhere ({where})", {})
        return Answer("busy elsewhere", {})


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
