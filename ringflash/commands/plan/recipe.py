"""What `plan` takes from a recipe of `ringflash train`."""

import dataclasses
from typing import Any

from ringflash.commands.train import model, recipe, settings
from ringflash.commands.train.engines import zero_config
from ringflash.integrations.hf.configs import context_of

_AS_THEY_ARE = (
    *("model", "model_config", "trust_remote_code", "allow_untested", "lora_rank", "lora_targets"),
    *("engine", "deepspeed", "offload", "sampled_backward", "ring_size", "head_parallel"),
)
_NOT_COUNTED = {"dtype": "float32", "checkpointing": False, "tiled_loss": False}


def planned(given: dict[str, Any]) -> dict[str, Any]:
    """The options of `plan`: those that were given as flags, and for the others what the run would use."""
    path = given["recipe"]
    run, written = recipe.read(path)
    run = dataclasses.replace(run, **_read_instead(given))
    for name, value in _NOT_COUNTED.items():
        if getattr(run, name) == value:
            raise ValueError(f"{path} has {name}: {value}, which plan cannot count. Plan a copy without it.")
    found = {name: getattr(run, name) for name in _AS_THEY_ARE}
    found["model_config"] = run.model_config or {}  # Without a model, that is train's small Llama.
    found["tiled_mlp"] = run.tiled_mlp or run.checkpointing == "auto"
    found["batch"] = zero_config.merged(run, zero_config.read(run)).batch or settings.Settings.batch
    if not (run.tokens or "tokens" in given):
        found["tokens"] = min(settings.GPU_TOKENS, context_of(model.read_config(run)))
    else:
        found["tokens"] = run.tokens
    if "ranks" in written or (run.ring_size or 0) > 8:
        found["gpus"] = written.get("ranks", run.ring_size)
    if "deepspeed" in given:
        del found["engine"]
    elif given.get("engine", "deepspeed") != "deepspeed":
        del found["deepspeed"]
    return found | given


def _read_instead(given: dict[str, Any]) -> dict[str, Any]:
    """A file that a flag replaces gives no default, and need not exist."""
    changes = {name: given[name] for name in ("model", "deepspeed") if name in given}
    return changes | ({"engine": "deepspeed"} if "deepspeed" in given else {})
