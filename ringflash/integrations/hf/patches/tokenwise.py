"""Leaner versions of the modules that treat each token by itself: norms and MLPs."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.modules import layers, override
from ringflash.memory.tiles import tiled


def feed_forwards(decoder: nn.Module) -> list[nn.Module]:
    """Each layer's MLP or, where it is a mixture, the experts without their router."""
    found = [getattr(layer, "mlp", None) for layer in layers(decoder)]
    if not found or None in found:
        raise ValueError(
            f"tiled_mlp=True needs a module called `mlp` in each layer, and {type(decoder).__name__} has "
            "none. Leave the option off."
        )
    return [getattr(mlp, "experts", mlp) for mlp in found]  # type: ignore[misc]


def norms(decoder: nn.Module) -> list[nn.Module]:
    return [module for module in decoder.modules() if type(module).__name__.endswith("RMSNorm")]


def fuse(norm: nn.Module) -> bool:
    """Use PyTorch's fused RMSNorm, which makes no float32 copies, if the module computes just that."""
    kind: Any = type(norm)
    if fusible := hasattr(norm, "variance_epsilon") and _is_plain_rms_norm(kind):
        override(norm, "forward", _fused_norm)
    return fusible


def tile(module: nn.Module) -> None:
    internals.gather_as_one(module)  # Ranks differ in their numbers of tiles.
    override(module, "forward", _tiled_forward)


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


def _tiled_forward(module: nn.Module, stock: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    if others:  # Experts get a row per token, with its choices and their weights.
        return tiled(stock, (x, *others), list(module.parameters()))
    rows = tiled(lambda tile: stock(tile[None])[0], [x.flatten(0, -2)], list(module.parameters()))
    return rows.view(x.shape)
