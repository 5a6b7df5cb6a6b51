"""Faults outside a ring's transfers: in a framework's collectives, in a save, or while others wait for data.

The rank that notices one asks all the others what they are doing, and that names the rank at fault.
"""

import atexit
import itertools
import logging
import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

import torch.distributed as dist

from ringflash.distributed.channels import a_job_group_has_failed
from ringflash.distributed.diagnostics.peer_status import EXITED, PeerStatus, Status, place_in
from ringflash.distributed.errors import RingFaultError
from ringflash.distributed.transport import job_watchdog

_POLL_SECONDS = 0.25


class _JobMonitor:
    """A thread for the faults that raise no exception."""

    def __init__(self, peers: PeerStatus, timeout: float) -> None:
        self.peers, self.timeout = peers, timeout
        self._next = (peers.rank + 1) % len(peers.everyone)
        self._thread = threading.Thread(target=self._watch, name="ringflash job monitor", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def fault(self, what: str) -> RingFaultError:
        self.peers.set_final(Status("gave up waiting", {}))
        lines = self.peers.ask_everyone().report(self.peers.rank)
        return RingFaultError("\n  ".join([f"rank {self.peers.rank} {what}.", *lines]))

    def _stop(self) -> None:
        self.peers.stop()
        self._thread.join(1)

    def _watch(self) -> None:
        silences = self._silences()
        while not self.peers.stopped.wait(_POLL_SECONDS):
            if _end and self.peers.job_fault:
                _end(RingFaultError(self.peers.job_fault))
            # Polls are counted, and not a clock, which would run on while the whole job is suspended.
            if _end and next(silences) * _POLL_SECONDS > self.timeout:
                _end(self.fault(f"has not heard from rank {self._next} for {self.timeout:g} s"))
            if a_job_group_has_failed():
                fault = self.fault("timed out or lost its connection in a collective on the GPU")
                if _end:
                    _end(fault)
                logging.getLogger("ringflash").error("%s", fault)  # torch ends the process soon.
                return

    def _silences(self) -> Iterator[int]:
        """At each poll, for how many polls the next rank has owed an answer. So every rank is watched."""
        while True:
            request, polls = self.peers.request([self._next]), 0
            while not request.answers:
                yield (polls := polls + 1)
            # After a normal exit, the store's host may leave next, which is no fault.
            if request.answers[self._next].doing == EXITED:
                yield from itertools.repeat(0)
            del request
            yield from [0] * math.ceil(min(self.timeout / 10, 30) / _POLL_SECONDS)


_monitor: _JobMonitor | None = None
_end: Callable[[RingFaultError], NoReturn] | None = None


def watch_job(timeout: float) -> None:
    """From now on this rank answers the others, and explains a collective that fails."""
    global _monitor
    if dist.is_initialized() and dist.get_world_size() > 1:
        peers = job_watchdog().peers
        if _monitor is None or _monitor.peers is not peers:
            _monitor = _JobMonitor(peers, timeout)
        _explain_uncaught_errors()


@contextmanager
def supervised(end: Callable[[RingFaultError], NoReturn]) -> Iterator[None]:
    """Inside the `with`, call `end`, from any thread, when a rank has failed or is silent for the timeout.

    Only the commands use it. A user's program may let some of its ranks leave without a word.
    """
    global _end
    _end = end
    try:
        yield
    except RuntimeError as error:
        if fault := error if isinstance(error, RingFaultError) else explain(error):
            end(fault)
        raise
    finally:
        _end = None


def explain(error: BaseException) -> RingFaultError | None:
    """What to report in place of `error`, if that is a collective's failure."""
    text = str(error)
    from_gloo = type(error) is RuntimeError and ("gloo/transport" in text or "caused pair closure" in text)
    if _monitor is None or not (from_gloo or isinstance(error, dist.DistError)):
        return None
    what = "timed out" if "timed out" in text.lower() or "timeout" in text.lower() else "lost its connection"
    place = place_in(reversed(list(traceback.walk_tb(error.__traceback__))))
    reason = "" if from_gloo else f": {text.partition(chr(10))[0]}"  # NCCL may have had another reason.
    return _monitor.fault(f"{what} in a collective{place}{reason}")


def announce(message: str) -> str:
    """Tell the job's other ranks to end. Returns the message of the first rank that did so."""
    return message if _monitor is None else _monitor.peers.announce(message)


def leave(message: str) -> None:
    """End the job's other ranks too, before an exit that skips Python's handlers."""
    if _monitor is not None:
        _monitor.peers.announce(message)
        _monitor.peers.stop(seconds=2)


@cache
def _explain_uncaught_errors() -> None:
    before = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: Any) -> None:
        fault = explain(error)
        before(*((RingFaultError, fault, None) if fault else (kind, error, frames)))

    sys.excepthook = hook
