"""Faults on a communicator's GPU path, which meta tensors take too. NCCL and the stream are stand-ins."""

import atexit
import os
import signal
import time
from math import inf
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import ringflash
from ringflash.distributed import transport
from ringflash.distributed.signatures import MessageTag
from tests import ranks
from tests.reference import GPU

pytestmark = pytest.mark.skipif(GPU, reason="needs no GPU, so it is left to machines without")
TIMEOUT = 2
PURPOSE = "finish step 1 of the backward pass"


class Channel:
    """Its stream reaches a wait, and then passes it, so many seconds after the post."""

    def __init__(self, reached=inf, passed=inf, cut=inf, posting=None):
        self._seconds, self._posting = (reached, passed, cut), posting

    def post(self, sends, receives):
        if self._posting:
            self._posting()
        *self._due, self._cut = (time.monotonic() + seconds for seconds in self._seconds)
        return SimpleNamespace(wait=lambda: None)

    all_gather = post

    def has_failed(self):
        return time.monotonic() > getattr(self, "_cut", inf)

    def marker(self, device):
        due = self._due.pop(0)
        return SimpleNamespace(is_passed=lambda: time.monotonic() > due)


def blocks():
    time.sleep(60)


def raises():
    raise dist.DistBackendError("remote process exited")


def transfer(errors, channel, peer="alive", waits=True):
    """Rank 0 posts one transfer and exits. Returns the seconds for which its exit handlers ran."""
    os.dup2(os.open(errors / f"{dist.get_rank()}", os.O_CREAT | os.O_WRONLY), 2)
    comm = ringflash.Ring(timeout=TIMEOUT).comm
    comm.all_gather(torch.ones(1), "start")
    if comm.rank == 1:
        return peer == "stopped" and os.kill(os.getpid(), signal.SIGSTOP)
    transport.NcclChannel, transport.StreamMarker = lambda *_: channel, channel.marker
    atexit.register = (handlers := []).append
    wait = comm.exchange([(1, torch.ones(1, device="meta"))], [], MessageTag.of(PURPOSE))
    wait() if waits else blocks()
    start = time.monotonic()
    for handler in handlers:
        handler()
    return time.monotonic() - start


def run_ahead(channel):
    """Rank 1's host waits for its GPU, and rank 0's goes on to their next meeting."""
    comm = ringflash.Ring(timeout=TIMEOUT).comm
    transport.NcclChannel, transport.StreamMarker = lambda *_: channel, channel.marker
    comm.all_gather(torch.ones(1, device="meta"), PURPOSE)
    time.sleep(1.5 * TIMEOUT * comm.rank)
    return comm.all_gather(torch.tensor([comm.rank]), "meet")


def outcome_of(tmp_path, *arguments, **options):
    with ranks.Pool(2) as pool:
        outcome = pool.outcomes(transfer, tmp_path, *arguments, **options, timeout=50, grace=0.1)[0]
    return outcome, (tmp_path / "0").read_text()


@pytest.mark.parametrize(
    ("channel", "options", "what"),
    [
        pytest.param(Channel(posting=blocks), {}, "timed out", id="the post blocks"),
        pytest.param(Channel(posting=raises), {}, "lost its connection", id="the post raises"),
        pytest.param(Channel(reached=0), {}, "timed out", id="the transfer never ends"),
        pytest.param(Channel(0, 0.2, cut=0.1), {}, "lost its connection", id="NCCL ends a failed transfer"),
        pytest.param(Channel(), {"peer": "stopped"}, "timed out", id="it holds up the stream"),
        pytest.param(Channel(cut=0), {"waits": False}, "lost its connection", id="it holds up the host"),
    ],
)
def test_a_failed_transfer_ends_the_process_and_names_the_peer(tmp_path, channel, options, what):
    outcome, said = outcome_of(tmp_path, channel, **options)
    assert "died" in str(outcome) and f"rank 0 {what}" in said, said
    assert f"while waiting for rank 1 to {PURPOSE}" in said


def test_own_work_is_no_stall_and_an_exit_waits_for_what_is_queued(tmp_path):
    seconds, said = outcome_of(tmp_path, Channel(reached=1.45 * TIMEOUT, passed=2.2 * TIMEOUT))
    assert "RingFaultError" not in said and seconds > 2 * TIMEOUT


def test_a_host_that_is_ahead_of_its_gpu_waits_for_the_others():
    with ranks.Pool(2) as pool:
        assert pool.run(run_ahead, Channel(reached=1.5 * TIMEOUT, passed=1.5 * TIMEOUT)) == [[0, 1]] * 2
