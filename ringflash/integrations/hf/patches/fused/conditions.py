"""When a kernel may stand in for stock code, and what is needed to try that code out."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ringflash.kernels.choice import refusal

Verdict = TypeVar("Verdict")


def takes(*tensors: Any, projected: bool = False) -> bool:
    """Whether a kernel takes these tensors. If they are `projected` first, it gets autocast's dtype.

    It takes none in float32, and none under torch.compile, which fuses the stock code by itself.
    """
    if torch.compiler.is_compiling() or any(type(x) not in (Tensor, nn.Parameter) for x in tensors):
        return False
    device, dtype = tensors[0].device, matmul_dtype(tensors[0]) if projected else tensors[0].dtype
    return all(x.device == device for x in tensors) and has_kernels(device, dtype)


def matmul_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    is_cast = kind != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else x.dtype


@functools.cache
def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return False
    like = torch.empty(0, 0, 0, 64, dtype=dtype, device=device)
    return refusal("portable", like, like) is None


@functools.cache
def kernels() -> ModuleType:
    return importlib.import_module("ringflash.kernels.tokenwise")  # It needs Triton.


def tried(trial: Callable[..., Verdict], *arguments: Any) -> Verdict | None:
    """The trial's verdict, or None if the stock code needs more than its stand-in has."""
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            return trial(*arguments)
    except Exception:
        return None


def stand_in(module: nn.Module, **attributes: Any) -> Any:
    """A copy of the module for a trial, with `attributes` in place of its weights and its children."""
    kind: type = type_before_parametrizations(module)  # PEFT adapts experts by a parametrization.
    other: Any = object.__new__(kind)
    vars(other).update(vars(module), _parameters={}, _buffers={}, _modules={}, training=True, **attributes)
    return other


def numbers(*shape: int, seed: int = 0) -> Tensor:
    """Random numbers of both signs, from 1e-2 to 1e4 in size, so that a clamp shows."""
    uniform = torch.rand(2, *shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return (uniform[0] - 0.5).sign() * 10 ** (6 * uniform[1].double() - 2)


def settings_of(module: nn.Module) -> list[float]:
    """The module's positive numbers. A trial looks among them for a limit or a size, whatever its name."""
    return sorted({x for x in vars(module).values() if type(x) in (int, float) and x > 0})


def agree(got: Any, want: Tensor, tolerance: float) -> bool:
    is_alike = isinstance(got, Tensor) and got.shape == want.shape
    return is_alike and torch.allclose(got.double(), want, rtol=tolerance, atol=tolerance / 100)
