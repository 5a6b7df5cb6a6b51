"""Which models are exact when their tokens are split over ranks, and why the others are not."""

import math

from transformers import PreTrainedConfig, PreTrainedModel
from transformers import __version__ as version

from ringflash.integrations.hf import internals, model_types
from ringflash.integrations.hf.configs import ATTENTION_LAYERS
from ringflash.integrations.hf.mixers import mixer_fault, mixers
from ringflash.integrations.hf.modules import decoder_of

_REFUSED_SETTINGS = {
    "is_encoder_decoder": "only decoders are supported",
    "encoder_layers": "it is half of an encoder-decoder model, whose cross-attention is not sharded",
    "add_cross_attention": "cross-attention is not sharded",
    "alibi": model_types.ALIBI,
    "layerdrop": "ranks would skip different layers",
}
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_TOKENWISE_LAYERS = {"mlp", "moe"}


def check(model: PreTrainedModel, allow_untested: bool) -> None:
    """Raise unless the model is known to be exact, or is not known to be wrong and is allowed."""
    name = f"{type(model).__name__} ({model.config.model_type})"
    if reason := _fault(model):
        raise ValueError(
            f"{name} cannot be computed exactly: {reason}. docs/models.md lists the models that can."
        )
    if not (allow_untested or is_tested(model)):
        raise ValueError(
            f"{name} is untested: only Transformers' own classes for the types in docs/models.md are. "
            "Check it with `ringflash verify --model NAME`, and then pass allow_untested=True."
        )


def is_tested(model: PreTrainedModel) -> bool:
    """Whether the model and its text decoder, which a vision-language model may choose, are in the sweep."""
    decoder = decoder_of(model)
    parts = [model] if type(decoder).__module__ == type(model).__module__ else [model, decoder]
    stock = ("transformers.", "liger_kernel.")  # Liger's forward differs only in how it takes the loss.
    return all(type(x).forward.__module__.startswith(stock) and _is_exact(x.config) for x in parts)


def takes_images(config: PreTrainedConfig) -> bool:
    return config.model_type in model_types.WITH_IMAGES


def counts_positions_from_mask(config: PreTrainedConfig) -> bool:
    return config.model_type in model_types.WITH_POSITIONS_FROM_MASK


def check_adapters(model: PreTrainedModel) -> None:
    """Refuse adapters that go by a token's place in its row, which a shard or a recomputation loses."""
    for name, config in getattr(model, "peft_config", {}).items():
        if getattr(config, "alora_invocation_tokens", None):
            raise ValueError(
                f"The adapter {name!r} is an aLoRA, which counts tokens from the end of each row. That "
                "does not work on a ring, or with tiled_mlp or checkpointing. Use a plain LoRA."
            )


def position_limit(config: PreTrainedConfig) -> float:
    """How many positions the model's table holds, if it has one."""
    has_table = config.model_type in model_types.WITH_POSITION_TABLE
    return config.max_position_embeddings if has_table else math.inf


def check_position(config: PreTrainedConfig, largest: int) -> None:
    """Raise on every rank, and not only on those whose positions fall off the table."""
    if largest >= position_limit(config):
        raise ValueError(
            f"The batch reaches position {largest:,}, but this {config.model_type} model has only "
            f"{config.max_position_embeddings:,}. Use shorter documents."
        )


def _is_exact(config: PreTrainedConfig) -> bool:
    return not model_types.EXACT.isdisjoint([config.model_type, config.model_type.removesuffix("_text")])


def _fault(model: PreTrainedModel) -> str | None:
    if model.config.model_type in model_types.REFUSED:
        return model_types.REFUSED[model.config.model_type]
    for config in (model.config, model.config.get_text_config(decoder=True)):
        for setting, reason in _REFUSED_SETTINGS.items():
            if getattr(config, setting, None):
                return f"with {setting}={getattr(config, setting)}, {reason}"
    decoder = decoder_of(model)
    if fault := _mixing_fault(decoder):
        return fault
    if not (internals.attention_is_replaceable(model) and internals.attention_is_replaceable(decoder)):
        remedy = ", though it does in later versions" if _is_exact(model.config) else ""
        return f"it does not let its attention be replaced in Transformers {version}{remedy}"
    for part in (decoder.config, *decoder.modules()):
        if not getattr(part, "is_causal", True):
            return f"its {type(part).__name__} is not causal"
    return None


def _mixing_fault(decoder: PreTrainedModel) -> str | None:
    """How the decoder mixes tokens, if it does so in a way that cannot be split over ranks."""
    modules = list(decoder.modules())
    if any("Indexer" in type(module).__name__ for module in modules):
        return "its indexer would choose the keys to attend to among a rank's own tokens"
    kinds = set(getattr(decoder.config, "layer_types", None) or ()) - ATTENTION_LAYERS - _TOKENWISE_LAYERS
    if others := kinds - _RECURRENT_LAYERS:
        return f"its {min(others)} layers mix tokens in a way that is not sharded"
    if kinds and not mixers(decoder):
        return "its recurrent layers are of a kind that cannot be split over ranks"
    return mixer_fault(decoder)
