"""ringflash as one of Transformers' implementations of experts, for every family that uses that registry."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patches.fused import conditions, gates, grouped
from ringflash.kernels.gating import Gating

_NAME = "ring"


class _Form(NamedTuple):
    gating: Gating | None  # None if the activation is no gate that the kernel computes


def install(parts: ModelParts, use_kernels: bool) -> None:
    """Take the place of Transformers' grouped matmuls. Any other implementation that the user chose stays."""
    stacks = [x for block in parts.moe_blocks for x in block.experts.modules() if "is_transposed" in vars(x)]
    if not all(
        map(internals.uses_experts_registry, stacks)
    ):  # Quantized experts have a registry of their own.
        return
    for experts in stacks:
        name = internals.experts_name(experts)
        if use_kernels and name in internals.GROUPED_EXPERTS:
            internals.set_experts_name(experts, _NAME)
        elif not use_kernels and name == _NAME:
            internals.set_experts_name(experts, internals.DEFAULT_EXPERTS)


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Transformers' `ExpertsInterface`. What the kernels do not take goes to its default implementation."""
    x, choices = hidden_states, (top_k_index, top_k_weights)
    is_decoding = not torch.is_grad_enabled() and top_k_index.numel() <= module.num_experts
    if is_decoding or not len(x) or not conditions.takes(x, *choices, projected=True):
        return internals.stock_experts(is_decoding and x.is_cuda)(module, x, *choices)
    weights, dtype = [getattr(module, name) for name in _weight_names(module)], conditions.matmul_dtype(x)
    is_taken = conditions.takes(x, *weights, projected=True) and all(
        len(y) == module.num_experts and conditions.matmul_dtype(y) == dtype and grouped.is_aligned(y, dtype)
        for y in weights[:2]
    )
    form = _trials.form_of(module) if is_taken and internals.APPLY_GATE not in vars(module) else None
    if form is None:
        return internals.stock_experts(False)(module, x, *choices)
    experts = grouped.Experts(module.is_transposed, *(weight.to(dtype) for weight in weights))
    return grouped.mixture(x.to(dtype), *choices, experts, form.gating or _activation(module)).to(x.dtype)


def _weight_names(module: Any) -> list[str]:
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return names + [f"{name}_bias" for name in names if module.has_bias]


def _activation(module: Any) -> Callable[[Tensor], Tensor]:
    return getattr(module, internals.APPLY_GATE) if module.has_gate else module.act_fn


def _try(module: Any) -> _Form | None:
    """Run two small experts on Transformers' own implementation, which must do nothing but what ours does."""
    shapes: list[tuple[int, ...]] = [(2, 16 if module.has_gate else 8, 8), (2, 8, 8)]
    shapes += [shape[:2] for shape in shapes if module.has_bias]
    up, down, *biases = (conditions.numbers(*shape, seed=n).cos() for n, shape in enumerate(shapes))
    weights = [x.mT if module.is_transposed else x for x in (up, down)] + biases
    named = dict(zip(_weight_names(module), weights, strict=True))
    small = gates.stand_in(module, **named, num_experts=2)
    x, shares = conditions.numbers(2, 8).cos(), conditions.numbers(2, 1).cos()
    up_bias, down_bias = biases or (0, 0)

    rows = _activation(small)(torch.einsum("eoi,ei->eo", up, x) + up_bias)
    want = shares * (torch.einsum("eoi,ei->eo", down, rows) + down_bias)
    chosen = torch.arange(2, device="cpu")[:, None]
    if not conditions.agree(internals.BATCHED_EXPERTS(small, x, chosen, shares), want, 1e-6):
        return None
    both = conditions.numbers(6, 32)
    gating = gates.matching(module, [both], _activation(small)(both.clone()))
    return None if module.has_bias and gating is None else _Form(gating)


_trials = gates.Trials(_try)
internals.register_experts(_NAME, forward)
