"""Latent attention's keys, joined from their two parts in one copy.

Transformers writes the parts into slices of a new tensor, and the backward pass of each write copies the
whole gradient. It also puts heads before tokens, which costs one more copy on the way back to the projection.
"""

from typing import Any

import torch
from torch import Tensor

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patches.fused import conditions
from ringflash.integrations.hf.patching import Forward, Patches, is_class_method


def install(patches: Patches, parts: ModelParts) -> None:
    for attention in parts.attentions:
        if hasattr(attention, internals.EXPAND_LATENTS) and conditions.tried(_try, attention):
            patches.add(attention, internals.EXPAND_LATENTS, _expand)


def _expand(attention: Any, stock: Forward, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    is_usual = len(args) == 2 and not kwargs and is_class_method(attention, stock, internals.EXPAND_LATENTS)
    if not is_usual or torch.compiler.is_compiling():
        return stock(*args, **kwargs)
    return _keys_and_values(attention, *args)


def _keys_and_values(attention: Any, latents: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    """All four are (batch, heads, tokens, dim). The two arguments have one head."""
    dim, both = attention.qk_nope_head_dim, attention.kv_b_proj(latents)
    both = both.squeeze(1).unflatten(2, (-1, dim + attention.v_head_dim))
    keys, values = _Regrouped.apply(both, rotated.transpose(1, 2), dim)
    return keys.transpose(1, 2), values.transpose(1, 2)


class _Regrouped(torch.autograd.Function):
    """Each head's first `dim` numbers, followed by `rotated`, are its key. The others are its value."""

    @staticmethod
    def forward(ctx: Any, both: Tensor, rotated: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        ctx.dim = dim
        return _joined(both[..., :dim], rotated), both[..., dim:].detach()

    @staticmethod
    def backward(ctx: Any, dkeys: Tensor, dvalues: Tensor) -> tuple[Tensor, Tensor, None]:
        return _joined(dkeys[..., : ctx.dim], dvalues), dkeys[..., ctx.dim :].sum(2, keepdim=True), None


def _joined(left: Tensor, right: Tensor) -> Tensor:
    """Concatenate along the last axis. On strided tensors, `torch.cat` is several times slower."""
    dim = left.shape[3]
    out = left.new_empty(*left.shape[:3], dim + right.shape[3])
    out[..., :dim], out[..., dim:] = left, right
    return out


def _try(attention: Any) -> bool:
    latents, rotated = (conditions.numbers(2, 1, 3, n, seed=n) for n in (4, attention.qk_rope_head_dim))
    weight = conditions.numbers(4, attention.kv_b_proj.out_features)
    small = conditions.stand_in(attention, kv_b_proj=lambda x: x @ weight)
    got = getattr(type(attention), internals.EXPAND_LATENTS)(small, latents, rotated)
    return all(
        torch.equal(*pair) for pair in zip(got, _keys_and_values(small, latents, rotated), strict=True)
    )
