"""Building the model that the options describe."""

import copy
import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

import transformers

from ringflash.base import textfiles
from ringflash.commands import loading, model_files
from ringflash.commands.data.tokenizer import BYTES, Tokenizer
from ringflash.commands.train import lora
from ringflash.commands.train.checkpoint import migrate
from ringflash.commands.train.options import Options
from ringflash.commands.train.settings import Settings
from ringflash.commands.train.weights.base import Base
from ringflash.commands.train.weights.loader import Loader
from ringflash.integrations import hf
from ringflash.integrations.hf.parts import ModelParts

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
ORIGIN_KEYS = ("model", "revision", "tokenizer", "chat_template", "tokenizer_digest", "lora_merge")


def is_pretrained(name: str | None) -> bool:
    """False for the built-in model, and for a folder that holds a configuration but no weights."""
    if name is None or not Path(name).is_dir():
        return name is not None
    return model_files.has_weights(Path(name))


def read_config(options: Options) -> Any:
    changes = options.model_config or {}
    if options.model and loading.is_adapter(options.model):
        raise ValueError(
            f"{options.model} is an adapter. Pass the model/ that its run exports with --lora-merge."
        )
    if options.model:
        config = loading.load_config(options.model, options.trust_remote_code)
    else:
        config = transformers.LlamaConfig()
    text = config.get_text_config()  # In a vision-language model, most keys are the text decoder's.
    textfiles.check_keys(changes, [*_keys(config), *_keys(text)], "model_config")
    try:
        if options.model is None:
            return transformers.LlamaConfig(**copy.deepcopy(_SMALL_LLAMA) | changes)
        for key, value in changes.items():
            for part in (config, text):
                if key in _keys(part):
                    _change(part, key, value)
    except Exception as error:  # The validators' errors share no narrower base.
        raise ValueError(f"model_config: {textfiles.one_line(error)}") from error
    return config


def _keys(config: Any) -> list[str]:
    return [*config.to_dict(), *config.attribute_map]


def _change(config: Any, key: str, value: Any) -> None:
    if key in config.sub_configs and isinstance(value, dict):
        textfiles.check_keys(value, _keys(getattr(config, key)), key)
        getattr(config, key).update(value)
    else:
        setattr(config, key, value)


def tokenizer_of(options: Options, config: Any, is_resumed: bool = False) -> Tokenizer:
    """A resumed run keeps the vocabulary that it has been trained with, even if its base had another."""
    vocabulary, trust = config.get_text_config().vocab_size, options.trust_remote_code
    if options.tokenizer:
        tokenizer = Tokenizer(options.tokenizer, vocabulary, trust)
        if options.model and is_pretrained(options.model) and not is_resumed:
            tokenizer.check_vocabulary(options.model, trust)
    else:
        tokenizer = Tokenizer.of_model(options.model, vocabulary, trust)
    if options.chat_template:
        tokenizer.use_template(options.chat_template, trust)
    return tokenizer


def build(options: Options, config: Any, settings: Settings, trained: Collection[str] = ()) -> Loader:
    """The model, with the parameters frozen that it does not train. An engine then reads its weights.

    `trained` names the weights in the checkpoint that is being resumed.
    """
    if settings.lora_rank and not is_pretrained(options.model):
        raise ValueError("--lora-rank adapts a model's own weights, and these would be random. Pass --model.")
    loader = Loader(Base(options.model, config, settings, options.trust_remote_code))
    model = loader.model
    for tower in ModelParts(model).towers:
        tower.requires_grad_(False)
    missing = [x for x in loader.base.missing() if model.get_parameter(x).requires_grad and x not in trained]
    if missing:
        raise ValueError(
            f"{options.model} lacks {len(missing)} of the weights that its config asks for, such as "
            f"{missing[0]}. Check its files and --model-config. To train from random weights, pass a folder "
            "with config.json and the tokenizer alone."
        )
    if settings.lora_rank:
        lora.add_adapters(model, settings)
    migrate.unfreeze_saved_weights(model, trained)
    hf.enable(
        model,
        tiled_loss=options.tiled_loss,
        tiled_mlp=options.tiled_mlp,
        checkpointing=options.checkpointing,
        offload=options.offload,
        backend=options.backend,
        precision=options.precision,
        sampled_backward=options.sampled_backward,
        allow_untested=options.allow_untested,
    )
    model.train()
    return loader


def origin(options: Options, base: Base, tokenizer: Tokenizer) -> dict[str, Any]:
    """What `ringflash export` must know beside the weights. A checkpoint records it."""
    is_from_hub = base.folder is not None and str(base.folder) != base.name
    return {
        "model": base.name,
        "revision": base.folder.name if base.folder and is_from_hub else None,
        "tokenizer": BYTES if options.tokenizer == BYTES else model_files.absolute(options.tokenizer),
        "chat_template": model_files.absolute(options.chat_template),
        "tokenizer_digest": tokenizer.fingerprint(),
        "lora_merge": options.lora_merge,
    }


def with_runs_tokenizer(options: Options, saved: dict[str, Any] | None) -> Options:
    """A resumed run keeps the tokenizer and the template of its `saved` origin, unless others are named.

    The tokens may come from the cache, and then nothing else would show that the export lacks them.
    """
    if saved is None:
        return options
    kept = {key: saved[key] for key in ("tokenizer", "chat_template") if getattr(options, key) is None}
    check_paths(kept)
    return dataclasses.replace(options, **kept)


def check_paths(saved: dict[str, Any]) -> None:
    """Refuse those entries of an origin that name a path which is gone."""
    for key, name in saved.items():
        if name and Path(name).is_absolute() and not Path(name).exists():
            flag = key.replace("_", "-")
            raise FileNotFoundError(f"the run's {key}, {name}, is not there. Pass it as --{flag}.")
