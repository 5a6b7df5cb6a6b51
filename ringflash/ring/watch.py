"""The ring's timeout: a thread that notices a wait that lasts too long, and finds out why."""

import atexit
import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch.distributed as dist

from ringflash.milestones import Milestone
from ringflash.ring.channels import job_store
from ringflash.ring.errors import RingFaultError, camps, differences, named
from ringflash.ring.facts import Topic
from ringflash.ring.rollcall import COMPILING, Answer, Question, RollCall

COMPILE_SECONDS = 1800.0  # how much longer than the timeout a rank that is compiling is waited for
_SILENT = "no answer, so dead or stopped"
_TICK = 0.05


class Watched(Protocol):
    ranks: tuple[int, ...]
    timeout: float

    def is_cut(self) -> bool: ...

    def give_up(self, fault: RingFaultError, queued: bool) -> None: ...


@dataclass(eq=False)
class Wait:
    """This rank's wait for some peers: on the host, or on a GPU's stream between two milestones."""

    link: Watched
    peers: tuple[int, ...]
    topic: Topic
    on_gpu: bool = False
    reached: bool = True  # A stream first does the work that the transfer overlaps.
    milestones: tuple[Milestone, Milestone] | None = None  # once the stream is told to wait
    began: float | None = None
    excused: float = 0.0  # the seconds that do not count
    question: Question | None = None

    def __str__(self) -> str:
        return f"waiting for {named(self.peers)} to {self.topic.purpose}"

    def restart(self) -> None:
        self.began, self.excused, self.question = None, 0.0, None

    def follow_stream(self) -> bool:
        """Whether the stream has passed the wait. The clock starts again when it gets there."""
        if self.milestones is None:
            return False
        if not self.reached and self.milestones[0].is_passed():
            self.reached = True
            self.restart()
        # NCCL also ends a transfer that has failed, and what follows it then runs on garbage.
        return self.milestones[1].is_passed() and not self.link.is_cut()


class Watch:
    def __init__(self) -> None:
        self._rank = dist.get_rank()
        self._on_host: list[Wait] = []
        self._queued: deque[Wait] = deque()
        self._roll = RollCall(job_store(), self._answer)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._patrol, name="ringflash watch", daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    @contextlib.contextmanager
    def on_host(self, wait: Wait) -> Iterator[None]:
        self._on_host.append(wait)
        try:
            yield
        finally:
            self._on_host.remove(wait)

    def on_stream(self, wait: Wait) -> None:
        """Call it as the transfer is posted: one that is stuck can also hold up the work before its wait."""
        wait.reached = False
        self._queued.append(wait)

    def drain(self) -> None:
        """Before a sound exit, let the queued transfers end: peers may need them."""
        with contextlib.suppress(IndexError):
            while self._queued[0].milestones and self._thread.is_alive() and not hasattr(sys, "last_value"):
                time.sleep(_TICK)

    def explain_loss(self, wait: Wait) -> RingFaultError:
        """Why a connection has closed: the peer may only have given up on another."""
        question, deadline = self._roll.ask(wait.link.ranks), time.monotonic() + 5 * self._roll.tick
        while len(question.answers) < len(question.ranks) and time.monotonic() < deadline:
            time.sleep(_TICK)
        return self._fault(wait, "lost its connection", question)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1)
        self._roll.stop()

    def _answer(self) -> Answer | None:
        with contextlib.suppress(IndexError):
            wait = (self._queued or self._on_host)[0]
            return Answer(str(wait), wait.topic.facts)
        return None

    def _patrol(self) -> None:
        while not self._stopped.wait(_TICK):
            queued, waits = self._waiting_on_stream(), list(self._on_host)
            if queued and queued.milestones:  # A host that runs minutes ahead of its GPU is not late.
                for wait in waits:
                    wait.restart()
            for wait in filter(None, [*waits, queued]):
                if fault := self._inspect(wait):
                    wait.link.give_up(fault, queued=wait.on_gpu)

    def _waiting_on_stream(self) -> Wait | None:
        """The first wait that the GPU has not passed."""
        while self._queued:
            if not self._queued[0].follow_stream():
                return self._queued[0]
            self._queued.popleft()
        return None

    def _inspect(self, wait: Wait) -> RingFaultError | None:
        if wait.on_gpu and wait.link.is_cut():
            return self.explain_loss(wait)
        wait.began = wait.began or time.monotonic()
        waited, timeout = time.monotonic() - wait.began, wait.link.timeout
        if waited - wait.excused < timeout / 2:
            return None
        wait.question = wait.question or self._roll.ask(wait.link.ranks)
        if _has_excuse(wait, wait.question.answers, waited):
            wait.excused, wait.question = waited, None
        elif waited - wait.excused >= timeout:
            return self._fault(wait, f"timed out after {timeout:g} s", wait.question)
        return None

    def _fault(self, wait: Wait, what: str, question: Question) -> RingFaultError:
        answers = question.answers
        others = {r: answers[r].doing if r in answers else _SILENT for r in question.ranks if r != self._rank}
        lines = [f"{ranks}: {doing}." for ranks, doing in camps(others)] if answers else []
        lines += differences({rank: a.facts for rank, a in answers.items()} | {self._rank: wait.topic.facts})
        self._roll.leave(Answer(f"gave up {wait}", wait.topic.facts))
        return RingFaultError("\n  ".join([f"rank {self._rank} {what} while {wait}.", *lines]))


def _has_excuse(wait: Wait, answers: dict[int, Answer], waited: float) -> bool:
    """Whether a rank is compiling, or the peers are alive and this GPU is still at its own work."""
    if waited < COMPILE_SECONDS and any(answer.doing == COMPILING for answer in answers.values()):
        return True
    return not wait.reached and all(peer in answers for peer in wait.peers)
