"""Transfers between the ranks of a group, watched so that none waits for ever."""

import atexit
import json
import logging
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ringflash.milestones import Milestone
from ringflash.ring.channels import Gloo, Messages, Nccl
from ringflash.ring.errors import RingFaultError, RingMismatchError, differences, named
from ringflash.ring.facts import Facts, Topic, digest
from ringflash.ring.watch import COMPILE_SECONDS, Wait, Watch
from ringflash.timing import WAIT, timed

Finish = Callable[[], None]  # waits for an exchange; call it once
_TAGGED = ("cpu",)  # the devices whose messages carry their topic's tag


class Link:
    """The ranks `ranks` of the job. Peers are numbered by their place among them.

    This class is the link of a single rank, which has nobody to talk to.
    """

    def __init__(self, ranks: tuple[int, ...], rank: int) -> None:
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)

    def exchange(self, sends: Messages, receives: Messages, topic: Topic) -> Finish:
        """Start these transfers, as one batch. No tensor may be touched until they have finished."""
        sends, receives = ([(peer, x) for peer, x in messages if x.numel()] for messages in (sends, receives))
        return self._post(sends, receives, topic) if sends or receives else lambda: None

    @contextmanager
    def during(self, sends: Messages, receives: Messages, topic: Topic) -> Iterator[None]:
        """An exchange that runs beside the block."""
        finish = self.exchange(sends, receives, topic)
        try:
            yield
        finally:
            finish()

    def tagging(self, device: torch.device, purpose: str, facts: Facts) -> AbstractContextManager[None]:
        """Around a pass. NCCL's messages have no tags, so ranks in different calls would swap their data.

        One tagged byte therefore goes from each host to the next, and the pass does not end without it.
        """
        if self.size == 1 or device.type in _TAGGED:
            return nullcontext()
        ours, theirs = torch.zeros(2, 1, dtype=torch.uint8, device="cpu")
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        return self.during([(after, ours)], [(before, theirs)], Topic.of(purpose, facts))

    def all_to_all(
        self, sends: Sequence[Tensor], receives: Sequence[Tensor], topic: Topic
    ) -> Sequence[Tensor]:
        """Send each rank its tensor, and fill one from each."""
        peers = [peer for peer in range(self.size) if peer != self.rank]
        receives[self.rank].copy_(sends[self.rank])
        self.exchange([(p, sends[p]) for p in peers], [(p, receives[p]) for p in peers], topic)()
        return receives

    def all_gather(self, x: Tensor, topic: Topic | str) -> list[Tensor]:
        """Every rank's `x`, which must have one shape. A text completes "waiting for rank 3 to ..."."""
        topic = Topic.of(topic) if isinstance(topic, str) else topic
        x = x.detach().contiguous()
        return list(self.all_to_all([x] * self.size, [torch.empty_like(x) for _ in self.ranks], topic))

    def gather_values(self, value: Any, topic: Topic) -> dict[int, Any]:
        """Every rank's JSON value, by its rank in the job."""
        if self.size == 1:
            return {self.ranks[0]: value}
        ours = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device="cpu")
        lengths = self.all_gather(torch.tensor([len(ours)], device="cpu"), topic)
        texts = self.all_to_all([ours] * self.size, [ours.new_empty(int(n)) for n in lengths], topic)
        return {rank: json.loads(bytes(text.tolist())) for rank, text in zip(self.ranks, texts, strict=True)}

    def agree(self, facts: Facts, complaint: str | None = None) -> None:
        """Raise on every rank if their facts differ, or if any has a complaint. No GPU takes part."""
        topic = Topic.of("compare arguments")._replace(facts=facts)
        ours = torch.tensor([digest(json.dumps(facts).encode()), complaint is not None], device="cpu")
        if all(torch.equal(x, ours) for x in self.all_gather(ours, topic)) and complaint is None:
            return
        everyone = self.gather_values([facts, complaint], topic)
        if sentences := differences({rank: theirs for rank, (theirs, _) in everyone.items()}):
            rule = "A ring's ranks must pass the same batch, documents, shapes, dtype and options."
            raise RingMismatchError(" ".join([*sentences, rule]))
        raise RingMismatchError(complaint or next(theirs for _, theirs in everyone.values() if theirs))

    def _post(self, sends: Messages, receives: Messages, topic: Topic) -> Finish:
        raise NotImplementedError


class _Connected(Link):
    def __init__(
        self, ranks: tuple[int, ...], timeout: float, device: torch.device | None, watch: Watch
    ) -> None:
        super().__init__(ranks, ranks.index(dist.get_rank()))
        self.timeout, self._watch = timeout, watch
        self.fault: RingFaultError | None = None
        self._limit = 2 * timeout + COMPILE_SECONDS  # the channels' own timeout, in case the watch fails
        try:
            self._gloo = Gloo(ranks, timeout, self._limit)
        except RuntimeError as error:
            raise RingFaultError(
                f"rank {dist.get_rank()} could not connect {named(ranks)}. Each must make the same Ring. "
                "Across nodes, GLOO_SOCKET_IFNAME may have to name the network interface."
            ) from error
        self._nccl: Nccl | None = None
        if device is not None and device.type == "cuda":
            self._gpu_channel(device)

    def is_cut(self) -> bool:
        return self._nccl is not None and self._nccl.has_failed()

    def give_up(self, fault: RingFaultError, queued: bool) -> None:
        """End this link's waits with `fault`."""
        if queued:
            _end_process(fault)
        self.fault = self.fault or fault
        self._gloo.close()

    def _post(self, sends: Messages, receives: Messages, topic: Topic) -> Finish:
        if self.fault:
            raise RingFaultError(f"This ring has already failed: {self.fault}")
        device = (sends or receives)[0][1].device
        if device.type == "cpu":
            return partial(self._wait_on_host, self._post_on_host(sends, receives, topic), topic)
        wait = Wait(self, tuple(self.ranks[peer] for peer, _ in (*sends, *receives)), topic, on_gpu=True)
        channel = self._gpu_channel(device)
        with self._depending_on(wait.peers, topic, on_gpu=True):
            work = channel.post(sends, receives)
        self._watch.on_stream(wait)
        return partial(self._wait_on_stream, work, wait, device)

    def _post_on_host(self, sends: Messages, receives: Messages, topic: Topic) -> list[tuple[int, Any]]:
        works = []
        for sending, messages in ((False, receives), (True, sends)):
            for peer, x in messages:
                with self._depending_on((self.ranks[peer],), topic):
                    works.append((peer, self._gloo.post(peer, x, topic.tag, sending)))
        return works

    def _wait_on_host(self, works: list[tuple[int, Any]], topic: Topic) -> None:
        with timed(WAIT):
            for peer, work in works:
                with self._depending_on((self.ranks[peer],), topic):
                    work.wait(self._gloo.limit)

    @contextmanager
    def _depending_on(self, peers: tuple[int, ...], topic: Topic, on_gpu: bool = False) -> Iterator[None]:
        """Around a call that a lost peer could block or break. NCCL's can be, once it has seen the loss."""
        wait = Wait(self, peers, topic, on_gpu)
        try:
            with self._watch.on_host(wait):
                yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            if self.fault is None:
                # Said at once, because torchrun may end this process before the other ranks have answered.
                logging.getLogger("ringflash").error("rank %d lost a peer while %s.", dist.get_rank(), wait)
                fault = self._watch.explain_loss(wait)
                fault.__cause__ = error if wait.on_gpu else None  # NCCL's reason may be another.
                self.give_up(fault, queued=wait.on_gpu)
            assert self.fault is not None
            raise self.fault from None

    def _wait_on_stream(self, work: Any, wait: Wait, device: torch.device) -> None:
        reached = Milestone(device)
        with timed(WAIT), self._depending_on(wait.peers, wait.topic, on_gpu=True):
            work.wait()
        wait.milestones = reached, Milestone(device)

    def _gpu_channel(self, device: torch.device) -> Nccl:
        if self._nccl is None:
            self._nccl = Nccl(self.ranks, device, self._limit)
            atexit.register(self._watch.drain)  # It runs before the channel's own handler, which aborts.
        return self._nccl


def _end_process(fault: RingFaultError) -> NoReturn:
    """The work that is queued behind a failed transfer cannot be recalled, and must not run on garbage."""
    traceback.print_exception(fault)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


class _Switchboard:
    """The links of one torch.distributed world. Connecting is slow, so rings share them."""

    def __init__(self) -> None:
        self.world, self.watch = weakref.ref(dist.group.WORLD), Watch()
        self.links: dict[tuple[tuple[int, ...], float], _Connected] = {}


_switchboard: _Switchboard | None = None


def connect(ranks: tuple[int, ...], timeout: float, device: torch.device | None = None) -> Link:
    """The link between these ranks of the job. Each of them calls it, and no other rank need."""
    global _switchboard
    if len(ranks) == 1:
        return Link(ranks, 0)
    if _switchboard is None or _switchboard.world() is not dist.group.WORLD:
        if _switchboard:
            _switchboard.watch.stop()
        _switchboard = _Switchboard()
    links = _switchboard.links
    if (ranks, timeout) not in links or links[ranks, timeout].fault:
        links[ranks, timeout] = _Connected(ranks, timeout, device, _switchboard.watch)
    return links[ranks, timeout]
