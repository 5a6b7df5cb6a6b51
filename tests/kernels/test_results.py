"""Every back end against the reference, on the inputs that break attention libraries."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ringflash
from tests import calls
from tests.reference import (
    ALL_BACKENDS,
    BACKENDS,
    DEVICE,
    GPU,
    HALF,
    HOPPER,
    assert_matches,
    differentiate,
    inputs,
    visible,
)

on_full_back_ends = pytest.mark.parametrize("backend", BACKENDS)  # for what `cudnn` refuses


@pytest.fixture(params=ALL_BACKENDS)
def backend(request):
    return request.param


def results_of(backend, *tensors, **options):
    return differentiate(partial(ringflash.attention, backend=backend, return_lse=True), *tensors, **options)


def assert_close(results, expected):
    """Equal, but for the order of the sums."""
    for name, x in results.items():
        torch.testing.assert_close(x, expected[name], rtol=2 * torch.finfo(x.dtype).eps, atol=1e-4, msg=name)


# Between them, these run each of hopper's backward loops with and without turns, and every option.
GATE_KINDS = [
    ((64, 64), HALF, ()),
    ((128, 128), HALF, ()),
    ((128, 128), HALF, calls.OPTIONS),
    ((256, 256), HALF, ()),
    ((192, 128), HALF, ("alibi", "deterministic")),
    ((512, 512), HALF, ()),
    ((328, 400), torch.float16, calls.OPTIONS),
]
KINDS = [pytest.param(kind, marks=pytest.mark.gpu_gate if kind in GATE_KINDS else ()) for kind in calls.KINDS]


@pytest.mark.parametrize("kind", KINDS, ids=calls.kind_name)
@on_full_back_ends
def test_any_call_matches(backend, kind):
    if not calls.takes(backend, kind):
        pytest.skip("hopper does not take float32")
    interpreted = backend == "portable" and not GPU

    @settings(max_examples=5 if interpreted else 25)
    @given(st.data())
    def search(data):
        longest = 700 if GPU else 70 if interpreted and kind[1] == torch.float32 else 280
        calls.check(data.draw(calls.calls(kind, longest)), backend)

    search()


@pytest.mark.parametrize(
    "mask",
    [{}, {"causal": True}, {"window": 170}, {"causal": True, "documents": [37, 1, 290, 0, 50]}],
    ids=str,
)
def test_ranges_of_several_tiles_match(backend, mask):
    tokens = 1401 if GPU else 401
    tensors = inputs(tokens, heads=(2, 1))
    assert_matches(results_of(backend, *tensors, **mask), *tensors, visible(tokens, **mask))


@pytest.mark.parametrize("heads", [(14, 2), (7, 7), (8, 1)])
def test_any_heads_match(backend, heads):
    tensors = inputs(33, heads=heads)
    assert_matches(results_of(backend, *tensors, causal=True), *tensors, visible(33, causal=True))


@pytest.mark.parametrize("dims", [(512, 512), (320, 64), (64, 320)])
@on_full_back_ends
def test_heads_above_256_match(backend, dims):
    tensors = inputs(70, heads=(2, 1), dims=dims)
    assert_matches(results_of(backend, *tensors, causal=True), *tensors, visible(70, causal=True))


def test_the_last_query_sees_the_last_key(backend):
    q, k, v, _ = inputs(3, 64)
    _, lse = ringflash.attention(0 * q, k, v, causal=True, return_lse=True, backend=backend)
    torch.testing.assert_close(lse.cpu(), torch.tensor([62.0, 63.0, 64.0]).log().expand(1, 4, 3))


def test_queries_before_the_first_key_give_zeros(backend):
    tensors = inputs(64, 3)
    results = results_of(backend, *tensors, causal=True)
    assert not results["out"][:, :61].any()
    assert not results["dq"][:, :61].any()
    assert_matches(results, *tensors, visible(64, 3, causal=True))


def test_padding_sees_nothing_and_is_not_seen_whatever_it_holds(backend):
    """One row is padded on the left, one on the right, and one is all padding."""
    i = torch.arange(70)
    real = torch.stack([i >= 21, i < 50, i < 0])
    lo = torch.tensor([21, 0, 0])[:, None].expand(3, 70)
    pair = lo, torch.where(real, i + 1, lo)
    tensors = inputs(70, batch=3, heads=(2, 1))
    poisoned = [torch.where(real.to(DEVICE)[..., None, None], x, math.nan) for x in tensors]
    results = results_of(backend, *poisoned, spans=ringflash.Spans(*pair))
    assert_matches(results, *tensors, visible(70, spans=[pair]))
    assert not any(results[name][~real].any() for name in ("out", "dq", "dk", "dv"))


def test_memory_past_a_tensors_end_is_not_read(backend):
    tensors = inputs(70, dims=(40, 40))
    views = [
        torch.nn.functional.pad(x, (0, 24, 0, 0, 0, 90), value=math.nan)[:, :70, :, :40] for x in tensors
    ]
    assert_matches(results_of(backend, *views), *tensors, visible(70))


@pytest.mark.parametrize("dtype", dict.fromkeys([HALF, torch.float16]), ids=str)
@pytest.mark.parametrize("shifts", [(-300, -300), (300, 300), (300, -300), (-300, 300), (50, 0)], ids=str)
def test_extreme_scores_match(backend, shifts, dtype):
    """The first and the last keys' scores are shifted. A held maximum overflows if the first are higher."""
    tokens = 900 if GPU else 300
    q, k, v, dout = inputs(tokens, heads=(2, 1), dtype=dtype)
    q[..., 0], k[:, :100, :, 0], k[:, 100:, :, 0] = 8, *shifts
    q[:, 5::7, 0, 0] = 0  # so that only some rows of some heads overflow
    assert_matches(results_of(backend, q, k, v, dout), q, k, v, dout, visible(tokens))


def test_peaked_attention_matches(backend):
    tokens = 1100 if GPU else 300
    q, k, v, dout = inputs(tokens, heads=(2, 1))
    k[:, 0] *= 4
    tensors = 6 * q, k, v, dout
    assert_matches(results_of(backend, *tensors, causal=True), *tensors, visible(tokens, causal=True))


@pytest.mark.parametrize("scale", [0.0, -0.2])
@on_full_back_ends
def test_a_scale_of_zero_or_less_is_a_real_value(backend, scale):
    tensors = inputs(50)
    results = results_of(backend, *tensors, scale=scale, causal=True)
    assert_matches(results, *tensors, visible(50, causal=True), scale=scale)


def test_any_strides_give_what_contiguous_copies_do(backend):
    fused = inputs(67, batch=2, heads=(8, 8))[0]
    q, k, v = fused.split([4, 2, 2], 2)
    dout = inputs(1)[3].expand(2, 67, -1, -1)
    expected = results_of(backend, *(x.contiguous() for x in (q, k, v, dout)), causal=True)
    for view in (
        lambda x: x,
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x[..., :1], x], 3)[..., 1:],
    ):
        assert_close(results_of(backend, *map(view, (q, k, v, dout)), causal=True), expected)


def test_documents_do_not_see_each_other(backend):
    q, k, v, _ = inputs(256, heads=(2, 1))
    attend = partial(ringflash.attention, documents=[37, 1, 90, 128], backend=backend)
    changed = [torch.cat([-3 * x[:, :37], x[:, 37:]], 1) for x in (q, k, v)]
    assert torch.equal(attend(q, k, v)[:, 37:], attend(*changed)[:, 37:])


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (1, 0, 5), (1, 5, 0)])
def test_empty_tensors_give_empty_or_zero_results(backend, batch, queries, keys):
    tensors = inputs(queries, keys, batch=batch)
    results = results_of(backend, *tensors, causal=True)
    assert (results.pop("lse") == -math.inf).all()
    for (name, x), like in zip(results.items(), (tensors[3], *tensors[:3]), strict=True):
        assert x.shape == like.shape and not x.any(), name


@pytest.mark.gpu
@on_full_back_ends
def test_a_batch_of_70000_matches(backend):
    tensors = inputs(4, batch=70_000, heads=(1, 1))  # So many short programs also bring out races.
    assert_matches(results_of(backend, *tensors, causal=True), *tensors, visible(4, causal=True))


@pytest.mark.parametrize("dim", [128, 256, 512] if GPU else [128])
def test_deterministic_gradients_are_the_same_to_the_bit(backend, dim):
    if backend == "cudnn" and dim > (256 if HOPPER else 128):
        pytest.skip("cudnn does not take this head size")
    tensors = inputs(4000 if GPU else 140, heads=(8, 2) if GPU else (2, 1), dims=(dim, dim))
    first = results_of(backend, *tensors, causal=True, deterministic=True)
    torch.use_deterministic_algorithms(True)
    try:
        later = [results_of(backend, *tensors, causal=True) for _ in range(5 if GPU else 1)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(results[name], first[name]) for results in later for name in first)
