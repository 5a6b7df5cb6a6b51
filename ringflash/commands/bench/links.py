"""Stand-ins for a ring's communicator, to time its compute apart from its transfers."""

import time
from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor

from ringflash.distributed.channels import Messages
from ringflash.distributed.signatures import MessageTag
from ringflash.distributed.transport import Communicator, WaitFunction


class NullCommunicator(Communicator):
    """Sends nothing. What would arrive is copied from random numbers, so that the kernels draw real power."""

    def __init__(self, size: int, rank: int, has_fast_links: bool = True) -> None:
        super().__init__(tuple(range(size)), rank)
        self.has_fast_links = has_fast_links  # so that it gets the plan of the ring that it stands for
        self._noise: dict[torch.dtype, Tensor] = {}
        self.sent_bytes = 0  # what it would have sent so far

    def exchange(self, sends: Messages, receives: Messages, tag: MessageTag) -> WaitFunction:
        self.sent_bytes += sum(x.nbytes for _, x in sends)
        for dtype, messages in groupby((x for _, x in receives), attrgetter("dtype")):
            if dtype.is_floating_point:  # NCCL too launches one kernel for many messages.
                targets = list(messages)
                torch._foreach_copy_(targets, [self._noise_like(x) for x in targets])
        return lambda: None

    def _noise_like(self, x: Tensor) -> Tensor:
        if x.dtype not in self._noise or self._noise[x.dtype].numel() < x.numel():
            self._noise[x.dtype] = torch.randn_like(x).flatten()
        return self._noise[x.dtype].as_strided(x.shape, x.stride())

    def all_gather(self, x: Tensor, tag: MessageTag | str) -> list[Tensor]:
        return [x] * self.size  # so that the absent ranks always agree


class ThrottledCommunicator(Communicator):
    """A real communicator, on which no exchange ends before it would have at `speed` bytes a second."""

    def __init__(self, comm: Communicator, speed: float) -> None:
        super().__init__(comm.ranks, comm.rank)
        self._comm, self._speed = comm, speed
        self.seconds = 0.0  # what its transfers have taken so far

    def exchange(self, sends: Messages, receives: Messages, tag: MessageTag) -> WaitFunction:
        size = max(sum(x.nbytes for _, x in messages) for messages in (sends, receives))
        self.seconds += size / self._speed
        due, wait = time.perf_counter() + size / self._speed, self._comm.exchange(sends, receives, tag)

        def wait_longer() -> None:
            wait()
            time.sleep(max(due - time.perf_counter(), 0))

        return wait_longer


class ReplayCommunicator(Communicator):
    """Lets one process run a ring's ranks in turn, on their real data.

    A rank receives what its peer sent when that last ran, or else zeros. So a call's messages are right once
    every rank has run it once for each exchange that depends on an earlier one.
    """

    has_fast_links = True

    def __init__(self, size: int, rank: int, sent: dict[Hashable, Tensor]) -> None:
        super().__init__(tuple(range(size)), rank)
        self._sent = sent
        self.is_sending = True  # Turn this off to time the rank.

    def exchange(self, sends: Messages, receives: Messages, tag: MessageTag) -> WaitFunction:
        if self.is_sending:
            self._sent |= {(tag.number, self.rank, *to): x.clone() for to, x in _numbered(sends)}
        for (peer, number), x in _numbered(receives):
            sent = self._sent.get((tag.number, peer, self.rank, number))
            x.copy_(x.new_zeros(()) if sent is None else sent)
        return lambda: None

    def all_gather(self, x: Tensor, tag: MessageTag | str) -> list[Tensor]:
        key = tag if isinstance(tag, str) else tag.number, x.shape
        self._sent[key, self.rank] = x
        return [self._sent.get((key, rank), x) for rank in range(self.size)]


def _numbered(messages: Messages) -> Iterator[tuple[tuple[int, int], Tensor]]:
    """Each message, after its peer and its number among that peer's."""
    seen: Counter[int] = Counter()
    for peer, x in messages:
        seen[peer] += 1
        yield (peer, seen[peer]), x
