"""ringflash as one of Transformers' attention implementations."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.configs import is_multimodal
from ringflash.integrations.hf.masks import ModelMask, build_mask
from ringflash.kernels import BACKENDS

# The registered name for each back end and precision. Transformers refuses one with "flash" in it.
NAMES: dict[tuple[str | None, str | None], str] = {(None, None): "ring", (None, "fp8"): "ring_fp8"}
NAMES |= {(backend, None): f"ring_{backend}" for backend in BACKENDS}

_BIASES = ("alibi", "head_mask", "position_bias")


def use(model: PreTrainedModel, name: str) -> None:
    """Set the attention of the model's text decoder."""
    model.set_attn_implementation({"text_config": name} if is_multimodal(model.config) else name)


def is_enabled(model: PreTrainedModel) -> bool:
    return internals.attention_name(model) in NAMES.values()


def attend(
    backend: str | None,
    precision: str | None,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Transformers' `AttentionInterface`: (batch, heads, tokens, dim) in, (batch, tokens, heads, dim) out."""
    _check(module, attention_mask, others)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options = {"scale": scaling, "softcap": softcap or None, "sinks": s_aux, "dropout": dropout}
    return attention_mask.attend(q, k, v, backend=backend, precision=precision, **options), None


def _check(module: nn.Module, mask: Any, others: dict[str, Any]) -> None:
    name = type(module).__name__
    if not isinstance(mask, ModelMask):
        raise ValueError(
            f"{name} got a {type(mask).__name__} as its mask, so it cannot tell which keys a query sees. "
            "Call the whole model, with a 2-D attention_mask or position_ids that restart in each document."
        )
    if "layout" in others:
        raise ValueError(f"{name} got a shard, but its model is not enabled. Call hf.enable(model) first.")
    if not getattr(module, "is_causal", True) or others.get("is_causal") is False:
        raise ValueError(f"{name} is not causal, and only causal attention is supported.")
    for bias in _BIASES:
        if others.get(bias) is not None:
            raise ValueError(f"{name} passes {bias} to attention, which is not supported.")


for _choice, _name in NAMES.items():
    AttentionInterface.register(_name, partial(attend, *_choice))
    AttentionMaskInterface.register(_name, build_mask)
