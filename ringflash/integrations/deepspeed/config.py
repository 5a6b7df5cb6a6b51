"""Reading and checking a DeepSpeed config, and the ring that it describes."""

import copy
import difflib
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import hjson
import pydantic

from ringflash.base import textfiles
from ringflash.integrations.deepspeed import internals
from ringflash.ring import Ring

Config = Mapping[str, Any] | str | os.PathLike[str]

SECTION = "ringflash"
_RING_ARGUMENTS = {"ring_size": "size", "head_parallel": "head_parallel", "timeout": "timeout"}
TOTAL, MICRO, STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"

_NOT_CONVERTED = ("optimizer.params.", "scheduler.params.", "gradient_", "steps_per_print")
_QUOTED = re.compile(r"(?i)true|false|[-+]?[\d.]+(e[-+]?\d+)?")

# Settings under which ranks are not plain replicas whose gradients are averaged, with their harmless values.
_CONFLICTS = {
    "data_parallel_size": (),
    "sequence_parallel_size": (1,),
    "tensor_parallel.autotp_size": (0, 1),
    "expert_parallel.autoep_size": (0, 1),
    "pipeline.stages": (1, "auto"),
    "gradient_allreduce_op": ("mean",),
}
_SECTION_KEYS = {SECTION: list(_RING_ARGUMENTS), **internals.SECTION_KEYS}
_MISTYPED = 0.8  # An unknown key that is this similar to a known one is taken for a mistake.

log = logging.getLogger(__name__)


def read_config(config: Config) -> dict[str, Any]:
    """A checked copy of a DeepSpeed config, given as a dict or as a JSON file's path."""
    if isinstance(config, Mapping):
        where, result = "The DeepSpeed config", copy.deepcopy(dict(config))
    elif isinstance(config, str | os.PathLike):
        where, result = os.fspath(config), _parse(config)
    else:
        raise TypeError(f"A DeepSpeed config is a dict or a path, not {type(config).__name__}.")
    _drop_unread(result, where)
    _check_sections(result, where)
    _convert_values(result, where)
    _check_values(result, where)
    return result


def ring_from(config: Config) -> Ring:
    """The ring that the config's "ringflash" section describes. Without one, all ranks form a ring."""
    section = read_config(config).get(SECTION, {})
    return Ring(**{_RING_ARGUMENTS[key]: value for key, value in section.items() if value != "auto"})


def for_ring(config: Config, ring: Ring, auto: Mapping[str, Any]) -> dict[str, Any]:
    """The config as DeepSpeed must see it: no "auto" left, and each rank counted as a replica."""
    settings = read_config(config)
    check_ring(settings, ring)
    for path, section, key in entries(settings):
        if section[key] != "auto" or path.startswith(SECTION) or path in internals.OWN_AUTO:
            continue
        section[key] = auto.get(path, auto.get(key))
        if section[key] is None and path not in (TOTAL, MICRO, STEPS):
            raise ValueError(
                f'The DeepSpeed config has "auto" for {path}, and there is nothing to take it from. '
                f"Write the value there, or pass auto={{{key!r}: ...}}."
            )
    micro, steps = _batch_sizes(settings, ring)
    return settings | {MICRO: micro, STEPS: steps, TOTAL: micro * steps * ring.data_size * ring.size}


def _batch_sizes(settings: dict[str, Any], ring: Ring) -> tuple[int, int]:
    """Sequences in a ring's micro-batch, and micro-batches in a step."""
    total, micro, steps = (settings.get(key) for key in (TOTAL, MICRO, STEPS))
    if total is None:
        return micro or 1, steps or 1
    per_ring = total // ring.data_size
    micro = micro or (max(per_ring // steps, 1) if steps else 1)
    steps = steps or max(per_ring // micro, 1)
    if micro * steps * ring.data_size != total:
        raise ValueError(
            f"{TOTAL} is {total}, but {ring.data_size} ring(s) of {ring.size} rank(s) with {steps} "
            f"micro-batch(es) of {micro} make {micro * steps * ring.data_size} sequences a step. "
            f'It counts a sequence once, however many ranks share it. Change it, or set it to "auto".'
        )
    return micro, steps


def check_ring(settings: Mapping[str, Any], ring: Ring) -> None:
    """Raise if the config's "ringflash" section describes another ring than this one."""
    if not isinstance(ring, Ring):
        raise TypeError(
            f"ring must be a ringflash.Ring, such as ring_from(config), not {type(ring).__name__}."
        )
    for key in ("ring_size", "head_parallel"):
        actual = getattr(ring, _RING_ARGUMENTS[key])
        if (wanted := settings.get(SECTION, {}).get(key, "auto")) not in ("auto", actual):
            raise ValueError(
                f"The DeepSpeed config has {key} {wanted}, but the ring has {actual}. "
                "Use ring_from(config), or remove the key."
            )
    timeout = settings.get(SECTION, {}).get("timeout", "auto")
    if timeout not in ("auto", ring.timeout):
        log.warning(
            "The DeepSpeed config's timeout of %g s is not used, since the ring has its own, %g s. "
            "Use ring_from(config), or pass that timeout to the ring.",
            timeout,
            ring.timeout,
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


def entries(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any], str]]:
    """Every value that is not a section: its dotted path, its section and its key."""
    for key, value in section.items():
        if isinstance(value, dict) and prefix != f"{SECTION}.":
            yield from entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", section, key


def _drop_unread(settings: dict[str, Any], where: str) -> None:
    """DeepSpeed ignores an unknown key. Published files have some, so refuse only what was meant to count."""
    known = [SECTION, *internals.TOP_LEVEL_KEYS]
    unread = [key for key in settings if key not in known]
    homes = _SECTION_KEYS | {"optimizer.params": ["lr", "betas", "eps", "weight_decay"]}
    for key in unread:
        if difflib.get_close_matches(str(key)[:100].lower(), known, cutoff=_MISTYPED):
            textfiles.check_keys([key], known, where)
        home = next((path for path, keys in homes.items() if key in keys), None)
        if home:
            raise ValueError(f"{where}: {key!r} is not read at the top level. Move it into {home}.")
        del settings[key]
    if unread:
        log.warning("%s: DeepSpeed does not read %s.", where, ", ".join(map(repr, unread)))


def _check_sections(settings: dict[str, Any], where: str) -> None:
    for path, known in _SECTION_KEYS.items():
        section: Any = settings
        for key in path.split("."):
            section = section.get(key, {}) if isinstance(section, dict) else {}
        if isinstance(section, dict):
            textfiles.check_keys(section, known, f"{where}, section {path}")
        elif path == SECTION or not (section is None or (path, type(section)) == ("zero_optimization", bool)):
            raise ValueError(f"{where}: {path} must be a section in braces, not {section!r:.40}.")


def _convert_values(settings: dict[str, Any], where: str) -> None:
    """Read quoted values as DeepSpeed does, and refuse a quoted number where it would fail on one."""
    for path, section, key in entries(settings):
        value, kind = section[key], internals.CONVERTED.get(path)
        if kind and value not in ("auto", None):
            try:
                section[key] = pydantic.TypeAdapter(kind).validate_python(value)
            except pydantic.ValidationError as error:
                raise ValueError(f"{where}: {path} is {value!r:.40}. {error.errors()[0]['msg']}.") from None
        elif path.startswith(_NOT_CONVERTED):
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, str) and _QUOTED.fullmatch(item):
                    raise ValueError(f"{where}: {path} holds the text {item!r}. Write it without the quotes.")


def _check_values(settings: dict[str, Any], where: str) -> None:
    for path, section, key in entries(settings):
        value = section[key]
        if path in _CONFLICTS and value not in _CONFLICTS[path]:
            raise ValueError(
                f"{where}: {path} is {value!r}, but with rings DeepSpeed must average gradients over all "
                f'ranks. Remove it, and set the ring with "{SECTION}": {{"ring_size": ...}}.'
            )
        if value == "auto" or not (path in (TOTAL, MICRO, STEPS) or path.startswith(f"{SECTION}.")):
            continue
        kinds, noun = ((int, float), "number") if key == "timeout" else ((int,), "whole number")
        if type(value) not in kinds or not 0 < value < math.inf:
            raise ValueError(f'{where}: {path} must be a positive {noun} or "auto", not {value!r:.40}.')
