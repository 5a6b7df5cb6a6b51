"""Leaner versions of the modules that treat each token by itself: norms and MLPs."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.modules import by_name, is_overridden, layers, override, remove_overrides
from ringflash.memory.tiles import tiled


def feed_forwards(decoder: nn.Module) -> list[nn.Module]:
    """The layers' MLPs, and the modules that hold their experts."""
    found = [module for layer in layers(decoder) for module in _feed_forwards_in(layer, "")]
    if not found:
        raise ValueError(
            "tiled_mlp=True needs MLPs or experts that are modules of their own, and "
            f"{type(decoder).__name__} has none. Leave the option off."
        )
    return found


def _feed_forwards_in(module: nn.Module, name: str) -> Iterator[nn.Module]:
    if _has_experts(module):
        yield module
    elif (name == "mlp" or type(module).__name__.upper().endswith("MLP")) and not _has_router(module):
        yield module
        return
    for child_name, child in module.named_children():
        if child_name != "experts" or not _has_experts(module):
            yield from _feed_forwards_in(child, child_name)


def _has_experts(module: nn.Module) -> bool:
    """Experts in one module. Those in a list are found as MLPs."""
    return hasattr(module, "experts") and not isinstance(module.experts, nn.ModuleList)


def _has_router(module: nn.Module) -> bool:
    parts = (f"{name} {type(x).__name__}".lower() for name, x in module.named_modules() if name)
    return any("router" in part or "experts" in part for part in parts)


def norms(decoder: nn.Module) -> list[nn.Module]:
    return [module for module in decoder.modules() if type(module).__name__.endswith("RMSNorm")]


def fuse(norm: nn.Module) -> bool:
    """Use PyTorch's fused RMSNorm, which makes no float32 copies, if the module computes just that."""
    kind: Any = type(norm)
    if fusible := hasattr(norm, "variance_epsilon") and _is_plain_rms_norm(kind):
        override(norm, "forward", _fused_norm)
    return fusible


def tile(decoder: nn.Module, modules: list[nn.Module]) -> None:
    for module in modules:
        internals.gather_as_one(module)  # Ranks differ in their numbers of tiles.
        if not _has_experts(module):
            override(module, "forward", _tiled_forward)
    if holders := [module for module in modules if _has_experts(module)]:
        vars(decoder)["ringflash_holders_of_experts"] = holders
        override(decoder, "forward", _with_tiled_experts)


@cache
def _is_plain_rms_norm(kind: Any) -> bool:
    stand_in = nn.Module()
    weight = torch.linspace(-1, 2, 8, dtype=torch.float32, device="cpu")
    vars(stand_in).update(weight=weight, variance_epsilon=0.5)
    x = torch.outer(weight, weight.flip(0))
    try:
        return torch.allclose(
            kind.forward(stand_in, x), nn.functional.rms_norm(x, (8,), weight, 0.5), atol=1e-6
        )
    except (AttributeError, TypeError):  # It needs more than a weight and an epsilon.
        return False


def _fused_norm(norm: Any, stock: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    weight = norm.weight
    if getattr(stock, "__func__", None) is not type(norm).forward:  # Another kernel, or a user's wrapper.
        return stock(x, *args, **kwargs)
    if args or kwargs or (x.dtype, x.device, x.shape[-1:]) != (weight.dtype, weight.device, weight.shape):
        return stock(x, *args, **kwargs)
    return nn.functional.rms_norm(x, weight.shape, weight, norm.variance_epsilon).to(x.dtype)


def _with_tiled_experts(decoder: nn.Module, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Tile the experts, without their router. PEFT may wrap them at any time, and must run in each tile."""
    for holder in vars(decoder)["ringflash_holders_of_experts"]:
        if not is_overridden(holder.experts, "forward"):
            remove_overrides(holder.experts)
            override(holder.experts, "forward", _tiled_experts)
    return stock(*args, **kwargs)


def _tiled_experts(experts: Any, stock: Callable[..., Tensor], x: Tensor, *choices: Tensor) -> Tensor:
    if choices and x.ndim == 3:  # DBRX's rows keep their batch dimension.
        rows = _tiled_experts(experts, lambda tile, *c: stock(tile[None], *c)[0], x.flatten(0, 1), *choices)
        return rows.view_as(x)
    if choices:  # Most experts get a row per token, with its choices and their weights.
        return tiled(stock, (x, *choices), list(experts.parameters()))
    # Llama 4's get every token once for each expert, one expert after the other.
    count = next(part.num_experts for part in experts.modules() if type(part).__name__.endswith("Experts"))

    def on_tile(tile: Tensor) -> Tensor:
        return stock(tile.transpose(0, 1).flatten(0, 1)).unflatten(0, (count, -1)).transpose(0, 1)

    by_token = x.unflatten(0, (count, -1)).transpose(0, 1)
    return tiled(on_tile, [by_token], list(experts.parameters())).transpose(0, 1).flatten(0, 1)


def _tiled_forward(module: nn.Module, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Every tensor has a row per token, as a gated norm's gate has. The other arguments pass as they are."""
    arguments = by_name(stock, args, kwargs)
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    # `on_tile` lives until backward. If it held the tensors, checkpointing could not free them.
    names, others = list(tensors), {name: x for name, x in arguments.items() if name not in tensors}

    def on_tile(*tiles: Tensor) -> Tensor:
        return stock(**others, **{name: tile[None] for name, tile in zip(names, tiles, strict=True)})[0]

    rows = tiled(on_tile, [x.flatten(0, -2) for x in tensors.values()], list(module.parameters()))
    return rows.view(*next(iter(tensors.values())).shape[:-1], -1)
