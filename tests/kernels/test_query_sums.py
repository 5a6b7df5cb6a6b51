"""dQ comes back from the order in which `hopper` sums it."""

import pytest
import torch

from ringflash.kernels.hopper.query_sums import new_query_sums, rounded
from tests.reference import inputs


@pytest.mark.parametrize(("tokens", "dim"), [(1, 8), (70, 40), (128, 128), (65, 328)])
def test_each_sum_returns_to_its_query_and_column(tokens, dim):
    q = inputs(tokens, batch=2, heads=(3, 3), dims=(dim, dim), dtype=torch.float16)[0]
    total = new_query_sums(q).fill_(torch.nan)
    i, j = torch.arange(tokens)[:, None], torch.arange(dim)
    thread = i % 64 // 16 * 32 + i % 8 * 4 + j % 8 // 2
    total[:, :, i // 64, j // 8, 4 * thread + i % 16 // 8 * 2 + j % 2] = 4 * q.float().transpose(1, 2)
    assert torch.equal(rounded(total, 0.25, q), q)
