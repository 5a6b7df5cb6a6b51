"""Extending a model's context: changes to RoPE that compose with the scaling that it already has."""

import logging
import math
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from ringflash.base import textfiles
from ringflash.integrations.hf.configs import context_of

Rope = dict[str, Any]

_KEYS = sorted({*RopeParameters.__annotations__, "mscale", "mscale_all_dim", "truncate"})
_OF_ANY_TYPE = {"rope_theta", "partial_rotary_factor", "mrope_section"}

log = logging.getLogger(__name__)


def extend(config: Any, tokens: int, scaling: Rope | None) -> None:
    """Make the configuration fit sequences of `tokens`, with the recipe's changes to RoPE."""
    text, context = config.get_text_config(), context_of(config)
    rope = _rope_of(text)
    if not rope:
        if scaling:
            raise ValueError(f"rope_scaling is set, but a {config.model_type} model has no RoPE to scale.")
        if tokens > context:
            raise ValueError(f"tokens is {tokens:,}, but the model has only {context:,} positions.")
        return
    before = rope | {"max_position_embeddings": context}
    if scaling:
        _scale(rope, _checked(scaling, rope), context, tokens)
    elif tokens > context:
        log.warning("The model knows %d positions, not %d: consider rope_scaling.", context, tokens)
    if rope["rope_type"] != "dynamic":  # Dynamic scaling starts at this number, so it must not grow.
        text.max_position_embeddings = max(context, tokens)
    try:
        text.validate_rope()
    except KeyError as error:
        raise ValueError(f"rope_scaling: {error.args[0]}") from None
    _log_changes(before, rope | {"max_position_embeddings": context_of(config)})


def _rope_of(text: Any) -> Rope:
    rope = getattr(text, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope) or {}  # Layers with a window see no new distances.
    return rope if "rope_type" in rope else {}


def _checked(scaling: Rope, rope: Rope) -> Rope:
    scaling = {"rope_type" if key == "type" else key: value for key, value in scaling.items()}
    textfiles.check_keys(scaling, _KEYS, "rope_scaling")
    kind, kinds = scaling.get("rope_type", rope["rope_type"]), ["default", *ROPE_INIT_FUNCTIONS]
    if kind not in kinds:
        raise ValueError(f"rope_scaling: no rope_type {kind!r}. {textfiles.suggestion(str(kind), kinds)}")
    unused = set(scaling) - {"rope_type", *_OF_ANY_TYPE}
    if kind == "default" and unused:
        raise ValueError(f"rope_scaling: {min(unused)} needs a rope_type, such as yarn or linear.")
    for key, value in scaling.items():
        if wanted := _unmet_rule(key, value):
            raise ValueError(f"rope_scaling: {key} is {value!r}, and must be {wanted}.")
    return scaling | {key: float(scaling[key]) for key in ("rope_theta", "factor") if key in scaling}


def _unmet_rule(key: str, value: Any) -> str | None:
    """What the value should be, if it is not. Transformers only warns of most wrong values."""
    if key in ("rope_theta", "factor", "original_max_position_embeddings"):
        return None if _is_number(value, least=1) else "a finite number of at least 1"
    if key == "rope_type" or value is None:
        return None
    if key == "truncate":
        return None if isinstance(value, bool) else "true or false"
    if key in ("short_factor", "long_factor", "mrope_section"):
        return None if isinstance(value, list) and all(map(_is_number, value)) else "a list of numbers"
    return None if _is_number(value) else "a finite number of at least 0"


def _is_number(value: Any, least: int = 0) -> bool:
    return type(value) in (int, float) and least <= value < math.inf


def _scale(rope: Rope, scaling: Rope, context: int, tokens: int) -> None:
    own, kind, wavelength = rope["rope_type"], scaling.get("rope_type"), _longest_wavelength(rope)
    if kind == own:
        _grow(rope, scaling, context, tokens)
    elif kind is not None:
        if own not in ("default", "dynamic") and kind != "default" and "factor" not in scaling:
            raise ValueError(
                f"rope_scaling: the model already has {own} scaling, which {kind} would replace. Write "
                f"{{rope_type: {own}}} to extend its own, or give {kind} a factor that stands for both."
            )
        _replace(rope, kind, context, tokens)
    rope.update(scaling)
    speed_up = wavelength / _longest_wavelength(rope)
    if tokens > context and speed_up > 1:
        other_way = "" if own == "default" else f", or extend its own scaling with {{rope_type: {own}}}"
        raise ValueError(
            f"rope_scaling would make the slowest frequency {speed_up:.3g} times faster, and a longer "
            f"context needs it slower. Raise factor or rope_theta{other_way}."
        )
    if rope["rope_type"] == "yarn":
        reach = round((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", context))
        if tokens > max(context, reach):
            log.warning("This YaRN reaches %d positions, not %d: raise its factor.", reach, tokens)


def _grow(rope: Rope, scaling: Rope, context: int, tokens: int) -> None:
    """Raise the factor of the model's own scaling until it reaches `tokens`."""
    if rope["rope_type"] == "yarn":
        original = scaling.get("original_max_position_embeddings")
        original = original or rope.setdefault("original_max_position_embeddings", context)
        rope["factor"] = max(float(rope.get("factor") or context / original), tokens / original)
    elif rope["rope_type"] == "longrope":
        if tokens > context and "long_factor" not in scaling:
            raise ValueError(
                f"rope_scaling: the model's long_factor was searched for {context:,} positions, and cannot "
                f"be extended to {tokens:,}. Give a long_factor of your own, or raise rope_theta."
            )
    elif rope["rope_type"] not in ("default", "dynamic") and tokens > context:
        rope["factor"] = rope.get("factor", 1.0) * tokens / context


def _replace(rope: Rope, kind: str, context: int, tokens: int) -> None:
    original = rope.get("original_max_position_embeddings") or context
    for key in {*_KEYS, "type"} - _OF_ANY_TYPE:
        rope.pop(key, None)
    if kind != "default":
        rope["factor"] = max(1.0, tokens / context)
    if kind in ("yarn", "llama3", "longrope"):
        rope["original_max_position_embeddings"] = original


def _longest_wavelength(rope: Rope) -> float:
    """A number proportional to it. Dynamic and longrope scaling vary by sequence, and are left out."""
    is_fixed = rope["rope_type"] not in ("default", "dynamic", "longrope")
    return rope["rope_theta"] * ((is_fixed and rope.get("factor")) or 1)


def _log_changes(before: Rope, after: Rope) -> None:
    changes = [
        f"{key} from {before.get(key, 'none')} to {after.get(key, 'none')}"
        for key in after | before
        if before.get(key) != after.get(key)
    ]
    if changes:
        log.info("Context: changed %s.", "; ".join(changes))
