"""Every option in a ring, and the inputs that break other rings."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import ringflash
from ringflash.ring.partition import STRATEGIES
from tests import calls, ranks, reference
from tests.kernels.test_fp8 import rounded
from tests.reference import BACKENDS, DEVICE, GPU, HOPPER, assert_matches, differentiate, inputs, visible
from tests.ring.checks import check, sharded_results


def check_call(call, backend, strategy, head_parallel):
    ring = ringflash.Ring(head_parallel=head_parallel)
    layout = ring.layout(
        call.keys, call.mask.get("documents"), strategy, call.mask["causal"], call.mask["window"]
    )
    calls.check(
        call,
        backend,
        lambda *tensors, **options: sharded_results(layout, *tensors, **options | {"documents": None}),
    )


@pytest.mark.parametrize(
    ("size", "backend"),
    [
        (2, "eager"),
        (3, "eager"),
        (4, "eager"),
        pytest.param(2, "portable", marks=pytest.mark.slow),
        *[(4, "hopper")] * HOPPER,
    ],
)
def test_any_call_matches(size, backend):
    kinds = [kind for kind in calls.KINDS[: 2 if backend != "eager" else 6] if calls.takes(backend, kind)]

    @settings(max_examples=8 if backend == "portable" and not GPU else 20)
    @given(st.data(), st.sampled_from(kinds), st.sampled_from(STRATEGIES))
    def search(data, kind, strategy):
        call = data.draw(calls.calls(kind, 1100 if GPU else 120, in_a_ring=True))
        group_sizes = [n for n in (1, 2, 3, 4) if size % n == call.heads[0] % n == 0]
        ranks.run(size, check_call, call, backend, strategy, data.draw(st.sampled_from(group_sizes)))

    search()


def undivided(tokens, heads, head_parallel=1):
    check(ringflash.Ring(head_parallel=head_parallel), tokens, heads=heads)


@pytest.mark.parametrize(
    ("size", "tokens", "heads", "head_parallel"),
    [
        (2, 1001, (14, 2), 1),
        (3, 1001, (7, 7), 1),
        pytest.param(8, 1001, (8, 1), 1, marks=pytest.mark.slow),
        (4, 3, (8, 1), 1),
        (4, 1, (8, 1), 4),
        (3, 100, (6, 2), 3),
    ],
)
def test_any_length_and_heads_match(size, tokens, heads, head_parallel):
    ranks.run(size, undivided, tokens, heads, head_parallel)


def window_sums(window):
    layout = ringflash.Ring().layout(4096, window=window)
    q, k, v, _ = map(layout.shard, inputs(4096, heads=(1, 1)))
    _, lse = ringflash.attention(0 * q, k, v, causal=True, window=window, layout=layout, return_lse=True)
    return layout.gather(lse, 2).flatten().cpu()


@pytest.mark.parametrize("window", [100, 1500])
def test_a_window_reaches_across_ranks(window):
    expected = torch.arange(1, 4097).clamp(max=window).log()
    torch.testing.assert_close(ranks.run(4, window_sums, window)[0], expected)


def hard_inputs(strategy, backend=None):
    ring, documents = ringflash.Ring(), [37, 1, 90, 128]
    layout, seen = ring.layout(270, documents, strategy), visible(270, causal=True, documents=documents)
    results_of = partial(sharded_results, layout, causal=True, backend=backend)
    q, k, v, dout = tensors = inputs(270)
    clean = results_of(*tensors)

    changed = [torch.cat([-3 * x[:, :37], x[:, 37:256], math.nan * x[:, 256:]], 1) for x in tensors]
    results = results_of(*changed)
    assert torch.equal(results["out"][:, 37:], clean["out"][:, 37:]), "documents or padding leak"
    assert all(results[name].isfinite().all() for name in ("dq", "dk", "dv"))

    owners = layout.gather(torch.full((1, len(layout.positions), 1, 1), ring.rank, device=DEVICE))
    only_one = dout * (owners == ring.size - 1)
    assert_matches(results_of(q, k, v, only_one), q, k, v, only_one, seen)

    q[..., 0], k[..., :1] = 8, 200 * (owners % 3 - 1)  # Scores differ by hundreds between ranks.
    assert_matches(results_of(*tensors), *tensors, seen)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_document_leaks_no_block_goes_stale_and_no_score_overflows(strategy):
    ranks.run(4, hard_inputs, strategy)


def rounding_errors():
    tensors = inputs(4096, heads=(1, 1), dtype=torch.bfloat16)
    results = sharded_results(ringflash.Ring().layout(4096), *tensors, causal=True)
    if dist.get_rank() == 0:
        exact = differentiate(
            reference.dense, *(x.double() for x in tensors), seen=visible(4096, causal=True)
        )
        names = "out", "dq", "dk", "dv"
        return torch.stack([reference.block_errors(name, results[name], exact[name]) for name in names]).cpu()


@pytest.mark.parametrize("size", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_rounding_does_not_grow_with_the_ring(size):
    alone, sharded = (ranks.run(n, rounding_errors)[0] for n in (1, size))
    assert (sharded <= 1.1 * alone).all(), sharded / alone


def drawn_masks(size):
    """Dropout's mask in both passes, under a checkpoint. Every rank's generator starts alike."""
    layout = ringflash.Ring(size).layout(64, strategy="striped")
    identity = layout.shard(torch.eye(64, device=DEVICE)[None, :, None].repeat(1, 1, 2, 1))
    v = identity.clone().requires_grad_()
    torch.manual_seed(0 if size == 2 else dist.get_rank())
    attend = partial(ringflash.attention, layout=layout, dropout=0.3, backend="eager")
    out = checkpoint(lambda v: attend(0 * identity, identity, v) + 0 * v.square(), v, use_reentrant=False)
    out.backward(identity)
    return (layout.gather(out.detach()) > 0).cpu(), (layout.gather(v.grad).transpose(1, 3) > 0).cpu()


def test_a_ring_agrees_on_a_drawn_seed_and_rings_differ():
    [(alone, _)] = ranks.run(1, drawn_masks, 1)
    for forward, backward in ranks.run(4, drawn_masks, 4):
        assert torch.equal(forward, alone) and torch.equal(backward, alone)
    assert not torch.equal(alone[:, :, 0], alone[:, :, 1])
    first, _, second, _ = ranks.run(4, drawn_masks, 2)
    assert not torch.equal(first[0], second[0])


def repeated():
    layout, tensors = ringflash.Ring().layout(1500, [100, 1400]), inputs(1500, heads=(2, 1), dims=(128, 128))
    first, *later = (sharded_results(layout, *tensors, causal=True, deterministic=True) for _ in range(3))
    assert all(torch.equal(results[name], first[name]) for results in later for name in first)


def test_deterministic_gradients_are_the_same_to_the_bit():
    ranks.run(3, repeated)


def compilations():
    def twice(q, k, v, layout):
        attend = partial(ringflash.attention, causal=True, layout=layout, backend="eager")
        return layout.gather(attend(checkpoint(attend, q, k, v, use_reentrant=False), k, v))

    torch.compiler.reset()
    ring, counter = ringflash.Ring(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(twice, backend=counter, fullgraph=True)
    for n in range(20):
        layout = ring.layout(40 + 2 * n, [n + 1, 39 + n])
        *shards, _ = (layout.shard(x).requires_grad_() for x in inputs(layout.tokens, dtype=torch.float32))
        torch.testing.assert_close(
            *(torch.autograd.grad(f(*shards, layout).sum(), shards) for f in (compiled, twice))
        )
    return counter.frame_count


def test_twenty_packings_compile_to_at_most_two_whole_graphs():
    assert max(ranks.run(2, compilations)) <= 2


def in_fp8(head_parallel):
    ring, documents = ringflash.Ring(head_parallel=head_parallel), [700, 30, 4270]
    tensors, options = inputs(5000, dims=(128, 128)), {"causal": True, "precision": "fp8"}
    sent, exchange = set(), ring.comm.exchange
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ring.comm,
            "exchange",
            lambda out, *rest: sent.update(x.dtype for _, x in out if x.is_cuda) or exchange(out, *rest),
        )
        layout = ring.layout(5000, documents, "zigzag")
        ringflash.attention(*map(layout.shard, tensors[:3]), layout=layout, **options)
    assert head_parallel > 1 or sent == {torch.uint8}
    results = sharded_results(layout, *tensors, **options)
    if ring.rank == 0:
        seen = visible(5000, causal=True, documents=documents)
        assert_matches(results, *rounded(*tensors[:3]), tensors[3], seen, fp8=True)
    alone = differentiate(
        partial(ringflash.attention, return_lse=True), *tensors, documents=documents, **options
    )
    return {name: float((results[name] - x).float().norm() / x.float().norm()) for name, x in alone.items()}


@pytest.mark.skipif(not HOPPER, reason="needs an H100 or H200")
@pytest.mark.parametrize("head_parallel", [1, 2])
@pytest.mark.gpu_gate
def test_fp8_blocks_travel_as_bytes_and_only_the_weights_round_differently(head_parallel):
    errors = ranks.run(4, in_fp8, head_parallel)[0]
    assert errors.pop("lse") < 1e-3 and errors.pop("dv") < 0.01 and max(errors.values()) < 0.04, errors


def on_each_back_end():
    for backend in BACKENDS[1:]:
        check(
            ringflash.Ring(),
            2500 if GPU else 300,
            heads=(2, 1),
            documents=[40, 250] + [2200] * GPU,
            backend=backend,
        )


def test_the_kernels_fold_blocks_into_a_state():
    ranks.run(3, on_each_back_end)
