"""Kernels replace the usual norms, gates and RoPE, and nothing that computes anything else.

The models are float32, so that a wrong form shows. On a CPU the kernels run in Triton's interpreter.
"""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch import nn

from ringflash.integrations import hf
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patches.fused import conditions, latent
from ringflash.kernels import tokenwise
from ringflash.kernels.gating import GatedNorm
from ringflash.kernels.recurrent import choice
from ringflash.ops.memory import tiles
from tests.integrations.hf.models import HYBRIDS, assert_same, build, documents, on_device
from tests.integrations.hf.test_enabling import expected, flattened, step
from tests.reference import DEVICE, HALF

TEXTS = documents(9, 5)
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
LATENT |= {"num_key_value_heads": 4}


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()
    for name in ("gated", "rms_norm", "rotated"):

        def counted(*args, name=name, kernel=getattr(tokenwise, name)):  # noqa: B008
            counts[name] += 1
            return kernel(*args)

        monkeypatch.setattr(tokenwise, name, counted)
    return counts


@pytest.mark.parametrize(
    ("family", "changes", "counts"),
    [
        ("llama", {}, (2, 5, 4)),
        ("gemma3_text", {}, (2, 13, 4)),  # GELU, and norms with an offset
        ("phi3", {"partial_rotary_factor": 0.5}, (2, 5, 4)),  # one projection for gate and up
        ("qwen3_5_text", {}, (2, 7, 2)),
        ("mixtral", {"experts_implementation": "grouped_mm"}, (2, 5, 4)),
        ("gpt_oss", {"experts_implementation": "grouped_mm"}, (2, 5, 4)),  # a clamped gate, and half tables
        ("glm4", {"head_dim": 8}, (2, 9, 4)),  # Neighbours are rotated together.
        ("deepseek_v3", LATENT, (2, 9, 4)),  # Neighbours are rotated, and then set apart.
        ("cohere2", {}, (2, 0, 0)),  # Its tables are interleaved too.
        ("llama", {"hidden_act": "gelu"}, (0, 5, 4)),  # with the error function
    ],
    ids=str,
)
def test_the_usual_forms_run_on_kernels_and_equal_stock(calls, in_float32, family, changes, counts):
    want = expected(build(family, **changes), TEXTS)
    assert_same(step(hf.enable(build(family, **changes)), flattened(TEXTS)), want)
    assert (calls["gated"], calls["rms_norm"], calls["rotated"]) == counts
    calls.clear()
    assert_same(expected(build(family, **changes), TEXTS), want, 1e-5)
    assert not calls


@pytest.mark.parametrize(
    ("family", "change", "forms"),
    [
        ("qwen3_5_text", {}, [GatedNorm(6)]),
        ("qwen3_5_text", {"activation": "sigmoid"}, [GatedNorm(6, sigmoid=True)]),
        ("qwen3_5_text", {"activation": "tanh"}, []),
        ("falcon_h1", {"norm_before_gate": False}, [GatedNorm(32, gate_is_first=True)] * 2),
    ],
    ids=str,
)
def test_a_gated_norm_goes_to_the_kernel_of_its_form(in_float32, monkeypatch, family, change, forms):
    def kernel(x, gate, weight, epsilon, form):
        found.append(form)
        return form.formula(x, gate, weight, epsilon)

    monkeypatch.setattr(choice, "gated_norm_kernel", lambda *_: kernel)
    mamba = HYBRIDS["bamba"] | {"mamba_d_ssm": 64, "mamba_rms_norm": True} if family == "falcon_h1" else {}
    model, stock, found = build(family, **mamba), build(family, **mamba), []
    for norm in (*ModelParts(model).gated_norms, *ModelParts(stock).gated_norms):
        vars(norm).update(change)
    assert_same(step(hf.enable(model), flattened(TEXTS)), expected(stock, TEXTS))
    assert found == forms


@pytest.mark.parametrize("is_changed", [False, True])
def test_latent_attentions_keys_are_joined_once_unless_it_makes_others(monkeypatch, is_changed):
    stock = build("deepseek_v3", **LATENT)
    kind = type(stock.model.layers[0].self_attn)
    if is_changed:
        expand = kind.expand_kv
        monkeypatch.setattr(kind, "expand_kv", lambda self, x, rotated: expand(self, x, 2 * rotated))
    model = hf.enable(build("deepseek_v3", **LATENT))
    with patch.object(latent, "_keys_and_values", wraps=latent._keys_and_values) as joining:
        assert_same(step(model, flattened(TEXTS)), expected(stock, TEXTS))
    assert joining.called != is_changed


def test_they_run_in_tiles_and_in_recomputations(calls, in_float32, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_TOKENS", 8)
    model = hf.enable(build(), checkpointing=True, tiled_mlp=True)
    assert_same(step(model, flattened(TEXTS)), expected(build(), TEXTS))
    assert calls == {"gated": 8, "rms_norm": 9, "rotated": 8}


def test_under_autocast_a_float32_models_gates_run_on_kernels(calls, monkeypatch):
    monkeypatch.setattr(conditions, "has_kernels", lambda _, dtype: dtype == HALF)
    with torch.autocast(DEVICE.type, HALF):
        step(hf.enable(build()), flattened(TEXTS))
    assert calls["gated"] == 2


def test_the_eager_back_end_runs_no_kernel(calls, in_float32):
    step(hf.enable(build(), backend="eager"), flattened(TEXTS))
    assert not calls


class Clamped(nn.Module):
    def forward(self, x):
        return nn.functional.silu(x.clamp(max=500))


def halve_the_activation(mlp):
    mlp.act_fn.register_forward_hook(lambda module, args, out: out / 2)


@pytest.mark.parametrize(
    "change",
    [
        halve_the_activation,
        lambda mlp: setattr(mlp, "act_fn", Clamped()),
        lambda mlp: setattr(mlp, "act_fn", nn.PReLU().to(mlp.up_proj.weight.device)),
        lambda mlp: setattr(mlp.act_fn, "forward", torch.tanh),
        lambda mlp: setattr(mlp, "forward", lambda x: 2 * type(mlp).forward(mlp, x)),
    ],
)
def test_an_mlp_that_is_changed_after_a_step_runs_as_it_is(calls, in_float32, change):
    model, stock = hf.enable(build()), build()
    model(**on_device(flattened(TEXTS)))
    calls.clear()
    for changed in (model, stock):
        change(changed.model.layers[0].mlp)
    assert_same(step(model, flattened(TEXTS)), expected(stock, TEXTS))
    assert calls["gated"] == 1
