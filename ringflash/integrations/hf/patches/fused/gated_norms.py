"""The gated RMSNorm after a recurrence, on fla's kernels."""

from functools import partial
from itertools import product
from typing import Any

from torch import Tensor

from ringflash.base.weights import whole_shape
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patches.fused import conditions, norms
from ringflash.integrations.hf.patching import Forward, Patches, is_class_method
from ringflash.kernels.gating import GatedNorm
from ringflash.kernels.recurrent import choice


def install(patches: Patches, parts: ModelParts) -> None:
    for norm in parts.gated_norms:
        if found := conditions.tried(_try, norm):
            patches.add(norm, "forward", partial(_forward, *found))


def _forward(epsilon: str, form: GatedNorm, norm: Any, stock: Forward, *args: Any, **kwargs: Any) -> Tensor:
    inputs, weight = [*args, *kwargs.values()], norm.weight
    if args and len(inputs) == 2 and is_class_method(norm, stock) and conditions.takes(*inputs, weight):
        x, gate = inputs
        fits = (
            x.shape == gate.shape and x.shape[-1:] == weight.shape and x.dtype == gate.dtype == weight.dtype
        )
        if fits and (kernel := choice.gated_norm_kernel(x, form)):
            return kernel(x, gate, weight, getattr(norm, epsilon), form)
    return stock(*args, **kwargs)


def _try(norm: Any) -> tuple[str, GatedNorm] | None:
    """The name of the norm's epsilon, and its form. A setting may give its groups' size, or their number."""
    (width,) = whole_shape(norm.weight)
    gate = conditions.numbers(2, 3, width, seed=2)
    name, x, weight, got = norms.on_numbers(norm, gate)
    divisors = [1, *(int(n) for n in conditions.settings_of(norm) if n >= 1 and width % n == 0)]
    groups = [*(width // n for n in divisors), *divisors]
    for form in map(GatedNorm._make, product(groups, (False, True), (False, True))):
        if conditions.agree(got, form.formula(x, gate, weight, norms.EPSILON), 1e-4):
            return name, form
    return None
