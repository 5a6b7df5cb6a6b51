"""Choosing the back end that runs a recurrent layer."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor, nn

from ringflash.kernels.choice import checked_backend, warn_once
from ringflash.kernels.gating import GatedNorm
from ringflash.kernels.recurrent import eager
from ringflash.kernels.recurrent.contract import RecurrentBackend

BACKENDS = ("fla", "eager")  # fastest first


def choose_backend(x: Tensor, name: str | None, key_dim: int | None = None) -> RecurrentBackend:
    """The back end called `name`, or the fastest that takes `x`. A convolution has no `key_dim`."""
    checked_backend(name, BACKENDS)
    if name == "eager" or not x.numel() or (name is None and not x.is_cuda):
        return eager
    fla = _load_fla() if x.is_cuda else f"it needs a GPU, and the tensors are on {x.device}"
    reason = fla if isinstance(fla, str) else None if key_dim is None else fla.scan_refusal(x, key_dim)
    if reason is None:
        return cast(RecurrentBackend, fla)
    if name == "fla":
        raise ValueError(f"The fla back end cannot run this call: {reason}.")
    warn_once(f"Recurrent layers run in plain PyTorch, which is much slower than fla's kernels: {reason}.")
    return eager


def gated_norm_kernel(x: Tensor, form: GatedNorm) -> Callable[..., Tensor] | None:
    """fla's `gated_norm`, if it is installed and takes `x`."""
    fla: Any = _load_fla() if x.is_cuda and x.numel() else "it needs tokens on a GPU"
    return None if isinstance(fla, str) or not fla.takes_gated_norm(x, form) else fla.gated_norm


@functools.cache
def _load_fla() -> RecurrentBackend | str:
    """Import the fla back end, or return the reason why that fails."""
    # DeepSpeed's zero.Init leaves this hook on nn.Module, where it hides Generic's, which fla's modules need.
    if inspect.isbuiltin(vars(nn.Module).get("__init_subclass__")):
        delattr(nn.Module, "__init_subclass__")
    try:
        return cast(RecurrentBackend, importlib.import_module("ringflash.kernels.recurrent.fla"))
    except ImportError as error:
        return f"fla cannot be imported ({error}). Install ringflash's `hybrid` extra"
