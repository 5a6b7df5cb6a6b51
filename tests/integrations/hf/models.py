"""Tiny models of every family, batches for them, and what stock Transformers computes."""

import copy
import importlib
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.functional import cross_entropy

from ringflash.integrations.hf import internals
from tests.reference import DEVICE

VOCABULARY = 67
WINDOW = 7

# Large weights make attention sharp, so that a wrong mask or position shows.
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
_MIXED = _LLAMA | {
    "head_dim": 8,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"}
_GPT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
FAMILIES = {
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "gemma2": _MIXED
    | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 3},
    "gemma3_text": _MIXED | {"query_pre_attn_scalar": 3},
    "gpt2": _GPT | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 48},
    "gpt_oss": _MIXED | _EXPERTS,
    "gptj": _GPT | {"rotary_dim": 4},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": WINDOW},
    "mixtral": _LLAMA | _EXPERTS,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0, "init_std": 0.2},
    "phi3": _LLAMA | {"sliding_window": WINDOW},
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen3": _MIXED | {"use_sliding_window": True},
}
ALL = [*FAMILIES, "gemma3"]

_MAMBA = {
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_n_groups": 2,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
}
HYBRIDS = {
    "qwen3_5_text": _LLAMA
    | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
    | {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 6,
    },
    "bamba": _LLAMA | _MAMBA | {"attn_layer_indices": [1]},
    "lfm2": _LLAMA | {"full_attn_idxs": [1]},
}


def config_of(family="llama", **changes):
    if family == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        return transformers.Gemma3Config(
            text_config=config_of("gemma3_text", **changes),
            vision_config=vision | {"image_size": 8, "patch_size": 4},
            mm_tokens_per_image=4,
        )
    settings = copy.deepcopy(_COMMON | (FAMILIES | HYBRIDS).get(family, _LLAMA) | changes)
    return transformers.AutoConfig.for_model(family, **settings)


def _import_hybrids_without_fla():
    """A stock hybrid binds fla's kernels as it is first imported, and they make a poor reference."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "fla", None)
        for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
            if b'"fla"' in file.read_bytes():
                importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")


_import_hybrids_without_fla()


def build(family="llama", device=DEVICE, kind="ForCausalLM", **changes):
    """A stock model on eager attention, in training mode, the same in every process."""
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModel{kind}")
    model = auto.from_config(config_of(family, **changes), attn_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # A long memory, so that a lost state shows.
                parameter.uniform_(-5, -4)
            elif parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model.to(device).train()


def require(family):
    if family in ("falcon", "gptj") and not internals.attention_is_replaceable(build(family, "cpu")):
        pytest.skip(f"this version of Transformers cannot replace the attention of {family}")


def documents(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in lengths]


def packed(texts, first_position=0):
    positions = [torch.arange(len(text)) + first_position for text in texts]
    return {"input_ids": torch.cat(texts)[None], "position_ids": torch.cat(positions)[None]}


def padded(texts, side="right", labels=None):
    def pad(rows, value):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)

    mask = pad([torch.ones_like(text) for text in texts], 0)
    return {"input_ids": pad(texts, 0), "attention_mask": mask, "labels": pad(labels or texts, -100)}


def on_device(batch):
    return {name: x.to(DEVICE) for name, x in batch.items()}


def stock_logits(model, text, first_position=0):
    positions = torch.arange(len(text), device=model.device) + first_position
    return model(input_ids=text[None].to(model.device), position_ids=positions[None], use_cache=False).logits[
        0
    ]


def stock_loss(model, texts, labels=None, first_position=0):
    """The mean loss over all targets, with each document run by itself."""
    logits = torch.cat([stock_logits(model, text, first_position)[:-1] for text in texts])
    return cross_entropy(logits.float(), torch.cat([row[1:] for row in labels or texts]).to(model.device))


def gradients(model):
    return {name: x.grad.cpu() for name, x in model.named_parameters() if x.grad is not None}


def mean_gradients(model):
    """The gradients averaged over all ranks, as an engine leaves them."""
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    flat = torch.cat([x.flatten() for x in found.values()])
    dist.all_reduce(flat)
    parts = (flat.cpu() / dist.get_world_size()).split([x.numel() for x in found.values()])
    return {name: part.view_as(x) for (name, x), part in zip(found.items(), parts, strict=True)}


def assert_same(got, want, tolerance=1e-4):
    """Each tensor is within `tolerance` in relative L2; one that should be 0 is small beside the largest."""
    assert got.keys() == want.keys()
    floor = 1e-2 * tolerance * max(x.norm() for x in want.values())
    for name, x in want.items():
        error = (got[name].to(x) - x).norm()
        assert error <= tolerance * x.norm() + floor, f"{name} is off by {error / x.norm():.2g}"
