"""DeepSpeed on rings. It sees plain data parallelism over all ranks: see docs/deepspeed.md."""

import copy
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import deepspeed
import hjson
import torch
from torch import nn

from ringflash import textfiles
from ringflash.distributed.bootstrap import initialize_single_process
from ringflash.integrations import deepspeed_internals as internals
from ringflash.ring import Ring

__all__ = ["initialize", "read_config", "ring_from"]

Config = Mapping[str, Any] | str | os.PathLike[str]

_SECTION = "ringflash"
_RING_ARGUMENTS = {"ring_size": "size", "head_parallel": "head_parallel", "timeout": "timeout"}
_TOTAL, _MICRO, _STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"

# Settings under which ranks are not plain replicas whose gradients are averaged, with their harmless values.
_CONFLICTS = {
    "data_parallel_size": (),
    "sequence_parallel_size": (1,),
    "tensor_parallel.autotp_size": (0, 1),
    "expert_parallel.autoep_size": (0, 1),
    "pipeline.stages": (1, "auto"),
    "gradient_allreduce_op": ("mean",),
}
_REFUSED_ARGUMENTS = {
    "mpu": "DeepSpeed must average gradients over all ranks",
    "mesh_param": "DeepSpeed must average gradients over all ranks",
    "training_data": "its loader gives a ring's ranks different samples; use ring.sampler",
}


def read_config(config: Config) -> dict[str, Any]:
    """A checked copy of a DeepSpeed config, given as a dict or as a JSON file's path."""
    if isinstance(config, Mapping):
        where, result = "The DeepSpeed config", copy.deepcopy(dict(config))
    elif isinstance(config, str | os.PathLike):
        where, result = os.fspath(config), _parse(config)
    else:
        raise TypeError(f"A DeepSpeed config is a dict or a path, not {type(config).__name__}.")
    _check_keys(result, where)
    _check_values(result, where)
    return result


def ring_from(config: Config) -> Ring:
    """The ring that the config's "ringflash" section describes. Without one, all ranks form a ring."""
    section = read_config(config).get(_SECTION, {})
    return Ring(**{_RING_ARGUMENTS[key]: value for key, value in section.items() if value != "auto"})


def initialize(
    *, model: nn.Module, config: Config, ring: Ring, auto: Mapping[str, Any] | None = None, **kwargs: Any
) -> tuple[Any, Any, Any, Any]:
    """`deepspeed.initialize`, with batch sizes that count real sequences and "auto" values filled in.

    `auto` gives the value for an "auto" by its key, such as "lr", or by its dotted path. Batch sizes,
    bucket sizes, precision and clipping need none. Other arguments and the result are DeepSpeed's.
    """
    for name, reason in _REFUSED_ARGUMENTS.items():
        if kwargs.get(name) is not None:
            raise ValueError(f"{name} cannot be used with a ring: {reason}.")
    settings = _for_ring(config, ring, _defaults(model) | dict(auto or {}))
    if kwargs.get("optimizer") is None and kwargs.get("model_parameters") is None:
        kwargs["model_parameters"] = [x for x in model.parameters() if x.requires_grad]
    initialize_single_process(ring.device)  # Outside torchrun, DeepSpeed would look for MPI.
    if ring.device.type == "cpu":
        internals.avoid_compiling(settings)
    return deepspeed.initialize(model=model, config=settings, **kwargs)


def _for_ring(config: Config, ring: Ring, auto: Mapping[str, Any]) -> dict[str, Any]:
    """The config as DeepSpeed must see it: no "auto" left, and each rank counted as a replica."""
    settings = read_config(config)
    check_ring(settings, ring)
    for path, section, key in _entries(settings):
        if section[key] != "auto" or path.startswith(_SECTION) or path in internals.OWN_AUTO:
            continue
        section[key] = auto.get(path, auto.get(key))
        if section[key] is None and path not in (_TOTAL, _MICRO, _STEPS):
            raise ValueError(
                f'The DeepSpeed config has "auto" for {path}, and there is nothing to take it from. '
                f"Write the value there, or pass auto={{{key!r}: ...}}."
            )
    micro, steps = _batch_sizes(settings, ring)
    return settings | {_MICRO: micro, _STEPS: steps, _TOTAL: micro * steps * ring.data_size * ring.size}


def check_ring(settings: Mapping[str, Any], ring: Ring) -> None:
    """Raise if the config's "ringflash" section describes another ring than this one."""
    if not isinstance(ring, Ring):
        raise TypeError(
            f"ring must be a ringflash.Ring, such as ring_from(config), not {type(ring).__name__}."
        )
    for key in ("ring_size", "head_parallel"):
        actual = getattr(ring, _RING_ARGUMENTS[key])
        if (wanted := settings.get(_SECTION, {}).get(key, "auto")) not in ("auto", actual):
            raise ValueError(
                f"The DeepSpeed config has {key} {wanted}, but the ring has {actual}. "
                "Use ring_from(config), or remove the key."
            )


def _parse(path: str | os.PathLike[str]) -> dict[str, Any]:
    text = textfiles.read_text(path)
    textfiles.check_nesting(text, os.fspath(path))
    try:  # DeepSpeed's own dialect, which allows comments and trailing commas
        result = hjson.loads(text, object_pairs_hook=textfiles.unique_keys)
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(result, dict) or not result:
        raise ValueError(
            f'{path} holds no settings. It should look like {{"zero_optimization": {{"stage": 2}}}}.'
        )
    return result


def _entries(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any], str]]:
    """Every value that is not a section: its dotted path, its section and its key."""
    for key, value in section.items():
        if isinstance(value, dict) and prefix != f"{_SECTION}.":
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", section, key


def _check_keys(settings: dict[str, Any], where: str) -> None:
    textfiles.check_keys(settings, [_SECTION, *internals.TOP_LEVEL_KEYS], where)
    for path, known in {_SECTION: list(_RING_ARGUMENTS), **internals.SECTION_KEYS}.items():
        section: Any = settings
        for key in path.split("."):
            section = section.get(key, {}) if isinstance(section, dict) else {}
        if isinstance(section, dict):
            textfiles.check_keys(section, known, f"{where}, section {path}")
        elif path == _SECTION or not (
            section is None or (path, type(section)) == ("zero_optimization", bool)
        ):
            raise ValueError(f"{where}: {path} must be a section in braces, not {section!r:.40}.")


def _check_values(settings: dict[str, Any], where: str) -> None:
    for path, section, key in _entries(settings):
        value = section[key]
        if path in _CONFLICTS and value not in _CONFLICTS[path]:
            raise ValueError(
                f"{where}: {path} is {value!r}, but with rings DeepSpeed must average gradients over all "
                f'ranks. Remove it, and set the ring with "{_SECTION}": {{"ring_size": ...}}.'
            )
        if value == "auto" or not (path in (_TOTAL, _MICRO, _STEPS) or path.startswith(f"{_SECTION}.")):
            continue
        kinds, noun = ((int, float), "number") if key == "timeout" else ((int,), "whole number")
        if type(value) not in kinds or not 0 < value < math.inf:
            raise ValueError(f'{where}: {path} must be a positive {noun} or "auto", not {value!r:.40}.')


def _defaults(model: nn.Module) -> dict[str, Any]:
    """What Transformers' Trainer would put for "auto", as far as the model tells."""
    dtype = next(model.parameters()).dtype
    defaults: dict[str, Any] = {"gradient_clipping": 1.0, "warmup_min_lr": 0}
    defaults |= {"bf16.enabled": dtype == torch.bfloat16, "fp16.enabled": dtype == torch.float16}
    config = getattr(model, "config", None)
    if width := getattr(getattr(config, "text_config", config), "hidden_size", None):
        defaults["reduce_bucket_size"] = width * width
        defaults["stage3_prefetch_bucket_size"] = int(0.9 * width * width)
        defaults["stage3_param_persistence_threshold"] = 10 * width
    return defaults


def _batch_sizes(settings: dict[str, Any], ring: Ring) -> tuple[int, int]:
    """Sequences in a ring's micro-batch, and micro-batches in a step."""
    total, micro, steps = (settings.get(key) for key in (_TOTAL, _MICRO, _STEPS))
    if total is None:
        return micro or 1, steps or 1
    per_ring = total // ring.data_size
    micro = micro or (max(per_ring // steps, 1) if steps else 1)
    steps = steps or max(per_ring // micro, 1)
    if micro * steps * ring.data_size != total:
        raise ValueError(
            f"{_TOTAL} is {total}, but {ring.data_size} ring(s) of {ring.size} rank(s) with {steps} "
            f"micro-batch(es) of {micro} make {micro * steps * ring.data_size} sequences a step. "
            f'It counts a sequence once, however many ranks share it. Change it, or set it to "auto".'
        )
    return micro, steps
