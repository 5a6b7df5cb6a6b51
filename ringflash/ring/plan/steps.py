"""Spreading a ring's transfers over steps, and simulating how long ranks then wait for each other."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Transfers(NamedTuple):
    """A pass's messages. Each tensor has one entry for each of them."""

    during: Tensor  # the step whose compute it overlaps
    receivers: Tensor
    senders: Tensor
    seconds: Tensor


def assign_steps(rows: Tensor, capacity: int) -> Tensor:
    """Each transfer's step. There are few, and in none does a rank send or receive over `capacity` rows.

    `rows` and the result are (receiver, owner). Each rank takes its owners in ring order, spread evenly over
    the steps, so that ranks which share a document keep pace with each other. The transfers that go one
    distance around the ring have no receiver or owner in common, so they are placed at once.
    """
    ranks = torch.arange(len(rows), device="cpu")
    owners = (ranks - ranks[:, None]) % len(rows)  # (distance, receiver), like the next two
    counts = rows[ranks, owners]
    fewest = math.ceil(int(torch.maximum(rows.sum(0), rows.sum(1)).max()) / max(capacity, 1))
    turns = (counts > 0).cumsum(0).sub_(1).clamp_(min=0) * fewest // (counts > 0).sum(0).clamp_(min=1)
    received, sent = rows.new_zeros(2, fewest, len(rows))
    for distance in counts.any(1).nonzero()[:, 0].tolist():
        owner, count, step = owners[distance], counts[distance], turns[distance]
        over = (torch.maximum(received[step, ranks], sent[step, owner]) + count > capacity).nonzero()[:, 0]
        if len(over):
            has_room = torch.maximum(received[:, over], sent[:, owner[over]]) + count[over] <= capacity
            step[over] = _next_with_room(has_room, step[over])
            if step.max() == len(sent):
                received, sent = pad(received, (0, 0, 0, 1)), pad(sent, (0, 0, 0, 1))
        received.index_put_((step, ranks), count, accumulate=True)
        sent.index_put_((step, owner), count, accumulate=True)
    return torch.zeros_like(rows).index_put_((ranks, owners), (turns + 1) * (counts > 0))


def _next_with_room(has_room: Tensor, turns: Tensor) -> Tensor:
    """For each column of (steps, transfers), the next step from its turn on, in a circle; or a new step."""
    steps = len(has_room)
    later = (torch.arange(steps, device="cpu")[:, None] - turns) % steps
    wait = torch.where(has_room, later, steps).amin(0)
    return torch.where(wait < steps, (turns + wait) % steps, steps)


def simulate_pass(computing: Tensor, transfers: Transfers) -> float:
    """When the last rank is done, given the seconds of compute by (step, rank).

    A rank's transfers share its link, and start once it and all its peers have reached the step.
    """
    during, receivers, senders, seconds = transfers
    incoming, outgoing = (
        torch.zeros_like(computing).index_put_((during, rank), seconds.to(computing), accumulate=True)
        for rank in (receivers, senders)
    )
    ends = torch.stack([receivers, senders], 1)[during.argsort()]
    counts = (2 * during.bincount(minlength=len(computing))).tolist()
    by_step = ends.flatten().split(counts), ends.flip(1).flatten().split(counts)
    now = torch.zeros_like(computing[0])
    for work, link, ranks, peers in zip(computing, torch.maximum(incoming, outgoing), *by_step, strict=True):
        ready = now.scatter_reduce(0, ranks, now[peers], "amax")
        now = torch.maximum(now + work, ready + link)
    return float(now.max())
