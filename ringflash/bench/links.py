"""Stand-ins for a ring's link, which tell its compute from its transfers."""

import time

import torch
from torch import Tensor

from ringflash.ring.channels import Messages
from ringflash.ring.facts import Facts, Topic
from ringflash.ring.link import Finish, Link


class Unplugged(Link):
    """Sends nothing. What would arrive is copied from random numbers, so that the kernels draw real power."""

    def __init__(self, size: int, rank: int) -> None:
        super().__init__(tuple(range(size)), rank)
        self._noise: dict[torch.dtype, Tensor] = {}

    def agree(self, facts: Facts, complaint: str | None = None) -> None:
        if complaint:
            raise ValueError(complaint)

    def _post(self, sends: Messages, receives: Messages, topic: Topic) -> Finish:
        for _, x in receives:
            if x.is_floating_point():
                if len(self._noise.get(x.dtype, ())) < x.numel():
                    self._noise[x.dtype] = torch.randn_like(x).flatten()
                x.copy_(self._noise[x.dtype][: x.numel()].view_as(x))
        return lambda: None


class Slowed(Link):
    """A real link, on which no exchange ends before it would have at `speed` bytes a second."""

    def __init__(self, link: Link, speed: float) -> None:
        super().__init__(link.ranks, link.rank)
        self._link, self._speed = link, speed
        self.seconds = 0.0  # that its transfers have taken so far

    def _post(self, sends: Messages, receives: Messages, topic: Topic) -> Finish:
        size = max(sum(x.nbytes for _, x in messages) for messages in (sends, receives))
        self.seconds += size / self._speed
        due, finish = time.perf_counter() + size / self._speed, self._link.exchange(sends, receives, topic)

        def finish_late() -> None:
            finish()
            time.sleep(max(due - time.perf_counter(), 0))

        return finish_late
