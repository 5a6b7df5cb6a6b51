"""Assigning transfers to steps, and the simulation of a pass."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from ringflash.ring.plan.steps import Transfers, assign_steps, simulate_pass


@given(st.integers(1, 9), st.integers(1, 12), st.integers(0, 999))
def test_every_transfer_gets_a_step_in_which_both_ranks_have_room(ranks, capacity, seed):
    rows = torch.randint(-3, capacity + 1, (ranks, ranks), generator=torch.Generator().manual_seed(seed))
    rows = rows.clamp(min=0).fill_diagonal_(0)
    steps = assign_steps(rows, capacity)
    assert torch.equal(steps > 0, rows > 0)
    for step in steps.unique():
        in_step = rows * (steps == step)
        assert max(in_step.sum(0).max(), in_step.sum(1).max()) <= capacity


def test_a_transfer_starts_once_both_ranks_have_reached_its_step_and_shares_their_links():
    computing = torch.tensor([[1.0, 5.0, 1.0], [1.0, 1.0, 1.0], [20.0, 0.0, 0.0]])
    transfers = Transfers(*torch.tensor([[1, 0, 1, 2], [1, 0, 2, 3]]).T)
    assert simulate_pass(computing, transfers) == 5 + (2 + 3) + 20
