"""Named ranges around the work that profilers and monitors want to see."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

FORWARD = "ringflash.attention.forward"
BACKWARD = "ringflash.attention.backward"
SAMPLE = "ringflash.attention.sample"  # within BACKWARD. Its subject is the share of the tiles kept.
WAIT = "ringflash.ring.wait"

Range = AbstractContextManager[object]
Listener = Callable[[str, Any], Range]

_UNTIMED = nullcontext()
_listeners: list[Listener] = []  # for the whole process: backward runs in threads of its own


def timed(name: str, subject: Any = None) -> Range:
    """Open a named range for NVTX, torch's profiler and the listeners. Listeners also get `subject`."""
    if _listeners or torch.autograd._profiler_enabled():
        return _watched(name, subject)
    return _nvtx(name)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Run every range inside `listener(name, subject)`."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def _watched(name: str, subject: Any) -> Iterator[None]:
    with _nvtx(name), ExitStack() as ranges:
        if torch.autograd._profiler_enabled():
            ranges.enter_context(torch.profiler.record_function(name))
        for listener in _listeners:
            ranges.enter_context(listener(name, subject))
        yield


def _nvtx(name: str) -> Range:
    return torch.cuda.nvtx.range(name) if torch.cuda.is_initialized() else _UNTIMED
