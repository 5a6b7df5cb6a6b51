"""Which NCCL communicators and connections a ring makes, and when. Without a GPU, NCCL is a stand-in."""

import os
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import ringflash
from ringflash.base import timing
from ringflash.distributed import bootstrap, channels, transport
from ringflash.distributed.channels import NcclChannel
from ringflash.distributed.signatures import MessageTag
from tests import ranks
from tests.reference import DEVICE, GPU, inputs
from tests.ring.checks import sharded_results

ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"


class Channel:
    """Notes the job's ranks that it is asked to connect to."""

    def __init__(self, store, members, *_):
        self.members, self.connected = members, set()

    def post(self, sends, receives):
        self.connected |= {self.members[peer] for peer, _ in (*sends, *receives)}
        return self

    all_gather = reduce_scatter = lambda self, *_: self
    wait = has_failed = lambda self: False


def on_a_stand_in():
    ringflash.Ring(1).shard({"input_ids": torch.arange(8)[None]})  # It connects all ranks, on the host.
    bootstrap.initialize = lambda _: torch.device("meta")
    transport.NcclChannel, transport.StreamMarker = Channel, lambda _: SimpleNamespace(is_passed=lambda: True)
    ring, x, tag = ringflash.Ring(head_parallel=2), torch.ones(4, device="meta"), MessageTag.of("test")
    opened = list(ring.comm._nccl.values())
    ring.comm.all_gather(x, tag), ring.comm.reduce_scatter(x, tag)
    first = ring.rank - ring.rank % 2
    ring.comm.exchange_within(range(first, first + 2), [(ring.rank ^ 1, x)], [], tag)()
    return [(channel.members, channel.connected) for channel in opened]


@pytest.mark.skipif(GPU, reason="needs no GPU, so it is left to machines without")
def test_nccl_starts_with_the_ring_and_a_ulysses_group_has_its_own_communicator():
    with ranks.Pool(4) as pool:
        assert pool.run(on_a_stand_in)[2] == [((0, 1, 2, 3), set()), ((2, 3), {3})]


def test_nccl_is_told_to_order_its_launches_as_soon_as_ringflash_is_imported(monkeypatch):
    monkeypatch.delenv(ORDER, raising=False)
    program = f"import os, ringflash; print(os.environ.get('{ORDER}'))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"


def test_rccl_also_gets_the_context_tracking_that_ordering_needs(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.version, "hip", "7.0")
    ringflash.Ring()
    assert os.environ == {ORDER: "1", "RCCL_ENABLE_CONTEXT_TRACKING": "1"}


class Nccl:
    """The NCCL back end of a group of the program's own."""

    timeout, error = None, "SUCCESS"

    def name(self):
        return "nccl"

    def get_error(self):
        return SimpleNamespace(name=self.error)

    def remember(self, timeout):
        self.timeout = timeout.seconds


class UsedNccl(Nccl):
    """As before torch 2.15, after a collective."""

    _is_initialized, _set_default_timeout = lambda _: True, Nccl.remember


class Nccl2(Nccl):
    """As from torch 2.15 on."""

    name, set_timeout = lambda _: "nccl2", Nccl.remember


def add_group(patch, backend):
    class Group:
        _device_types, _get_backend = [torch.device("cuda")], lambda *_: backend

    patch.setitem(dist.distributed_c10d._world.pg_map, Group(), None)


@pytest.mark.parametrize("kind", [UsedNccl, Nccl2])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_any_class_of_nccl_group_gets_the_timeout_and_is_watched_for_faults(monkeypatch, kind, is_wrapped):
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):  # so that they are put back
        monkeypatch.setattr(dist.distributed_c10d, name, None)
    backend = kind()
    add_group(monkeypatch, SimpleNamespace(wrapped_pg=backend) if is_wrapped else backend)
    channels.set_group_timeouts(77)
    assert backend.timeout == 77 and not channels.a_job_group_has_failed()
    backend.error = "TIMEOUT"
    assert channels.a_job_group_has_failed()


def after_using_nccl(kind):
    os.environ.pop(ORDER, None)
    add_group(pytest.MonkeyPatch(), kind())
    transport.NcclChannel = Channel
    comm = ringflash.Ring().comm
    with pytest.raises(ValueError, match=f"Import ringflash before .* or start the job with {ORDER}=1"):
        comm.open(torch.device("meta"), range(2))
    os.environ[ORDER] = "1"
    comm.open(torch.device("meta"), range(2))


@pytest.mark.skipif(GPU, reason="needs no GPU, so it is left to machines without")
@pytest.mark.parametrize("kind", [UsedNccl, Nccl2])
def test_a_ring_is_refused_if_nccl_has_started_without_ordering_its_launches(kind):
    with ranks.Pool(2, start=False) as pool:
        pool.run(after_using_nccl, kind)


def peers_used():
    """The peers of the ring's point-to-point messages, by group, in a call with dropout and a gather."""
    ring, used = ringflash.Ring(head_parallel=2), {}
    exchange = ring.comm.exchange_within

    def note(group, sends, receives, tag):
        # On the host, collectives are made of messages too.
        if (
            sends[0][1].is_cuda
            if GPU and sends
            else tag.purpose.startswith(("finish step", "exchange heads"))
        ):
            used.setdefault(tuple(group), set()).update(peer for peer, _ in (*sends, *receives))
        return exchange(group, sends, receives, tag)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ring.comm, "exchange_within", note)
        sharded_results(ring.layout(300), *inputs(300), causal=True, dropout=0.1)
    return used


def test_messages_go_only_to_a_ranks_ulysses_group_and_its_like_in_the_other_groups():
    assert ranks.run(4, peers_used)[2] == {(2, 3): {3}, (0, 1, 2, 3): {0}}


def collectives():
    """Without a GPU, the NCCL channel's calls are made on gloo, which has the same interface."""
    comm = ringflash.Ring().comm
    x = torch.arange(6, device=DEVICE).view(3, 2) + 10 * comm.rank
    if GPU:
        everyone, total = comm.all_gather(x, "test"), comm.reduce_scatter(x.bfloat16(), MessageTag.of("test"))
    else:
        channel = NcclChannel.__new__(NcclChannel)
        channel._group, everyone, total = comm._gloo._group, list(torch.empty(3, 3, 2).long()), torch.empty(2)
        channel.all_gather(everyone, x).wait()
        channel.reduce_scatter(total, x.float().unbind()).wait()
    return [int(y[2, 1]) for y in everyone], total.tolist()


def test_the_channels_collectives_gather_and_sum():
    assert ranks.run(3, collectives) == [([5, 15, 25], [30 + 6 * n, 33 + 6 * n]) for n in range(3)]


def test_only_a_first_message_counts_as_a_wait_and_makes_room_for_the_connection(monkeypatch):
    channel, events = NcclChannel.__new__(NcclChannel), []
    channel._device, channel._connected, channel._post = None, set(), lambda *_: events.append("post")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (500 << 20, 80 << 30))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("room"))
    with timing.listening(lambda name, _: nullcontext(events.append(name))):
        for peers in ([1], [1], [1, 2, 3]):
            channel.post([(peer, None) for peer in peers], [])
    assert events == [timing.WAIT, "post", "post", "room", timing.WAIT, "post"]


def timeouts(started_by_ring, options):
    """In seconds: of the world, a group from before the ring, one from after it, and a mesh's."""
    if not started_by_ring:
        dist.init_process_group("gloo")
    before = dist.new_group([0, 1]) if dist.is_initialized() else None
    mesh = ringflash.Ring(mesh={"dp": 2, "cp": 1}, **options).mesh
    groups = dist.group.WORLD, before or dist.group.WORLD, dist.new_group([0, 1]), mesh.get_group("cp")
    return {group._get_backend(torch.device(mesh.device_type)).options._timeout.seconds for group in groups}


@pytest.mark.parametrize(
    ("started_by_ring", "options", "seconds"),
    [(True, {}, 600), (False, {"timeout": 77}, 77), (False, {}, 1800)],
)
def test_every_group_has_the_rings_timeout_unless_a_default_would_undo_a_programs(
    started_by_ring, options, seconds
):
    with ranks.Pool(2, start=False) as pool:
        assert pool.run(timeouts, started_by_ring, options) == [{seconds}] * 2
