"""`sampled_backward` as an option of `attention`: seeds, checkpoints, compilation and refusals."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import ringflash
from ringflash.ops.memory.activation_checkpoint import ActivationCheckpoint
from tests.kernels.sampling import peaked
from tests.ops.test_autograd import gradients
from tests.reference import GPU, HALF, HOPPER, inputs

sampled = partial(ringflash.attention, causal=True, sampled_backward=0.3, deterministic=True)
small = pytest.mark.usefixtures("however_small")


def equal(found, expected):
    return all(map(torch.equal, found, expected))


@small
def test_the_seed_fixes_the_sample_and_by_default_torchs_generator_does():
    *tensors, _ = peaked.inputs(1280)
    by_seed = [gradients(partial(sampled, seed=seed), *tensors) for seed in (1, 1, 2)]
    assert equal(*by_seed[:2]) and not equal(*by_seed[1:])
    assert equal(gradients(sampled, *tensors), gradients(sampled, *tensors))
    after_another = gradients(lambda *x: sampled(*x) * 0 + sampled(*x), *tensors)
    assert not equal(after_another, gradients(sampled, *tensors))


@small
@pytest.mark.parametrize("way", ["reentrant", "not reentrant", "kept", "offloaded"])
def test_a_checkpoint_changes_neither_the_sample_nor_the_dropout_after_it(way):
    def layer(*tensors):
        return torch.nn.functional.dropout(sampled(*tensors), 0.5)

    if "reentrant" in way:
        checkpointed = partial(checkpoint, layer, use_reentrant=way == "reentrant")
    else:
        checkpointed = partial(ActivationCheckpoint(offload=way == "offloaded"), layer)
    *tensors, _ = peaked.inputs(1280)
    assert equal(gradients(checkpointed, *tensors), gradients(layer, *tensors))


@small
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_new_lengths_compile_to_at_most_two_whole_graphs(compiler):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(
        lambda *x, **given: sampled(*x, seed=1, **given), backend=counter, fullgraph=True
    )
    for tokens in (1100, 1200, 1300, 1500):
        (*tensors, _), layout = peaked.inputs(tokens), ringflash.Ring().layout(tokens)
        with peaked.kept_shares() as kept:
            found = gradients(partial(compiled, layout=layout), *tensors)
        assert equal(found, gradients(partial(sampled, seed=1, layout=layout), *tensors)) and kept[0] < 0.9
    assert counter.frame_count <= 2


@pytest.mark.parametrize("tokens", [0, 1, 2000])
def test_short_documents_are_computed_exactly(tokens):
    *tensors, _ = peaked.inputs(tokens)
    attend = partial(sampled, documents=[100] * (tokens // 100) or [tokens])
    with peaked.kept_shares() as kept:
        assert equal(
            gradients(attend, *tensors), gradients(partial(attend, sampled_backward=False), *tensors)
        )
    assert not kept


def test_without_the_option_no_random_number_is_drawn():
    q, k, v, _ = inputs(8)
    generator = torch.cuda if GPU else torch
    state = generator.get_rng_state()
    ringflash.attention(q.requires_grad_(), k, v).sum().backward()
    assert torch.equal(state, generator.get_rng_state())


@pytest.mark.parametrize("value", [1, 2.0, -0.1, float("nan"), "0.02", None])
def test_a_value_that_is_no_tolerance_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="sampled_backward"):
        ringflash.attention(*inputs(8)[:3], sampled_backward=value)


@pytest.mark.gpu
@pytest.mark.skipif(not HOPPER, reason="needs hopper")
def test_hopper_refuses_a_deterministic_sample_and_names_a_back_end_that_repeats_it(however_small):
    *tensors, _ = peaked.inputs(4096, heads=(8, 2), dims=(128, 128), dtype=HALF)
    with pytest.raises(ValueError, match=r"sampled_backward deterministic.*backend='portable'"):
        sampled(*tensors)
    assert equal(*(gradients(partial(sampled, backend="portable"), *tensors) for _ in range(2)))


@pytest.mark.gpu_gate
@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_neither_pass_waits_for_the_gpu(however_small):
    tensors = peaked.inputs(4096, dims=(128, 128), dtype=HALF)
    peaked.results(*tensors, sampled_backward=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with peaked.kept_shares() as kept:
            peaked.results(*tensors, sampled_backward=True)
            torch.cuda.set_sync_debug_mode("default")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert kept[0] < 1
