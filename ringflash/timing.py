"""Named ranges around the work that profilers and monitors want to see."""

from contextlib import AbstractContextManager, nullcontext

import torch

_UNTIMED = nullcontext()


def timed(name: str) -> AbstractContextManager[object]:
    """A range called `name`. It costs next to nothing while nobody looks."""
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else _UNTIMED
