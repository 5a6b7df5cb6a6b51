"""Gated MLPs, down(activation(gate(x)) * up(x)), and the same step between the experts' two matmuls."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.modules import override
from ringflash.integrations.hf.patches.fused import conditions
from ringflash.integrations.hf.patches.head.hooks import Hooks


class _Form(NamedTuple):
    gelu: bool
    up_is_first: bool
    projections: tuple[str, ...] = ()  # in the order of their calls. One may make both `gate` and `up`.


def install(feed_forwards: Sequence[nn.Module]) -> None:
    for module in feed_forwards:
        if not hasattr(module, "experts"):
            override(module, "forward", _mlp_forward)
        for experts in module.modules():
            if hasattr(experts, internals.APPLY_GATE):
                override(experts, internals.APPLY_GATE, _experts_gate)


def _mlp_forward(mlp: nn.Module, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    inputs = [*args, *kwargs.values()]
    is_taken = len(inputs) == 1 and conditions.takes(*inputs, projected=True)
    if not (is_taken and conditions.is_class_forward(mlp, stock)) or (form := _form(mlp, _try_mlp)) is None:
        return stock(*args, **kwargs)
    *ups, down = (getattr(mlp, name) for name in form.projections)
    return down(_gated([up(*inputs) for up in ups], form))


def _experts_gate(experts: nn.Module, stock: Callable[..., Tensor], both: Tensor) -> Tensor:
    is_usual = conditions.takes(both) and getattr(stock, "__func__", None) is getattr(
        type(experts), internals.APPLY_GATE
    )
    return _gated([both], form) if is_usual and (form := _form(experts, _try_experts)) else stock(both)


def _gated(parts: Sequence[Tensor], form: _Form) -> Tensor:
    gate, up = _gate_and_up(parts, form.up_is_first)
    if conditions.takes(gate, up) and (gate.dtype, gate.shape) == (up.dtype, up.shape):
        return conditions.kernels().gated(gate, up, form.gelu)
    return _reference(gate, up, form.gelu)


def _reference(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    return (gelu(gate, approximate="tanh") if is_gelu else silu(gate)) * up


def _gate_and_up(parts: Sequence[Tensor], up_is_first: bool) -> Sequence[Tensor]:
    return (parts if len(parts) == 2 else parts[0].chunk(2, -1))[:: -1 if up_is_first else 1]


def _form(module: nn.Module, trial: Callable[[nn.Module], _Form | None]) -> _Form | None:
    """It is tried again when a part is replaced. An activation that a user has changed must be called."""
    kinds = [type(child) for child in module.children()]
    if vars(module).get("ringflash_gate", [None])[0] != kinds:
        try:
            with torch.no_grad(), torch.random.fork_rng([]):
                found = trial(module)
        except Exception:  # It needs more than projections and an activation.
            found = None
        vars(module)["ringflash_gate"] = kinds, found
    form = vars(module)["ringflash_gate"][1]
    activations = list(_activations(module).values())
    is_changed = any("forward" in vars(x) for x in activations) or Hooks(activations).user_has_any
    return None if is_changed else form


def _activations(module: nn.Module) -> dict[str, nn.Module]:
    return {name: x for name, x in module.named_children() if not hasattr(x, "in_features")}


def _stand_in(module: nn.Module, **projections: Callable[[Tensor], Tensor]) -> Any:
    """Its activations are called without their hooks. One with weights fails, since it has none here."""
    activations = {
        name: partial(type(x).forward, conditions.stand_in(x)) for name, x in _activations(module).items()
    }
    return conditions.stand_in(module, **activations, **projections)


def _try_mlp(mlp: nn.Module) -> _Form | None:
    calls: list[tuple[str, Tensor, Tensor]] = []

    def project(name: str, x: Tensor) -> Tensor:
        calls.append((name, x.clone(), conditions.numbers(2, 3, 32, seed=1 + len(calls))))
        return calls[-1][2].clone()

    names = [name for name, _ in mlp.named_children() if name not in _activations(mlp)]
    x = conditions.numbers(2, 3, 32)
    result = type(mlp).forward(_stand_in(mlp, **{name: partial(project, name) for name in names}), x.clone())
    *ups, (_, product_of_ups, down) = calls
    if (
        len(ups) not in (1, 2)
        or not torch.equal(result, down)
        or not all(torch.equal(x, up[1]) for up in ups)
    ):
        return None
    form = _matching([up[2] for up in ups], product_of_ups)
    return form and form._replace(projections=tuple(call[0] for call in calls))


def _try_experts(experts: nn.Module) -> _Form | None:
    both = conditions.numbers(6, 32)
    return _matching([both], getattr(type(experts), internals.APPLY_GATE)(_stand_in(experts), both.clone()))


def _matching(parts: Sequence[Tensor], result: Tensor) -> _Form | None:
    for is_gelu, up_is_first in product((False, True), repeat=2):
        gate, up = _gate_and_up(parts, up_is_first)
        if conditions.agree(result, _reference(gate, up, is_gelu), 1e-7):
            return _Form(is_gelu, up_is_first)
    return None
