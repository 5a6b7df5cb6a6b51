"""Which models are exact when their tokens are split over ranks, and why the others are not."""

import math

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import __version__ as version

from ringflash.distributed.errors import name_ranks
from ringflash.integrations.hf import internals, model_types
from ringflash.integrations.hf.configs import ATTENTION_LAYERS
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patches import mixers
from ringflash.ring.group import RingGroup

_REFUSED_SETTINGS = {
    "is_encoder_decoder": "only decoders are supported",
    "encoder_layers": "it is half of an encoder-decoder model, whose cross-attention is not sharded",
    "add_cross_attention": "cross-attention is not sharded",
    "alibi": model_types.ALIBI,
    "layerdrop": "ranks would skip different layers",
}
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_TOKENWISE_LAYERS = {"mlp", "moe"}


def check(parts: ModelParts, allow_untested: bool) -> None:
    """Raise unless the model is known to be exact, or is not known to be wrong and is allowed."""
    name = f"{type(parts.model).__name__} ({parts.model.config.model_type})"
    if reason := _fault(parts):
        raise ValueError(
            f"{name} cannot be computed exactly: {reason}. docs/models.md lists the models that can."
        )
    if not (allow_untested or is_tested(parts)):
        raise ValueError(
            f"{name} is untested: only Transformers' own classes for the types in docs/models.md are. "
            "Check it with `ringflash verify --model NAME`, and then pass allow_untested=True."
        )


@torch.compiler.disable
def check_parallelism(parts: ModelParts, ring: RingGroup) -> None:
    """Tensor-parallel ranks must all hold the same tokens, and a ring gives each of its ranks others."""
    both = parts.tensor_parallel_ranks().intersection(ring.comm.ranks) if ring.size > 1 else ()
    if len(both) > 1:
        raise ValueError(
            f"{name_ranks(both)} split the model's weights by tensor or pipeline parallelism, so they cannot "
            'also split its tokens. Give the ring other ranks, as in Ring(mesh={"cp": 2, "tp": 2}).'
        )


def is_tested(parts: ModelParts) -> bool:
    """Whether the model and its text decoder, which a vision-language model may choose, are in the sweep."""
    model, decoder = parts.model, parts.decoder
    checked = [model] if type(decoder).__module__ == type(model).__module__ else [model, decoder]
    return all(_has_stock_forward(x) and _is_exact(x.config) for x in checked)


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


def _has_stock_forward(model: PreTrainedModel) -> bool:
    """Liger's forward differs from Transformers' only in how it takes the loss."""
    return internals.is_transformers_own(model) or internals.is_ligers(type(model).forward)


def _is_exact(config: PreTrainedConfig) -> bool:
    return not model_types.EXACT.isdisjoint([config.model_type, config.model_type.removesuffix("_text")])


def _fault(parts: ModelParts) -> str | None:
    model, decoder = parts.model, parts.decoder
    if model.config.model_type in model_types.REFUSED:
        return model_types.REFUSED[model.config.model_type]
    for config in (model.config, model.config.get_text_config(decoder=True)):
        for setting, reason in _REFUSED_SETTINGS.items():
            if getattr(config, setting, None):
                return f"with {setting}={getattr(config, setting)}, {reason}"
    if fault := _mixing_fault(parts):
        return fault
    if not (internals.attention_is_replaceable(model) and internals.attention_is_replaceable(decoder)):
        remedy = ", though it does in later versions" if _is_exact(model.config) else ""
        return f"it does not let its attention be replaced in Transformers {version}{remedy}"
    for part in (decoder.config, *decoder.modules()):
        if not getattr(part, "is_causal", True):
            return f"its {type(part).__name__} is not causal"
    return None


def _mixing_fault(parts: ModelParts) -> str | None:
    """How the decoder mixes tokens, if it does so in a way that cannot be split over ranks."""
    if parts.indexers:
        return "its indexer would choose the keys to attend to among a rank's own tokens"
    kinds = set(getattr(parts.decoder.config, "layer_types", None) or ())
    kinds -= ATTENTION_LAYERS | _TOKENWISE_LAYERS
    if others := kinds - _RECURRENT_LAYERS:
        return f"its {min(others)} layers mix tokens in a way that is not sharded"
    if kinds and not parts.mixers:
        return "its recurrent layers are of a kind that cannot be split over ranks"
    return mixers.fault_of(parts)
