"""In bfloat16, the fused paths' gradients are as close to float32's as stock's are."""

from statistics import fmean
from unittest.mock import patch

import pytest
import torch

import ringflash
from ringflash.integrations import hf
from ringflash.integrations.hf.patches.fused import grouped, lora
from ringflash.kernels import tokenwise
from ringflash.kernels.recurrent import choice
from tests import ranks
from tests.integrations.hf.models import build, documents, gradients, mean_gradients, packed, stock_loss
from tests.integrations.hf.patches.fused.test_experts import experts_of, pair, routed
from tests.integrations.hf.patches.fused.test_lora import adapted
from tests.reference import DEVICE, HALF

pytestmark = pytest.mark.gpu
TEXTS = documents(900, 101, 600, 402)
SHAPE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "initializer_range": 0.04}
SHAPE |= {"max_position_embeddings": 1024, "sliding_window": 128, "experts_implementation": None}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 4}
LATENT = {
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
}
LATENT |= {"head_dim": 32, "num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 1, "topk_group": 1}
HYBRID = {"linear_key_head_dim": 64, "linear_value_head_dim": 128}
# A case is a family, its settings, whether it has adapters, and a function that must have run.
CASES = {
    "llama": ("llama", {}, False, "gated"),
    "gemma": ("gemma3_text", {"query_pre_attn_scalar": 64}, False, "gated"),
    "lora": ("llama", {}, True, "weights"),
    "lora_with_biases": ("llama", {"attention_bias": True, "mlp_bias": True}, True, "weights"),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 8}, False, "mixture"),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 8, "num_experts_per_tok": 4}, False, "mixture"),
    "deepseek": ("deepseek_v3", EXPERTS | LATENT | {"first_k_dense_replace": 1}, False, "mixture"),
    "hybrid": ("qwen3_5_text", HYBRID, False, "gated_norm_kernel"),
}
WATCHED = {"gated": tokenwise, "weights": lora._Adapter, "mixture": grouped, "gated_norm_kernel": choice}


def error(got, want):
    return sum(
        float((got[name].float() - x).norm() / x.norm()) for name, x in want.items() if x.norm() > 1e-6
    )


def error_ratio(case, autocast=False, in_a_ring=False, texts=TEXTS, stock_attention="eager"):
    """Our error over stock's. Under autocast only adapters' bases are bfloat16, as in most programs."""
    family, changes, has_adapters, function = CASES[case]

    def make(dtype):
        model = build(family, **SHAPE | changes)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(HALF).to(dtype)
        return adapted(model, r=16) if has_adapters else model

    exact, stock, model = map(
        make, [torch.float32, *[torch.float32 if autocast and not has_adapters else HALF] * 2]
    )
    if has_adapters:
        exact.load_state_dict(stock.state_dict())
    stock.set_attn_implementation(stock_attention)
    stock_loss(exact, texts).backward()
    ring, owner = ringflash.Ring(None if in_a_ring else 1), WATCHED[function]
    with torch.autocast(DEVICE.type, HALF, enabled=autocast):
        stock_loss(stock, texts).backward()
    with patch.object(owner, function, autospec=True, side_effect=getattr(owner, function)) as watched:
        with torch.autocast(DEVICE.type, HALF, enabled=autocast):
            loss = hf.enable(model, checkpointing=True)(**ring.shard(packed(texts))).loss
        loss.backward()
    assert watched.called
    got, want = mean_gradients(model) if in_a_ring else gradients(model), gradients(exact)
    ratio = error(got, want) / error(gradients(stock), want)
    print(f"{case}, {autocast=}, {in_a_ring=}: {ratio:.2f} times stock's error")
    return ratio


@pytest.mark.gpu_gate
@pytest.mark.parametrize("case", [case for case in CASES if case != "lora_with_biases"])
def test_on_one_rank(case):
    assert error_ratio(case) <= (1.1 if case in ("llama", "gemma") else 1.2)


@pytest.mark.gpu_gate
def test_adapters_on_layers_with_biases():
    """Stock runs on its default, SDPA. Like every fused attention, that reads the rounded output in backward.

    A large bias in the values makes this rounding alike for all tokens, so one input is a single draw of it.
    """
    inputs = (documents(900, 101, 600, 402, seed=seed) for seed in range(8))
    assert fmean(error_ratio("lora_with_biases", texts=x, stock_attention="sdpa") for x in inputs) <= 1.2


@pytest.mark.parametrize("case", ["llama", "gemma", "lora"])
def test_under_autocast(case):
    assert error_ratio(case, autocast=True) <= (1.2 if case == "lora" else 1.1)


@pytest.mark.parametrize("case", ["lora", "qwen3_moe", "gpt_oss", "deepseek", "hybrid"])
def test_in_a_ring(case):
    assert max(ranks.run(2, error_ratio, case, in_a_ring=True)) <= 1.2


@pytest.mark.gpu_gate
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts_repeat_exactly_and_an_unused_one_gets_zeros(family):
    """The routing is fixed. Expert 2 is unused, and 8 stands for another rank's."""
    model, stock = pair(
        family, hidden_size=256, intermediate_size=328, num_local_experts=8, initializer_range=0.1
    )
    chosen = torch.randint(9, (3001, 4), generator=torch.Generator().manual_seed(0))
    chosen, ours, exact = (
        chosen.where(chosen != 2, 8),
        experts_of(hf.enable(model.to(HALF))),
        experts_of(stock),
    )
    is_here = (chosen < 8).to(DEVICE)

    def on_stock(x, chosen, weights):
        return exact(x, chosen.where(is_here, 0), weights * is_here)

    exact.to(HALF)
    in_16_bits = routed(exact, chosen, function=on_stock)
    want, runs = routed(exact.float(), chosen, function=on_stock), []
    for _ in range(2):
        torch.full([1 << 26], torch.nan, device=DEVICE)  # Memory that nothing writes will show.
        runs.append(routed(ours, chosen))
    for name, x in want.items():
        assert torch.equal(runs[0][name], runs[1][name]), name
        assert error(runs[0], {name: x}) <= 1.2 * error(in_16_bits, {name: x}), name
    assert not runs[0]["down_proj"][2].any() and not runs[0]["gate_up_proj"][2].any()
