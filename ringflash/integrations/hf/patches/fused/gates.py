"""Gated MLPs, down(activation(gate(x)) * up(x)), and the trial that finds a module's form of gate."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, Generic, TypeVar, get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ringflash.integrations.hf.hooks import Hooked, hooked
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patches.fused import conditions, lora
from ringflash.integrations.hf.patches.fused.mlp import gated_mlp
from ringflash.integrations.hf.patches.fused.projection import Projection
from ringflash.integrations.hf.patching import Patches, is_class_method
from ringflash.kernels.gating import Gating, Order

Form = TypeVar("Form")


def install(patches: Patches, parts: ModelParts) -> None:
    for mlp in parts.mlps:
        patches.add(mlp, "forward", _forward)


def _forward(mlp: nn.Module, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    inputs = [*args, *kwargs.values()]
    is_taken = len(inputs) == 1 and conditions.takes(*inputs, projected=True)
    form = _trials.form_of(mlp) if is_taken and is_class_method(mlp, stock) else None
    if form is None:
        return stock(*args, **kwargs)
    names, gating = form
    *ups, down = projections = [getattr(mlp, name) for name in names]
    plain = _plain(projections, inputs[0]) if torch.is_grad_enabled() else []
    if plain:
        return gated_mlp(inputs[0], plain, gating)
    parts = [up(*inputs) for up in ups]
    if conditions.takes(*parts) and len({(x.dtype, x.shape) for x in parts}) == 1:
        return down(conditions.kernels().gated(parts, gating))
    return down(gating.formula(parts))


def _plain(modules: Sequence[nn.Module], x: Tensor) -> list[Projection]:
    """The weights of all the MLP's projections if each is nothing but matmuls, or else of none."""
    found = [projection for module in modules if (projection := lora.projection_of(module, x))]
    return found if len(found) == len(modules) and len({y.weight.shape for y in found[:-1]}) == 1 else []


class Trials(Generic[Form]):
    """Keeps each module's verdict in one trial, until one of its children or its settings changes."""

    def __init__(self, trial: Callable[[Any], Form | None]) -> None:
        self._trial = trial
        self._verdicts: WeakKeyDictionary[nn.Module, tuple[object, Form | None]] = WeakKeyDictionary()

    def form_of(self, module: nn.Module) -> Form | None:
        """It is None if an activation has a hook, and so must be called."""
        state = [type(child) for child in module.children()], conditions.settings_of(module)
        if module not in self._verdicts or self._verdicts[module][0] != state:
            self._verdicts[module] = state, conditions.tried(self._trial, module)
        activations = list(_activations(module).values())
        is_changed = any("forward" in vars(x) for x in activations) or hooked(activations) is Hooked.USER
        return None if is_changed else self._verdicts[module][1]


def stand_in(module: nn.Module, **attributes: Any) -> Any:
    """The copy calls its activations without their hooks. An activation with weights fails the trial."""
    activations = {
        name: partial(type(x).forward, conditions.stand_in(x)) for name, x in _activations(module).items()
    }
    return conditions.stand_in(module, **activations, **attributes)


def matching(module: nn.Module, parts: Sequence[Tensor], result: Tensor) -> Gating | None:
    """The plainest form that makes `result` of `parts`. A limit or a slope is a setting of the module."""
    numbers = [float(x) for x in conditions.settings_of(module)]
    orders = get_args(Order)[: 3 if len(parts) == 1 else 2]
    for limit, slope, shift, gelu, order in product(
        (None, *numbers), (1.0, *numbers), (0.0, 1.0), (False, True), orders
    ):
        gating = Gating(order, gelu, limit, slope, shift)
        if conditions.agree(result, gating.formula(parts), 1e-7):
            return gating
    return None


def _activations(module: nn.Module) -> dict[str, nn.Module]:
    return {name: x for name, x in module.named_children() if not hasattr(x, "in_features")}


def _try(mlp: nn.Module) -> tuple[list[str], Gating] | None:
    """The names of the projections in the order of their calls, and the gate between them."""
    calls: list[tuple[str, Tensor, Tensor]] = []

    def project(name: str, x: Tensor) -> Tensor:
        calls.append((name, x.clone(), conditions.numbers(2, 3, 32, seed=1 + len(calls))))
        return calls[-1][2].clone()

    names = [name for name, _ in mlp.named_children() if name not in _activations(mlp)]
    x = conditions.numbers(2, 3, 32)
    result = type(mlp).forward(stand_in(mlp, **{name: partial(project, name) for name in names}), x.clone())
    *ups, (_, product_of_ups, down) = calls
    is_gated = len(ups) in (1, 2) and all(torch.equal(x, up[1]) for up in ups)
    if not (is_gated and torch.equal(result, down)):
        return None
    gating = matching(mlp, [up[2] for up in ups], product_of_ups)
    return None if gating is None else ([call[0] for call in calls], gating)


_trials = Trials(_try)
