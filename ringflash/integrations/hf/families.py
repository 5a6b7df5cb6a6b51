"""Which models are exact when their tokens are split over ranks, and why the others are not."""

import math

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import __version__ as version

from ringflash.integrations.hf import internals

TESTED = (
    "falcon",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "gpt_oss",
    "gptj",
    "llama",
    "mistral",
    "mixtral",
    "opt",
    "phi3",
    "qwen2",
    "qwen3",
)
WITH_IMAGES = ("gemma3",)
_WITH_POSITION_TABLE = ("gpt2", "gptj", "opt")

_RECURRENT = "its recurrent layers carry a state from token to token, which would restart on every rank"
_CONVOLVED = "its convolutions mix neighbouring tokens, which may be on other ranks"
_ALIBI = "it builds its ALiBi bias from a rank's own tokens, outside attention"
_LLAMA4 = "it takes its attention chunks and temperatures from a rank's own token count"
_REFUSED = {
    "bloom": _ALIBI,
    "jamba": _RECURRENT,
    "lfm2": _CONVOLVED,
    **dict.fromkeys(["llama4", "llama4_text"], _LLAMA4),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"], _RECURRENT),
}
_REFUSED_SETTINGS = {
    "add_cross_attention": "cross-attention is not sharded",
    "alibi": _ALIBI,
    "is_encoder_decoder": "only decoders are supported",
    "layerdrop": "ranks would skip different layers",
    "use_bidirectional_attention": "only causal attention is supported",
}


def check(model: PreTrainedModel, allow_untested: bool) -> None:
    """Raise unless the model is known to be exact, or is not known to be wrong and is allowed."""
    name = f"{type(model).__name__} ({model.config.model_type})"
    if reason := _fault(model):
        raise ValueError(f"{name} cannot be computed exactly: {reason}. Use one of: {', '.join(TESTED)}.")
    if not internals.attention_is_replaceable(model):
        raise ValueError(
            f"{name} does not let its attention be replaced in Transformers {version}. "
            "Upgrade Transformers: GPT-J and Falcon do from 5.27 on."
        )
    if not (allow_untested or is_tested(model)):
        raise ValueError(
            f"{name} is untested: only Transformers' own classes for {', '.join(TESTED)} are. "
            "Pass allow_untested=True, and check the result with hf.verify(model, ring)."
        )


def is_tested(model: PreTrainedModel) -> bool:
    is_stock = type(model).forward.__module__.startswith("transformers.")
    return is_stock and model.config.model_type in TESTED


def takes_images(config: PreTrainedConfig) -> bool:
    return config.model_type in WITH_IMAGES


def counts_positions_from_mask(config: PreTrainedConfig) -> bool:
    return config.model_type == "opt"


def check_adapters(model: PreTrainedModel) -> None:
    """Refuse adapters that go by a token's place in its row, which a shard or a tile does not keep."""
    for name, config in getattr(model, "peft_config", {}).items():
        if getattr(config, "alora_invocation_tokens", None):
            raise ValueError(
                f"The adapter {name!r} is an aLoRA, which counts tokens from the end of each row. That "
                "works neither on a ring nor with tiled_mlp=True. Leave out alora_invocation_tokens."
            )


def position_limit(config: PreTrainedConfig) -> float:
    """How many positions the model's table holds, if it has one."""
    return config.max_position_embeddings if config.model_type in _WITH_POSITION_TABLE else math.inf


def check_position(config: PreTrainedConfig, largest: int) -> None:
    """Raise on every rank, and not only on those whose positions fall off the table."""
    if largest >= position_limit(config):
        raise ValueError(
            f"The batch reaches position {largest:,}, but this {config.model_type} model has only "
            f"{config.max_position_embeddings:,}. Use shorter documents."
        )


def _fault(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config()
    if model.config.model_type in _REFUSED:
        return _REFUSED[model.config.model_type]
    for setting, reason in _REFUSED_SETTINGS.items():
        if getattr(config, setting, None):
            return f"with {setting}={getattr(config, setting)}, {reason}"
    if not getattr(config, "is_causal", True):
        return "with is_causal=False it is not a causal model"
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"its {min(others)} layers mix tokens in a way that is not sharded"
    if any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules()):
        return _CONVOLVED
    return None
