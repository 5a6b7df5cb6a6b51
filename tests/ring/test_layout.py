"""Sharding and gathering, and the checks on a ring's and a layout's arguments."""

import pytest
import torch

import ringflash
from tests import ranks
from tests.reference import DEVICE


def shard_and_gather():
    ring = ringflash.Ring()
    layout, whole = ring.layout(10, [3, 7]), torch.arange(10.0, device=DEVICE, requires_grad=True)
    gathered = layout.gather(layout.shard(whole, 0), 0)
    (gathered * (1 + ring.rank)).sum().backward()
    assert torch.equal(gathered, whole)
    assert torch.equal(whole.grad, torch.zeros_like(whole).index_fill(0, layout.positions, 1 + 2 + 3))


def test_gathers_gradient_sums_over_the_ring_and_shards_is_padded():
    ranks.run(3, shard_and_gather)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ringflash.Ring(2), "this is a single process"),
        (lambda: ringflash.Ring(head_parallel=2), "must divide the ring's size"),
        (lambda: ringflash.Ring(timeout=0), "timeout must be above 0"),
        (lambda: ringflash.Ring(group="world"), "must be a torch.distributed.ProcessGroup"),
        (lambda: ringflash.Ring().layout(8, strategy="zig"), "one of balanced"),
        (lambda: ringflash.Ring().layout(8, [4, 8]), "lengths, not their offsets"),
        (lambda: ringflash.Ring().layout(8, [[4], [4]]), "one list of lengths for every row"),
        (lambda: ringflash.Ring().layout(2**31), "at most 2,147,483,647"),
        (lambda: ringflash.Ring().layout(8).shard(torch.ones(8, 2)), "the layout has 8 tokens"),
        (
            lambda: ringflash.attention(*torch.ones(3, 1, 7, 1, 4), layout=ringflash.Ring().layout(8)),
            "gives it 8",
        ),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
