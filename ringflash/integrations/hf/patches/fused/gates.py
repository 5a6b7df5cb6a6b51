"""Gated MLPs, down(activation(gate(x)) * up(x)), and the same step between the experts' two matmuls."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu
from torch.utils.module_tracker import ModuleTracker

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.modules import override
from ringflash.integrations.hf.patches.fused import conditions
from ringflash.integrations.hf.patches.fused.mlp import Form, gated_mlp
from ringflash.integrations.hf.patches.head.hooks import Hooks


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
    *ups, down = projections = [getattr(mlp, name) for name in form.projections]
    if torch.is_grad_enabled() and _as_in_forward(mlp, _are_plain(projections, inputs[0])):
        return gated_mlp(inputs[0], [x.weight for x in projections], form)
    return down(_gated([up(*inputs) for up in ups], form))


def _are_plain(projections: Sequence[Any], x: Tensor) -> bool:
    """Whether a call of each is one matmul with its weight, and no adapter, hook, cast or gather."""
    if any(type(p) is not nn.Linear or "forward" in vars(p) or p.bias is not None for p in projections):
        return False
    weights, kind = [p.weight for p in projections], x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    return (
        conditions.takes(x, *weights)
        and all(y.dtype == dtype and not internals.is_sharded(y) for y in (x, *weights))
        and len({y.shape for y in weights[:-1]}) == 1
        and not Hooks(projections).has_any
    )


def _as_in_forward(mlp: nn.Module, is_plain: bool) -> bool:
    """A checkpoint must recompute the tensors that forward saved, even if a hook has been removed since."""
    if not ModuleTracker().is_bw:
        vars(mlp)["ringflash_was_plain"] = is_plain
    return is_plain and vars(mlp).get("ringflash_was_plain", True)


def _experts_gate(experts: nn.Module, stock: Callable[..., Tensor], both: Tensor) -> Tensor:
    is_usual = conditions.takes(both) and getattr(stock, "__func__", None) is getattr(
        type(experts), internals.APPLY_GATE
    )
    return _gated([both], form) if is_usual and (form := _form(experts, _try_experts)) else stock(both)


def _gated(parts: Sequence[Tensor], form: Form) -> Tensor:
    gate, up = form.gate_and_up(parts)
    if conditions.takes(gate, up) and (gate.dtype, gate.shape) == (up.dtype, up.shape):
        return conditions.kernels().gated(gate, up, form.gelu)
    return _reference(gate, up, form.gelu)


def _reference(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    return (gelu(gate, approximate="tanh") if is_gelu else silu(gate)) * up


def _form(module: nn.Module, trial: Callable[[nn.Module], Form | None]) -> Form | None:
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


def _try_mlp(mlp: nn.Module) -> Form | None:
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
