"""`Communicator`: point-to-point transfers, and the small collectives that are built from them.

CPU tensors go over gloo and GPU tensors over NCCL. Every wait is shown to the watchdog, so none lasts for
ever.
"""

import atexit
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ringflash.distributed.channels import GlooChannel, Messages, NcclChannel
from ringflash.distributed.diagnostics.stream_markers import StreamMarker
from ringflash.distributed.diagnostics.watchdog import COMPILE_SECONDS, CommWatchdog, Wait
from ringflash.distributed.errors import RingFaultError, name_ranks
from ringflash.distributed.signatures import MessageTag
from ringflash.timing import WAIT, timed

WaitFunction = Callable[[], None]  # waits for an exchange; call it once


class Communicator:
    """Some ranks of the job. A peer is numbered by its place in `ranks`.

    This base class has no channels, which is enough for a single rank. `connect` makes the real one.
    """

    def __init__(self, ranks: tuple[int, ...], rank: int) -> None:
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)

    def exchange(self, sends: Messages, receives: Messages, tag: MessageTag) -> WaitFunction:
        """Start these transfers as one batch. Touch none of the tensors before the wait has returned."""
        assert not sends and not receives, "a single rank has no peers"
        return lambda: None

    @contextmanager
    def overlap(self, sends: Messages, receives: Messages, tag: MessageTag) -> Iterator[None]:
        """Start the transfers, run the block beside them, and then wait for them."""
        wait = self.exchange(sends, receives, tag)
        try:
            yield
        finally:
            wait()

    def all_to_all(self, sends: Sequence[Tensor], receives: Sequence[Tensor], tag: MessageTag) -> None:
        """Send each rank its tensor, and fill one from each."""
        peers = [peer for peer in range(self.size) if peer != self.rank]
        receives[self.rank].copy_(sends[self.rank])
        self.exchange([(p, sends[p]) for p in peers], [(p, receives[p]) for p in peers], tag)()

    def all_gather(self, x: Tensor, tag: MessageTag | str) -> list[Tensor]:
        """Every rank's `x`, which must have one shape. A text is taken as the tag's purpose."""
        x = x.detach().contiguous()
        everyone = [torch.empty_like(x) for _ in self.ranks]
        self.all_to_all([x] * self.size, everyone, MessageTag.of(tag) if isinstance(tag, str) else tag)
        return everyone

    def gather_values(self, value: Any, tag: MessageTag) -> dict[int, Any]:
        """Every rank's JSON value, by its rank in the job."""
        if self.size == 1:
            return {self.ranks[0]: value}
        ours = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device="cpu")
        texts = [ours.new_empty(int(n)) for n in self.all_gather(torch.tensor(len(ours), device="cpu"), tag)]
        self.all_to_all([ours] * self.size, texts, tag)
        return {rank: json.loads(bytes(text.tolist())) for rank, text in zip(self.ranks, texts, strict=True)}


class _ConnectedCommunicator(Communicator):
    def __init__(
        self, ranks: tuple[int, ...], timeout: float, device: torch.device | None, watchdog: CommWatchdog
    ) -> None:
        super().__init__(ranks, ranks.index(dist.get_rank()))
        self.timeout, self._watchdog = timeout, watchdog
        self.fault: RingFaultError | None = None
        self._limit = 2 * timeout + COMPILE_SECONDS  # the channels' own timeout, in case the watchdog fails
        try:
            self._gloo = GlooChannel(ranks, timeout, self._limit)
        except RuntimeError as error:
            raise RingFaultError(
                f"rank {dist.get_rank()} could not connect {name_ranks(ranks)}. Each must make the same "
                "Ring. Across nodes, GLOO_SOCKET_IFNAME may have to name the network interface."
            ) from error
        self._nccl: NcclChannel | None = None
        if device is not None and device.type == "cuda":
            self._gpu_channel(device)

    def exchange(self, sends: Messages, receives: Messages, tag: MessageTag) -> WaitFunction:
        sends, receives = ([(peer, x) for peer, x in messages if x.numel()] for messages in (sends, receives))
        if not sends and not receives:
            return lambda: None
        if self.fault:
            raise RingFaultError(f"This ring has already failed: {self.fault}")
        device = (sends or receives)[0][1].device
        if device.type == "cpu":
            return partial(self._wait_on_host, self._post_on_host(sends, receives, tag))
        wait = Wait(self, tuple(self.ranks[peer] for peer, _ in (*sends, *receives)), tag, on_gpu=True)
        channel = self._gpu_channel(device)
        with self._watchdog.blocking(wait):
            work = channel.post(sends, receives)
        self._watchdog.follow(wait)
        return partial(self._wait_on_stream, work, wait, device)

    def gpu_channel_failed(self) -> bool:
        return self._nccl is not None and self._nccl.has_failed()

    def abort(self, fault: RingFaultError) -> None:
        """End every wait on the host with `fault`, here and on the peers."""
        self.fault = self.fault or fault
        self._gloo.close()

    def _post_on_host(self, sends: Messages, receives: Messages, tag: MessageTag) -> list[tuple[Wait, Any]]:
        works = []
        for sending, messages in ((False, receives), (True, sends)):
            for peer, x in messages:
                with self._watchdog.blocking(wait := Wait(self, (self.ranks[peer],), tag)):
                    works.append((wait, self._gloo.post(peer, x, tag.number, sending)))
        return works

    def _wait_on_host(self, works: list[tuple[Wait, Any]]) -> None:
        with timed(WAIT):
            for wait, work in works:
                with self._watchdog.blocking(wait):
                    work.wait(self._gloo.limit)

    def _wait_on_stream(self, work: Any, wait: Wait, device: torch.device) -> None:
        before = StreamMarker(device)
        with timed(WAIT), self._watchdog.blocking(wait):
            work.wait()
        wait.markers = before, StreamMarker(device)

    def _gpu_channel(self, device: torch.device) -> NcclChannel:
        if self._nccl is None:
            self._nccl = NcclChannel(self.ranks, device, self._limit)
            atexit.register(self._watchdog.drain)  # It runs before the channel's own handler, which aborts.
        return self._nccl


class _Registry:
    """The communicators of one torch.distributed world. Connecting is slow, so rings share them."""

    def __init__(self) -> None:
        self.world, self.watchdog = weakref.ref(dist.group.WORLD), CommWatchdog()
        self.communicators: dict[tuple[tuple[int, ...], float], _ConnectedCommunicator] = {}


_registry: _Registry | None = None


def connect(ranks: tuple[int, ...], timeout: float, device: torch.device | None = None) -> Communicator:
    """The communicator of these ranks of the job. Each of them must call this; other ranks need not."""
    global _registry
    if len(ranks) == 1:
        return Communicator(ranks, 0)
    if _registry is None or _registry.world() is not dist.group.WORLD:
        if _registry:
            _registry.watchdog.stop()
        _registry = _Registry()
    known = _registry.communicators
    if (ranks, timeout) not in known or known[ranks, timeout].fault:
        known[ranks, timeout] = _ConnectedCommunicator(ranks, timeout, device, _registry.watchdog)
    return known[ranks, timeout]
