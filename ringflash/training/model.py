"""Building the model that the options describe, and exporting it when it is trained."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from ringflash import textfiles
from ringflash.integrations import hf
from ringflash.integrations.hf.configs import load_config
from ringflash.training.data.tokenizer import Tokenizer
from ringflash.training.options import Options
from ringflash.training.settings import Settings

_SMALL_LLAMA = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1 << 20,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
    "bos_token_id": None,
    "eos_token_id": None,
}
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack"}
_ROPE_KEYS = sorted({*RopeParameters.__annotations__, "mscale", "mscale_all_dim", "truncate"})

log = logging.getLogger(__name__)


def is_pretrained(name: str | None) -> bool:
    """False for the built-in model, and for a folder that holds a configuration but no weights."""
    if name is None or not Path(name).is_dir():
        return name is not None
    return any(_WEIGHT_SUFFIXES & set(file.suffixes) for file in Path(name).iterdir())


def read_config(options: Options) -> Any:
    changes = options.model_config or {}
    config = (
        load_config(options.model, options.trust_remote_code) if options.model else transformers.LlamaConfig()
    )
    textfiles.check_keys(changes, [*config.to_dict(), *config.attribute_map], "model_config")
    try:
        if options.model is None:
            return transformers.LlamaConfig(**copy.deepcopy(_SMALL_LLAMA) | changes)
        config.update(changes)
    except Exception as error:  # The validators' errors share no narrower base.
        raise ValueError(f"model_config: {' '.join(str(error).split())}") from error
    return config


def tokenizer_of(options: Options, config: Any) -> Tokenizer:
    vocabulary = config.get_text_config().vocab_size
    if options.tokenizer:
        return Tokenizer(options.tokenizer, vocabulary, options.trust_remote_code)
    return Tokenizer.of_model(options.model, vocabulary, options.trust_remote_code)


def context_of(config: Any) -> int:
    return getattr(config, "max_position_embeddings", None) or 1 << 31


def extend_context(config: Any, tokens: int, scaling: dict[str, Any] | None) -> None:
    """Make the configuration fit sequences of `tokens`, with the recipe's changes to RoPE."""
    rope, context = getattr(config, "rope_parameters", None), context_of(config)
    if not rope:
        if scaling:
            raise ValueError(f"rope_scaling is set, but a {config.model_type} model has no RoPE to scale.")
        if tokens > context:
            raise ValueError(f"tokens is {tokens:,}, but the model has only {context:,} positions.")
        return
    rope = rope.get("full_attention", rope)  # Layers with a window see no new distances.
    if scaling:
        _scale_rope(rope, scaling, context, tokens)
    elif tokens > context:
        log.warning("The model knows %d positions, not %d: consider rope_scaling.", context, tokens)
    if rope["rope_type"] != "dynamic":  # That type scales from this number on.
        config.max_position_embeddings = max(context, tokens)
    try:
        config.validate_rope()
    except KeyError as error:
        raise ValueError(f"rope_scaling: {error.args[0]}") from None


def _scale_rope(rope: dict[str, Any], scaling: dict[str, Any], context: int, tokens: int) -> None:
    scaling = {"rope_type" if key == "type" else key: value for key, value in scaling.items()}
    textfiles.check_keys(scaling, _ROPE_KEYS, "rope_scaling")
    kind, kinds = scaling.get("rope_type", rope["rope_type"]), ["default", *ROPE_INIT_FUNCTIONS]
    if kind not in kinds:
        raise ValueError(f"rope_scaling: no rope_type {kind!r}. {textfiles.suggestion(str(kind), kinds)}")
    if kind == "default" and (unused := set(scaling) - {"rope_type", "rope_theta"}):
        raise ValueError(f"rope_scaling: {min(unused)} needs a rope_type, such as yarn or linear.")
    for key in ("rope_theta", "factor"):
        if key in scaling:
            if type(scaling[key]) not in (int, float) or not scaling[key] >= 1:
                raise ValueError(f"rope_scaling: {key} is {scaling[key]!r}, and must be at least 1.")
            scaling[key] = float(scaling[key])
    if kind != rope["rope_type"]:
        for key in set(rope) - {"rope_theta", "partial_rotary_factor"}:
            del rope[key]
        if kind != "default":
            rope["factor"] = max(1.0, tokens / context)
        if kind in ("yarn", "llama3", "longrope"):
            rope["original_max_position_embeddings"] = context
    rope.update(scaling)


def build(options: Options, config: Any, settings: Settings) -> nn.Module:
    """The enabled model on the CPU, with the same weights on every rank."""
    dtype, config = getattr(torch, settings.dtype), copy.deepcopy(config)
    common = {"trust_remote_code": options.trust_remote_code}
    torch.manual_seed(settings.seed)
    if is_pretrained(options.model):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, config=config, dtype=dtype, use_safetensors=True, **common
        )
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **common)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    hf.enable(
        model,
        tiled_loss=options.tiled_loss,
        tiled_mlp=options.tiled_mlp,
        checkpointing=options.checkpointing,
        offload=options.offload,
        backend=options.backend,
        precision=options.precision,
        allow_untested=options.allow_untested,
    )
    return model.train()


def export(trained: Any, config: Any, weights: dict[str, Tensor], folder: Path, options: Options) -> None:
    """Write a Transformers folder through a stock model, so that no trace of ringflash is in it."""
    dtype = next(iter(weights.values())).dtype
    with torch.device("meta"):
        stock = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=options.trust_remote_code
        )
    stock.generation_config = trained.generation_config
    stored = stock.state_dict()
    buffers = {name: buffer.cpu() for name, buffer in trained.named_buffers() if name in stored}
    stock.save_pretrained(folder, state_dict=weights | buffers)
