"""The error rule refuses the faults that it is for. These run in bfloat16, where it allows the most."""

import math
from functools import cache, partial

import pytest
import torch

import ringflash
from tests import sampled
from tests.reference import (
    BLOCK,
    assert_matches,
    assert_within,
    dense,
    differentiate,
    expectations,
    inputs,
    visible,
)

TOKENS = 2048
NAMES = ["out", "lse", "dq", "dk", "dv"]
STARTS = sampled.sampled_blocks(TOKENS, drawn=1)
attend = partial(ringflash.attention, backend="eager", return_lse=True)
bfloat16_inputs = partial(inputs, dtype=torch.bfloat16)


@cache
def tensors():
    return bfloat16_inputs(TOKENS, heads=(1, 1))


@cache
def right():
    return differentiate(attend, *tensors(), causal=True)


@cache
def expected():
    return expectations(*tensors(), visible(TOKENS, causal=True))


@cache
def expected_sample():
    return sampled.sampled_expectations(*tensors(), STARTS)


def scaled(name, x, rows, factor):
    x = x.clone()
    (x.movedim(2, 1) if name == "lse" else x)[:, rows] *= factor
    return x


def assert_each_is_refused(results):
    for name in NAMES:
        with pytest.raises(AssertionError, match=f"{name} is off by"):
            assert_within(name, results[name], expected()[name])


def test_right_results_pass_whole_and_sampled():
    for name in NAMES:
        assert_within(name, right()[name], expected()[name])
    sampled.assert_sample_matches(sampled.take(right(), STARTS), expected_sample())


@pytest.mark.parametrize("name", NAMES)
def test_3_percent_on_any_one_block_is_refused(name):
    for start in range(0, TOKENS, BLOCK):
        wrong = scaled(name, right()[name], slice(start, start + BLOCK), 1.03)
        with pytest.raises(AssertionError, match=rf"{name} is off .* from row {start} .* 1 of 16 blocks"):
            assert_within(name, wrong, expected()[name])


def test_one_dropped_tile_of_keys_is_refused():
    seen = visible(TOKENS, causal=True)
    seen[:, -BLOCK:, 1024 : 1024 + 64] = False
    assert_each_is_refused(differentiate(dense, *tensors(), seen=seen))


def test_one_stale_ring_block_is_refused():
    """The last of 16 ranks computes on the block before, in place of the one that should have arrived."""

    def with_a_stale_block(q, k, v):
        order = torch.arange(TOKENS, device=q.device)
        order[1024 : 1024 + BLOCK] -= BLOCK
        early = attend(q[:, :-BLOCK], k[:, :-BLOCK], v[:, :-BLOCK], causal=True)
        last = attend(q[:, -BLOCK:], k[:, order], v[:, order], causal=True)
        return torch.cat([early[0], last[0]], 1), torch.cat([early[1], last[1]], 2)

    assert_each_is_refused(differentiate(with_a_stale_block, *tensors()))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("rows", "factor"), [(slice(1024, None), 0), (slice(-BLOCK, None), 1.03)], ids=str)
def test_the_sample_refuses_long_rows_that_are_zero_or_3_percent_off(name, rows, factor):
    wrong = right() | {name: scaled(name, right()[name], rows, factor)}
    with pytest.raises(AssertionError, match=f"{name} is off by"):
        sampled.assert_sample_matches(sampled.take(wrong, STARTS), expected_sample())


def test_sampled_keys_miss_the_gradient_of_queries_that_are_not_sampled():
    q, k, v, dout = tensors()
    start = max(set(range(0, TOKENS, BLOCK)) - set(STARTS))
    wrong = differentiate(attend, q, k, v, scaled("out", dout, slice(start, start + BLOCK), 0), causal=True)
    with pytest.raises(AssertionError, match="dk is off by"):
        sampled.assert_sample_matches(sampled.take(wrong, STARTS), expected_sample())


def test_the_samples_exact_values_are_those_of_the_whole():
    small, starts = bfloat16_inputs(300, batch=2, dims=(24, 40)), [0, 128, 256]
    whole = differentiate(dense, *(x.double() for x in small), seen=visible(300, causal=True))
    found = sampled.sampled_expectations(*small, starts)
    for key, block in sampled.take(whole, starts).items():
        torch.testing.assert_close(found[key].exact.cpu(), block, rtol=1e-9, atol=1e-12)


def test_a_small_head_is_not_hidden_by_larger_ones():
    q, k, v, dout = bfloat16_inputs(130, batch=2, heads=(2, 2))
    v[1, :, 1] /= 128
    out, _ = attend(q, k, v)
    out[1, BLOCK:, 1] *= 1.03
    with pytest.raises(AssertionError, match="from row 128 of batch row 1, head 1"):
        assert_matches({"out": out}, q, k, v, dout, visible(130))


@pytest.mark.parametrize("name", ["out", "dk", "dv"])
def test_3_percent_is_refused_where_scores_are_in_the_hundreds(name):
    q, k, v, dout = bfloat16_inputs(256, heads=(1, 1))
    q[..., 0], k[..., 0] = 8, 300
    result = differentiate(attend, q, k, v, dout)[name]
    assert_matches({name: result}, q, k, v, dout, visible(256))
    with pytest.raises(AssertionError, match=f"{name} is off by"):
        assert_matches({name: 1.03 * result}, q, k, v, dout, visible(256))


def test_3_percent_on_the_sinks_gradient_is_refused():
    small, seen = bfloat16_inputs(256), visible(256, causal=True)
    sinks = torch.arange(4.0, device=small[0].device)
    dsinks = differentiate(attend, *small, causal=True, sinks=sinks)["dsinks"]
    assert_matches({"dsinks": dsinks}, *small, seen, sinks=sinks)
    with pytest.raises(AssertionError, match="dsinks is off by"):
        assert_matches({"dsinks": 1.03 * dsinks}, *small, seen, sinks=sinks)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_value_that_is_not_finite_is_refused(value):
    out = right()["out"].clone()
    out[0, -1, 0, 0] = value
    with pytest.raises(AssertionError, match=r"out (is off by|has -inf)"):
        assert_within("out", out, expected()["out"])
