"""`Communicator`: point-to-point transfers, and the small collectives that are built from them.

CPU tensors go over gloo and GPU tensors over NCCL. The watchdog times every wait, so none lasts for ever.
"""

import atexit
import pickle
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ringflash.base.timing import WAIT, timed
from ringflash.distributed.channels import GlooChannel, Messages, NcclChannel, check_launch_order, job_store
from ringflash.distributed.diagnostics.stream_markers import StreamMarker
from ringflash.distributed.diagnostics.watchdog import COMPILE_SECONDS, CommWatchdog, Wait
from ringflash.distributed.errors import RingFaultError, name_ranks
from ringflash.distributed.rendezvous import START_SECONDS, have_fast_links, meet
from ringflash.distributed.signatures import MessageTag

T = TypeVar("T")
WaitFunction = Callable[[], None]  # waits for an exchange; call it once
_Posted = list[tuple[Wait, dist.Work]]


class Communicator:
    """Some ranks of the job. A peer is numbered by its place in `ranks`.

    This base class has no channels, which is enough for a single rank. `connect` makes the real one.
    """

    has_fast_links = False  # so fast that even a short step hides the next one's transfers

    def __init__(self, ranks: tuple[int, ...], rank: int) -> None:
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)

    def exchange(self, sends: Messages, receives: Messages, tag: MessageTag) -> WaitFunction:
        """Start these transfers as one batch. Touch none of the tensors before the wait has returned."""
        assert not sends and not receives, "a single rank has no peers"
        return lambda: None

    def exchange_within(
        self, peers: range, sends: Messages, receives: Messages, tag: MessageTag
    ) -> WaitFunction:
        """`exchange` inside a subgroup of these `peers`, such as a Ulysses group."""
        return self.exchange(sends, receives, tag)

    def open(self, device: torch.device, peers: range) -> None:
        """Make these peers' channel for `device` now, not at their first transfer. All must call it."""

    @contextmanager
    def overlap(
        self, sends: Messages, receives: Messages, tag: MessageTag, within: range | None = None
    ) -> Iterator[None]:
        """Start the transfers, run the body of the `with` beside them, and then wait for them."""
        exchange = self.exchange if within is None else partial(self.exchange_within, within)
        wait = exchange(sends, receives, tag)
        try:
            yield
        finally:
            wait()

    def all_to_all(self, sends: Sequence[Tensor], receives: Sequence[Tensor], tag: MessageTag) -> None:
        """Send `sends[p]` to each rank p, and fill `receives[p]` from it."""
        peers = [peer for peer in range(self.size) if peer != self.rank]
        receives[self.rank].copy_(sends[self.rank])
        self.exchange([(p, sends[p]) for p in peers], [(p, receives[p]) for p in peers], tag)()

    def all_gather(self, x: Tensor, tag: MessageTag | str) -> list[Tensor]:
        """Every rank's `x`, which has the same shape on all. A string `tag` is the tag's purpose."""
        x = x.detach().contiguous()
        everyone = [torch.empty_like(x) for _ in self.ranks]
        self._all_gather(everyone, x, MessageTag.of(tag) if isinstance(tag, str) else tag)
        return everyone

    def reduce_scatter(self, parts: Tensor, tag: MessageTag) -> Tensor:
        """The sum of all ranks' `parts[self.rank]`. `parts` is contiguous, with the same shape on all."""
        shares = torch.empty_like(parts)
        self.all_to_all(parts.unbind(), shares.unbind(), tag)
        return shares.sum(0)

    def gather_values(self, value: T, tag: MessageTag) -> dict[int, T]:
        """Every rank's value, by its rank in the job. It can be anything that pickles."""
        values = [value] if self.size == 1 else gather_pickled(value, partial(self.all_gather, tag=tag))
        return dict(zip(self.ranks, values, strict=True))

    def _all_gather(self, everyone: list[Tensor], x: Tensor, tag: MessageTag) -> None:
        self.all_to_all([x] * self.size, everyone, tag)


def gather_pickled(value: T, all_gather: Callable[[Tensor], Iterable[Tensor]]) -> list[T]:
    """Every rank's value, given a function that gathers CPU vectors of one length from those ranks."""
    data = bytearray(pickle.dumps(value))
    longest = max(map(int, all_gather(torch.tensor([len(data)], device="cpu"))))
    padded = torch.frombuffer(data.ljust(longest), dtype=torch.uint8)  # pickle ignores the padding.
    return [pickle.loads(x.numpy().data) for x in all_gather(padded)]


class _ConnectedCommunicator(Communicator):
    """A communicator with channels: one of gloo, and one of NCCL for all its ranks and for each subgroup.

    A subgroup needs its own because, across nodes, NCCL gives even NVLink peers the network's few channels.
    """

    def __init__(
        self, store: dist.Store, ranks: tuple[int, ...], timeout: float, watchdog: CommWatchdog
    ) -> None:
        super().__init__(ranks, ranks.index(dist.get_rank()))
        self.timeout, self._watchdog, self._all = timeout, watchdog, range(len(ranks))
        self.fault: RingFaultError | None = None
        self._limit = 2 * timeout + COMPILE_SECONDS  # the channels' own timeout, in case the watchdog fails
        self._nccl: dict[range, NcclChannel] = {}
        seconds = max(timeout, START_SECONDS)
        self._store = meet(store, ranks, dist.get_rank(), seconds)
        self.has_fast_links = have_fast_links(self._store, ranks)
        try:
            self._gloo = GlooChannel(dist.PrefixStore("gloo", self._store), ranks, seconds, self._limit)
        except RuntimeError as error:
            raise RingFaultError(
                f"rank {dist.get_rank()} could not connect {name_ranks(ranks)}. Across nodes, "
                "GLOO_SOCKET_IFNAME may have to name the network interface."
            ) from error

    def exchange(self, sends: Messages, receives: Messages, tag: MessageTag) -> WaitFunction:
        return self.exchange_within(self._all, sends, receives, tag)

    def exchange_within(
        self, peers: range, sends: Messages, receives: Messages, tag: MessageTag
    ) -> WaitFunction:
        sends, receives = ([(peer, x) for peer, x in messages if x.numel()] for messages in (sends, receives))
        if not sends and not receives:
            return lambda: None
        if self.fault:
            raise RingFaultError(f"This ring has already failed: {self.fault}")
        device = (sends or receives)[0][1].device
        if device.type == "cpu":
            return partial(self._wait_on_host, self._post_on_host(sends, receives, tag))
        renumbered = ([(peer - peers.start, x) for peer, x in messages] for messages in (sends, receives))
        post = partial(self._gpu_channel(device, peers).post, *renumbered)
        return self._post_on_stream(post, [peer for peer, _ in (*sends, *receives)], tag, device)

    def open(self, device: torch.device, peers: range) -> None:
        if device.type != "cpu" and len(peers) > 1:
            self._gpu_channel(device, peers)

    def reduce_scatter(self, parts: Tensor, tag: MessageTag) -> Tensor:
        if parts.is_cpu or not parts.numel():
            return super().reduce_scatter(parts, tag)
        wide = parts.float() if parts.element_size() < 4 else parts  # NCCL rounds after every rank.
        total = torch.empty_like(wide[0])
        post = partial(self._gpu_channel(parts.device, self._all).reduce_scatter, total, wide.unbind())
        self._post_on_stream(post, self._all, tag, parts.device)()
        return total.to(parts.dtype)

    def gpu_channel_failed(self) -> bool:
        return any(channel.has_failed() for channel in list(self._nccl.values()))

    def abort(self, fault: RingFaultError) -> None:
        """End every wait on the host with `fault`, here and on the peers."""
        self.fault = self.fault or fault
        self._gloo.close()

    def _all_gather(self, everyone: list[Tensor], x: Tensor, tag: MessageTag) -> None:
        if x.is_cpu or not x.numel():
            return super()._all_gather(everyone, x, tag)
        post = partial(self._gpu_channel(x.device, self._all).all_gather, everyone, x)
        return self._post_on_stream(post, self._all, tag, x.device)()

    def _post_on_host(self, sends: Messages, receives: Messages, tag: MessageTag) -> _Posted:
        works = []
        for sending, messages in ((False, receives), (True, sends)):
            for peer, x in messages:
                wait = Wait(self, (self.ranks[peer],), tag)
                with self._watchdog.blocking(wait):
                    works.append((wait, self._gloo.post(peer, x, tag.number, sending)))
        return works

    def _wait_on_host(self, works: _Posted) -> None:
        with timed(WAIT):
            for wait, work in works:
                with self._watchdog.blocking(wait):
                    work.wait(self._gloo.limit)

    def _post_on_stream(
        self, post: Callable[[], dist.Work], peers: Sequence[int], tag: MessageTag, device: torch.device
    ) -> WaitFunction:
        wait = Wait(self, self._others(peers), tag, on_gpu=True)
        with self._watchdog.blocking(wait):
            work = post()
        self._watchdog.follow(wait)
        return partial(self._wait_on_stream, work, wait, device)

    def _wait_on_stream(self, work: dist.Work, wait: Wait, device: torch.device) -> None:
        before = StreamMarker(device)
        with timed(WAIT), self._watchdog.blocking(wait):
            work.wait()
        wait.markers = before, StreamMarker(device)

    def _gpu_channel(self, device: torch.device, peers: range) -> NcclChannel:
        if peers not in self._nccl:
            check_launch_order()
            store = dist.PrefixStore(f"nccl/{peers}", self._store)
            ranks = self.ranks[peers.start : peers.stop]
            tag = MessageTag.of("start NCCL")
            wait = Wait(self, self._others(peers), tag, on_gpu=True, paused_seconds=START_SECONDS)
            with self._watchdog.blocking(wait):
                self._nccl[peers] = NcclChannel(store, ranks, device, self._limit)
            atexit.register(self._watchdog.drain)  # It runs before the channel's own handler, which aborts.
        return self._nccl[peers]

    def _others(self, peers: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.ranks[peer] for peer in peers if peer != self.rank)


class _Registry:
    """The communicators of one torch.distributed world. Connecting is slow, so rings share them."""

    def __init__(self) -> None:
        self.world, self.watchdog = weakref.ref(dist.group.WORLD), CommWatchdog()
        self.communicators: dict[tuple[tuple[int, ...], float], _ConnectedCommunicator] = {}
        self.opened: Counter[tuple[int, ...]] = Counter()


_registry: _Registry | None = None


def connect(ranks: tuple[int, ...], timeout: float) -> Communicator:
    """The communicator of these ranks of the job. Each of them must call this; other ranks need not."""
    if len(ranks) == 1:
        return Communicator(ranks, 0)
    registry = _current_registry()
    known = registry.communicators
    if (ranks, timeout) not in known or known[ranks, timeout].fault:
        registry.opened[ranks] += 1
        store = dist.PrefixStore(f"{hash(ranks)}/{registry.opened[ranks]}", job_store())
        known[ranks, timeout] = _ConnectedCommunicator(store, ranks, timeout, registry.watchdog)
    return known[ranks, timeout]


def job_watchdog() -> CommWatchdog:
    return _current_registry().watchdog


def _current_registry() -> _Registry:
    global _registry
    if _registry is None or _registry.world() is not dist.group.WORLD:
        if _registry:
            _registry.watchdog.stop()
        _registry = _Registry()
    return _registry
