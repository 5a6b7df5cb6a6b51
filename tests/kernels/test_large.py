"""Sizes that need a GPU."""

import math
from functools import partial

import pytest
import torch
import triton

import ringflash
from ringflash.commands.plan.documents import log_normal_documents
from tests import sampled
from tests.reference import ALL_BACKENDS, assert_matches, differentiate, inputs, visible

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ALL_BACKENDS[1:])]
random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def results_of(backend, *tensors, **options):
    return differentiate(partial(ringflash.attention, backend=backend, return_lse=True), *tensors, **options)


def last(results, tokens):
    return {name: x[..., -tokens:] if name == "lse" else x[:, -tokens:] for name, x in results.items()}


@pytest.mark.large
def test_offsets_past_32_bits_reach_the_last_document(backend):
    if backend == "cudnn":
        pytest.skip("cudnn refuses tensors of this size")
    tensors = [random(1, 532_480, 32, 128) for _ in range(4)]
    results = last(results_of(backend, *tensors, causal=True, documents=[1024] * 520), 1024)
    assert_matches(results, *(x[:, -1024:] for x in tensors), visible(1024, causal=True))


@pytest.mark.large
def test_a_token_stride_of_2_to_the_19_matches(backend):
    q, k, v, dout = inputs(4200, heads=(2, 1), dims=(128, 128))
    spread = dout.new_empty(4200 << 19).as_strided(dout.shape, (0, 1 << 19, 128, 1)).copy_(dout)
    assert_matches(
        results_of(backend, q, k, v, spread, causal=True), q, k, v, dout, visible(4200, causal=True)
    )


@pytest.mark.parametrize("tokens", [131_072, pytest.param(sampled.MILLION, marks=pytest.mark.large)])
def test_a_long_document_matches_on_sampled_queries_and_keys(backend, tokens):
    results = results_of(backend, *sampled.long_inputs(tokens), causal=True)
    sampled.assert_long_results_match(sampled.take(results, sampled.sampled_blocks(tokens)), tokens)


@pytest.mark.large
def test_each_of_a_million_rows_with_even_weights_is_a_running_mean(backend):
    tokens = sampled.MILLION
    q, k, v = (random(1, tokens, 1, 128) for _ in range(3))
    out, lse = ringflash.attention(0 * q, k, v, causal=True, return_lse=True, backend=backend)
    counts = torch.arange(1, tokens + 1, device="cuda")
    torch.testing.assert_close(lse[0, 0], counts.log())
    means = v[0, :, 0].float().T.cumsum(1).T / counts[:, None]
    assert ((out[0, :, 0] - means).norm(dim=1) / means.norm(dim=1)).max() < 0.005


@pytest.mark.parametrize("shift", [0, 600])
def test_programs_that_take_several_heads_match(backend, shift):
    """With a shift, one head's held maximum overflows."""
    documents = [*log_normal_documents(20_000, median=300), 700]
    q, k, v, dout = inputs(20_700, heads=(16, 4), dims=(128, 128))
    q[..., 0], q[:, :, 5, 0], k[:, 20_000, :, 0] = 0, 4, shift
    results = last(results_of(backend, q, k, v, dout, causal=True, documents=documents), 700)
    assert_matches(results, *(x[:, -700:] for x in (q, k, v, dout)), visible(700, causal=True))


def test_new_lengths_and_documents_compile_no_new_kernels(backend, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **kernel: compiled.append(kernel["repr"])
    )
    for tokens in range(1, 101):
        documents = [tokens] * (1 + tokens % 16)
        results = results_of(backend, *inputs(sum(documents)), causal=True, documents=documents)
        assert math.isfinite(results["dq"].sum())
    assert len(compiled) <= 6, compiled
