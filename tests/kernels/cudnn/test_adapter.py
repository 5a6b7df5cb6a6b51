"""`cudnn` against the reference, alone and in a ring. Where the library cannot run, a stand-in does."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ringflash
from ringflash.ring.partition import STRATEGIES
from tests import calls, ranks, reference
from tests.kernels.cudnn.stand_in import library_or_stand_in
from tests.reference import CUDNN, GPU, HALF, HOPPER, differentiate, inputs, visible
from tests.ring.checks import sharded_results
from tests.ring.test_options import check_call, hard_inputs

# The library compiles for each kind and each size of group, so the heads are listed too.
KINDS = [
    (((64, 64), HALF, ()), (4, 2)),
    (((64, 64), HALF, ("sinks",)), (2, 1)),
    *[
        (((64, 64), HALF, ()), (2, 2)),
        (((128, 128), HALF, ()), (8, 2)),
        (((80, 40), torch.float16, ("sinks",)), (3, 3)),
        (((192, 128), HALF, ("deterministic",)), (2, 2)),
    ]
    * CUDNN,
    *[(((256, 256), HALF, ()), (2, 1))] * (CUDNN and HOPPER),
]


@pytest.mark.parametrize(
    ("kind", "heads"), KINDS, ids=[f"{calls.kind_name(k)}-{h}:{kv}" for k, (h, kv) in KINDS]
)
def test_any_call_matches(kind, heads):
    @settings(max_examples=40 if GPU else 6)
    @given(calls.calls(kind, 700 if GPU else 70))
    def search(call):
        calls.check(call._replace(heads=heads), "cudnn")

    with library_or_stand_in():
        search()


def with_library(function, *arguments):
    with library_or_stand_in():
        return function(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("head_parallel", [1, 2])
def test_any_call_in_a_ring_matches(head_parallel):
    @settings(max_examples=20 if GPU else 3)
    @given(st.data(), st.sampled_from(KINDS[:2]), st.sampled_from(STRATEGIES))
    def search(data, kind, strategy):
        call = data.draw(calls.calls(kind[0], 1100 if GPU else 120, in_a_ring=True))._replace(heads=(4, 2))
        ranks.run(4, with_library, check_call, call, "cudnn", strategy, head_parallel)

    search()


@pytest.mark.slow
def test_no_document_leaks_no_block_goes_stale_and_no_score_overflows():
    ranks.run(4, with_library, hard_inputs, "zigzag", "cudnn")


def worst_blocks(backend):
    """For out, dq, dk and dv, the largest relative error of a block."""
    ring, tensors = ringflash.Ring(), inputs(8192, heads=(2, 1))
    results = sharded_results(ring.layout(8192), *tensors, causal=True, backend=backend)
    if ring.rank:
        return None
    exact = differentiate(reference.dense, *(x.double() for x in tensors), seen=visible(8192, causal=True))
    errors, norms = (
        [reference.block_errors(name, x[name], exact[name]) for name in ("out", "dq", "dk", "dv")]
        for x in (results, dict.fromkeys(results, 0))
    )
    return torch.stack([(error / norm).max() for error, norm in zip(errors, norms, strict=True)]).cpu()


@pytest.mark.slow
@pytest.mark.skipif(not (CUDNN and HOPPER), reason="needs the library, on an H100 or H200")
def test_on_eight_ranks_rounding_each_block_adds_at_most_half_to_the_error(record_property):
    ours, hoppers = (ranks.run(8, worst_blocks, backend)[0] for backend in ("cudnn", "hopper"))
    record_property("errors", (ours.tolist(), hoppers.tolist()))
    assert (ours <= 1.5 * hoppers).all(), ours / hoppers
