"""`torch.compile` takes an enabled model's layers whole, in one graph for all, with checkpointing on."""

from unittest.mock import patch

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import ringflash
from ringflash.integrations import hf
from ringflash.ops import autograd
from ringflash.ops.memory.activation_checkpoint import ActivationCheckpoint
from tests import ranks
from tests.integrations.hf.models import (
    assert_same,
    build,
    documents,
    gradients,
    mean_gradients,
    on_device,
    packed,
    stock_loss,
)
from tests.integrations.hf.patches.fused.test_lora import adapted
from tests.integrations.hf.test_enabling import expected, flattened, step

pytestmark = pytest.mark.slow
BATCHES = documents(23, 2, 14), documents(9, 13), documents(5, 12, 11)


def compiled(model, backend="aot_eager", fullgraph=True):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    for layer in hf.layers(model):
        layer.compile(backend=counter, fullgraph=fullgraph)
    return counter


def in_a_ring(with_lora):
    ring, wrap = ringflash.Ring(), adapted if with_lora else lambda model: model
    model = wrap(hf.enable(build(), checkpointing=True))
    counter = compiled(model)
    for texts in BATCHES:
        model.zero_grad()
        stock_loss(stock := wrap(build()), texts).backward()
        with patch.object(autograd, "_forward_pass", wraps=autograd._forward_pass) as attention:
            model(**ring.shard(packed(texts))).loss.backward()
        assert_same(mean_gradients(model), gradients(stock))
        assert attention.call_count == 2
    assert counter.frame_count == 2  # The second takes any length.


@pytest.mark.parametrize("with_lora", [False, True])
def test_layers_in_a_ring_share_a_graph_and_attention_runs_once(with_lora):
    ranks.run(2, in_a_ring, with_lora)


def test_a_packed_batch_on_one_rank_needs_no_break():
    model = hf.enable(build(), checkpointing=True)
    counter = compiled(model)
    assert_same(step(model, flattened(BATCHES[0])), expected(build(), BATCHES[0]))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_5_text", {"checkpointing": True}), ("llama", {"checkpointing": True, "offload": True})],
    ids=str,
)
def test_layers_that_cannot_be_taken_whole_stay_exact(family, options):
    model = hf.enable(build(family), **options)
    compiled(model, fullgraph=False)
    assert_same(step(model, flattened(BATCHES[0])), expected(build(family), BATCHES[0]))


@pytest.mark.parametrize("has_router_loss", [False, True])
def test_experts_are_taken_whole_unless_transformers_collects_their_routers_logits(has_router_loss):
    settings = {
        "experts_implementation": None,
        "output_router_logits": has_router_loss,
        "router_aux_loss_coef": 1.0,
    }
    model, uncompiled = (
        hf.enable(build("mixtral", **settings).bfloat16(), checkpointing=True) for _ in range(2)
    )
    compiled(model, fullgraph=not has_router_loss)
    assert_same(*(step(x, flattened(BATCHES[0])) for x in (model, uncompiled)), 0.05)


def test_a_compiled_checkpoint_keeps_the_maxima_that_scale_float8():
    def layer(x):
        return (x / x.detach().abs().max()).sin()

    checkpoint = ActivationCheckpoint()
    run = torch.compile(lambda x: checkpoint(layer, x), backend="aot_eager", fullgraph=True)
    loss = run(torch.randn(8, requires_grad=True)).sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    operations = {x.name for x in profile.events()}
    assert "aten::cos" in operations and "aten::max" not in operations


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_float8_takes_shards_of_any_length(backend):
    float8 = pytest.importorskip("torchao.float8")  # The GPU gate does not need it.
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}
    model = hf.enable(build(**shape, num_attention_heads=2).bfloat16(), checkpointing=True)
    for layer in hf.layers(model):
        float8.convert_to_float8_training(layer, config=float8.Float8LinearConfig(pad_inner_dim=True))
    counter, inner_sizes = compiled(model, backend), []
    for texts in BATCHES:
        model.zero_grad()
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
        ) as profile:
            model(**on_device(flattened(texts))).loss.backward()
        matmuls = [x.input_shapes[0] for x in profile.events() if x.name == "aten::_scaled_mm"]
        inner_sizes += [shape[1] for shape in matmuls if shape]  # While tracing, a shape may be unknown.
        want = expected(build(**shape, num_attention_heads=2), texts)
        assert_same(gradients(model), {name: x for name, x in want.items() if name != "loss"}, 0.25)
    assert counter.frame_count == 2 and {48, 32} <= set(inner_sizes) and not any(x % 16 for x in inner_sizes)
