"""Gated MLPs, down(activation(gate(x)) * up(x)), and the same step between the experts' two matmuls."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.hooks import Hooks
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patches.fused import conditions, lora
from ringflash.integrations.hf.patches.fused.mlp import Form, gated_mlp
from ringflash.integrations.hf.patches.fused.projection import Projection
from ringflash.integrations.hf.patching import Patches, is_class_method


def install(patches: Patches, parts: ModelParts) -> None:
    for mlp in parts.mlps:
        patches.add(mlp, "forward", _Gate(_try_mlp).mlp_forward)
    for experts in (module for block in parts.moe_blocks for module in block.modules()):
        if hasattr(experts, internals.APPLY_GATE):
            patches.add(experts, internals.APPLY_GATE, _Gate(_try_experts).apply_gate)


class _Gate:
    """The patch of one MLP, or of one module of experts. It keeps the verdict of that module's trial."""

    def __init__(self, trial: Callable[[nn.Module], Form | None]) -> None:
        self._trial = trial
        self._tried_with: list[type] | None = None  # the classes of the module's children
        self._form: Form | None = None
        self._path = conditions.SamePath()

    def mlp_forward(self, mlp: nn.Module, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        inputs = [*args, *kwargs.values()]
        is_taken = len(inputs) == 1 and conditions.takes(*inputs, projected=True)
        form = self._form_of(mlp) if is_taken and is_class_method(mlp, stock) else None
        if form is None:
            return stock(*args, **kwargs)
        *ups, down = projections = [getattr(mlp, name) for name in form.projections]
        plain = _plain(projections, inputs[0]) if torch.is_grad_enabled() else []
        if self._path.allows(bool(plain)):
            return gated_mlp(inputs[0], plain, form)
        return down(_gated([up(*inputs) for up in ups], form))

    def apply_gate(self, experts: nn.Module, stock: Callable[..., Tensor], both: Tensor) -> Tensor:
        is_taken = conditions.takes(both) and is_class_method(experts, stock, internals.APPLY_GATE)
        form = self._form_of(experts) if is_taken else None
        return stock(both) if form is None else _gated([both], form)

    def _form_of(self, module: nn.Module) -> Form | None:
        """The module is tried again when a child is replaced. An activation with a hook must be called."""
        kinds = [type(child) for child in module.children()]
        if kinds != self._tried_with:
            self._tried_with, self._form = kinds, conditions.tried(self._trial, module)
        activations = list(_activations(module).values())
        is_changed = any("forward" in vars(x) for x in activations) or Hooks(activations).user_has_any
        return None if is_changed else self._form


def _plain(modules: Sequence[nn.Module], x: Tensor) -> list[Projection]:
    """The weights of all the MLP's projections if each is nothing but matmuls, or else of none."""
    found = [projection for module in modules if (projection := lora.projection_of(module, x))]
    return found if len(found) == len(modules) and len({y.weight.shape for y in found[:-1]}) == 1 else []


def _gated(parts: Sequence[Tensor], form: Form) -> Tensor:
    gate, up = form.gate_and_up(parts)
    if conditions.takes(gate, up) and (gate.dtype, gate.shape) == (up.dtype, up.shape):
        return conditions.kernels().gated(gate, up, form.gelu)
    return _reference(gate, up, form.gelu)


def _reference(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    return (gelu(gate, approximate="tanh") if is_gelu else silu(gate)) * up


def _activations(module: nn.Module) -> dict[str, nn.Module]:
    return {name: x for name, x in module.named_children() if not hasattr(x, "in_features")}


def _stand_in(module: nn.Module, **projections: Callable[[Tensor], Tensor]) -> Any:
    """The copy calls its activations without their hooks. An activation with weights fails the trial."""
    activations = {
        name: partial(type(x).forward, conditions.stand_in(x)) for name, x in _activations(module).items()
    }
    return conditions.stand_in(module, **activations, **projections)


def _try_mlp(mlp: nn.Module) -> Form | None:
    calls: list[tuple[str, Tensor, Tensor]] = []

    def project(name: str, x: Tensor) -> Tensor:
        calls.append((name, x.clone(), conditions.numbers(2, 3, 32, seed=1 + len(calls))))
        return calls[-1][2].clone()

    names = [name for name, _ in mlp.named_children() if name not in _activations(mlp)]
    x = conditions.numbers(2, 3, 32)
    result = type(mlp).forward(_stand_in(mlp, **{name: partial(project, name) for name in names}), x.clone())
    *ups, (_, product_of_ups, down) = calls
    is_gated = len(ups) in (1, 2) and all(torch.equal(x, up[1]) for up in ups)
    if not (is_gated and torch.equal(result, down)):
        return None
    form = _matching([up[2] for up in ups], product_of_ups)
    return form and form._replace(projections=tuple(call[0] for call in calls))


def _try_experts(experts: nn.Module) -> Form | None:
    both = conditions.numbers(6, 32)
    return _matching([both], getattr(type(experts), internals.APPLY_GATE)(_stand_in(experts), both.clone()))


def _matching(parts: Sequence[Tensor], result: Tensor) -> Form | None:
    for is_gelu, up_is_first in product((False, True), repeat=2):
        form = Form(is_gelu, up_is_first)
        gate, up = form.gate_and_up(parts)
        if conditions.agree(result, _reference(gate, up, is_gelu), 1e-7):
            return form
    return None
