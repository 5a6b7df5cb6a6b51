"""The order of tiles, and calls with more tasks than the GPU has room for at once."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ringflash
from ringflash.base.masks.spec import MaskSpec
from ringflash.base.masks.tile_order import tile_order
from ringflash.kernels import hopper
from ringflash.kernels.accumulators import ForwardAccumulator
from ringflash.kernels.contract import AttentionParams
from tests.reference import (
    DEVICE,
    HOPPER,
    assert_matches,
    block_errors,
    dense,
    differentiate,
    inputs,
    visible,
)

on_hopper = pytest.mark.skipif(not HOPPER, reason="needs an H100 or H200")
attend = partial(ringflash.attention, return_lse=True, backend="hopper")
ROWS = [[700, 3, 130, 0, 500, 41], [90, 1200]]


def assert_heads_match(results, q, k, v, dout, seen):
    """A quarter of the heads at a time, since the reference takes much memory."""
    for n in range(4):
        some = {name: x.chunk(4, 1 if name == "lse" else 2)[n] for name, x in results.items()}
        assert_matches(some, *(x.chunk(4, 2)[n] for x in (q, k, v, dout)), seen)


def spanned(table):
    """Each tile's length, from the table that the kernels read."""
    return torch.stack([x[:, 1, -1] - x[:, 0, 0] for x in table.split(128, 2)], 1).long()


@given(st.lists(st.integers(0, 400), max_size=6), st.none() | st.integers(1, 300), st.integers(1, 900))
def test_the_host_orders_tiles_by_the_lengths_that_the_kernels_find(documents, window, first_key):
    [part] = MaskSpec(True, window, (tuple(documents), (1000,))).parts(2400, 2400)
    mask = part.block(torch.arange(300, 2400, 3), torch.arange(first_key, 2000, 2), torch.device("cpu"))
    lengths, order = spanned(mask.by_query), mask.order
    assert torch.equal(order.is_busy, lengths.amax(0) > 0)
    assert sorted(order.tiles.tolist()) == list(range(lengths.numel()))
    in_order = lengths.flatten()[order.tiles].tolist()
    assert in_order == sorted(in_order, reverse=True)
    busy = order.is_busy.repeat(2)[order.tiles].tolist()
    assert busy == [True] * order.busy + [False] * (len(busy) - order.busy)
    assert not any(in_order) or order.busiest_key == mask.by_query[:, 0, ::128].flatten()[order.tiles[0]]


@pytest.mark.parametrize(
    ("window", "documents", "slides"),
    [(None, None, False), (500, None, True), (None, ((900, 1500, 1600),), False)],
)
def test_a_window_slides_and_long_documents_do_not(window, documents, slides):
    [part] = MaskSpec(True, window, documents).parts(4000, 4000)
    assert part.block(None, 4000, torch.device("cpu")).order.slides is slides


def test_distant_tiles_are_not_mixed():
    lengths = torch.arange(600) % 256 + torch.arange(600) // 256 % 2
    tiles = tile_order(torch.stack([0 * lengths, lengths])[:, None]).tiles.tolist()
    assert tiles == [*range(511, 255, -1), *range(255, 0, -1), *range(599, 512, -1), 0, 512]


@on_hopper
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dims", [(128, 128), (256, 256), (512, 512)])
@pytest.mark.parametrize("documents", [ROWS, [3, 60] * 20], ids=["rows of their own", "short"])
def test_programs_with_many_tasks_match(documents, dims, deterministic):
    tensors = inputs(1400, batch=2, heads=(48, 12), dims=dims)
    results = differentiate(attend, *tensors, causal=True, documents=documents, deterministic=deterministic)
    assert_heads_match(results, *tensors, visible(1400, causal=True, documents=documents))


@on_hopper
@pytest.mark.gpu_gate
def test_a_launch_with_more_tasks_than_its_first_programs_take_does_them_all():
    tensors = inputs(200, batch=64, heads=(64, 16), dims=(128, 128))
    assert_heads_match(differentiate(attend, *tensors, causal=True), *tensors, visible(200, causal=True))


@on_hopper
def test_hundreds_of_launches_on_two_streams_each_count_their_own_tasks():
    q, k, v, _ = inputs(1000, dims=(128, 128))
    want, streams, results = attend(q, k, v)[0], [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for n in range(600):
        with torch.cuda.stream(streams[n % 2]):
            results.append(attend(q, k, v)[0])
    torch.cuda.synchronize()
    assert all(torch.equal(out, want) for out in results)


@on_hopper
@pytest.mark.parametrize("dims", [pytest.param((128, 128), marks=pytest.mark.gpu_gate), (80, 40), (192, 128)])
def test_dk_and_dv_that_one_program_writes_match_and_are_zero_for_padding(dims):
    for documents in ([30, 5, 140, 1, 24], [30, 90]):
        tensors = inputs(200, batch=30, heads=(48, 16), dims=dims)
        mask = MaskSpec(True, None, (tuple(documents),)).parts(200, 200)[0].block(None, 200, DEVICE)
        assert hopper.writes_key_gradients(*tensors[:2], mask, AttentionParams(1.0))
        poison = [torch.full_like(x, torch.nan) for x in 4 * tensors]
        del poison  # The allocator hands this memory out next.
        results = differentiate(attend, *tensors, causal=True, documents=documents)
        assert_heads_match(results, *tensors, visible(200, causal=True, documents=documents))


@on_hopper
@pytest.mark.gpu_gate
def test_a_row_that_overflows_changes_no_bit_of_another():
    q, k, v, _ = inputs(1200, heads=(96, 8), dims=(128, 128))
    q[..., 0], k[..., 0], k[:, 3, :, 0] = 0, 0, 300
    before = attend(q, k, v)[0]
    q[:, 5::97, ::5, 0] = 8
    others = q[..., 0] == 0
    assert torch.equal(attend(q, k, v)[0][others], before[others])


@on_hopper
@pytest.mark.parametrize("dim", [128, 512])
def test_rows_that_overflow_in_some_of_a_programs_tasks_are_repeated_once(dim):
    q, k, v, dout = inputs(1200, heads=(96, 8), dims=(dim, dim))
    q[..., 0], k[..., 0] = 0, 0
    q[:, 5::97, ::5, 0], k[:, [3, 700], :, 0] = 8, 300
    [part] = MaskSpec().parts(1200, 1200)
    accumulator = ForwardAccumulator(hopper, q, dim, AttentionParams(dim**-0.5), None)
    for first, stop in ((1100, 1200), (600, 1100), (0, 600)):  # The second is merged in place.
        mask = part.block(None, torch.arange(first, stop), DEVICE)
        accumulator.add_block(k[:, first:stop], v[:, first:stop], [mask], None, last=not first)
    assert_heads_match(accumulator.result()._asdict(), q, k, v, dout, visible(1200))


@on_hopper
def test_keys_that_no_query_sees_pass_a_deterministic_turn_on():
    i = torch.arange(300)
    pair = torch.where(i < 100, 0, 700), torch.where(i < 100, 200, 900)
    tensors = inputs(300, 900, dims=(128, 128))
    results = differentiate(attend, *tensors, spans=ringflash.Spans(*pair), deterministic=True)
    assert_matches(results, *tensors, visible(300, 900, spans=[[x[None] for x in pair]]))


@on_hopper
def test_on_peaked_scores_a_frozen_maximum_is_as_accurate_as_a_tracked_one():
    q, k, v, _ = inputs(4096, heads=(2, 1), dims=(128, 128))
    q = 6 * q
    exact = dense(q.double(), k.double(), v.double(), visible(4096))[0]
    frozen, tracked = (ringflash.attention(q, k, v, backend=name) for name in ("hopper", "portable"))
    assert block_errors("out", frozen, exact).max() <= 1.2 * block_errors("out", tracked, exact).max()


@on_hopper
@pytest.mark.parametrize("causal", [False, True])
def test_on_peaked_scores_the_worst_block_is_as_accurate_as_flash_attention_3s(causal):
    flash = pytest.importorskip("flash_attn_interface").flash_attn_func
    q, *others = inputs(4096, dims=(128, 128))
    tensors = 6 * q, *others
    exact = differentiate(dense, *(x.double() for x in tensors), seen=visible(4096, causal=causal))
    ours = differentiate(attend, *tensors, causal=causal)
    theirs = differentiate(flash, *tensors, causal=causal, return_attn_probs=True)
    ratios = {}
    for name in ("out", "dq", "dk", "dv"):
        norms = block_errors(name, 0, exact[name])
        errors = [float((block_errors(name, x[name], exact[name]) / norms).max()) for x in (ours, theirs)]
        ratios[name] = errors[0] / errors[1]
        print(f"{name}: {errors[0]:.3%} against {errors[1]:.3%}, or {ratios[name]:.2f} times")
    assert max(ratios.values()) <= 1.2, ratios


def in_float64_by_rows(q, k, v, dout):
    """Causal attention's gradient of the keys, for one head that is too long for `dense`."""
    q, k, v, dout = (x[0, :, 0].double() for x in (q, k, v, dout))
    k.requires_grad_()
    for stop in range(len(q), 0, -2048):
        scores = q[stop - 2048 : stop] @ k[:stop].T * q.shape[1] ** -0.5
        later = torch.ones_like(scores, dtype=torch.bool).triu(stop - 2047)
        (scores.masked_fill(later, -torch.inf).softmax(1) @ v[:stop]).backward(dout[stop - 2048 : stop])
    return k.grad[None, :, None]


@on_hopper
@pytest.mark.parametrize("score", [10, 12, 14])
def test_when_the_first_key_takes_much_of_the_weight_dk_is_as_accurate_as_flash_attention_3s(score):
    """The worst block's error is mostly that one key's, and varies widely. Hence the mean of many heads."""
    flash = pytest.importorskip("flash_attn_interface").flash_attn_func
    q, k, *others = tensors = inputs(65536, heads=(12, 12), dims=(128, 128))
    q[..., 0], k[..., 0] = 4, 0
    k[:, 0, :, 0] = score * 128**0.5 / 4
    exact = torch.cat(
        [in_float64_by_rows(*head) for head in zip(*(x.split(1, 2) for x in tensors), strict=True)], 2
    )
    ours, theirs = (
        float((block_errors("dk", x["dk"], exact) / block_errors("dk", 0, exact)).amax(2).mean())
        for x in (
            differentiate(f, q, k, *others, causal=True)
            for f in (attend, partial(flash, return_attn_probs=True))
        )
    )
    print(f"{ours:.3%} against {theirs:.3%}, or {ours / theirs:.2f} times")
    assert ours <= 1.2 * theirs


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_lone_keys_dv_is_pytorchs_to_the_bit(deterministic):
    q, k, v, dout = inputs(339, 1, heads=(12, 12), dims=(160, 160), dtype=torch.float16)
    options = {"alibi_slopes": torch.linspace(0, 0.3, 12, device=DEVICE), "deterministic": deterministic}
    got = differentiate(partial(ringflash.attention, return_lse=True), q, k, v, dout, **options)["dv"]
    want = torch.einsum("bhqk,bqhd->bkhd", dout.new_ones(1, 12, 339, 1), dout)
    assert torch.equal(got, want)
