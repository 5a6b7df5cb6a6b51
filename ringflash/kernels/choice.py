"""Choosing the back end that runs a call."""

import functools
import importlib
import warnings
from typing import cast

import torch
from torch import Tensor

from ringflash.base.checks import error_summary
from ringflash.kernels import tuning
from ringflash.kernels.contract import BACKENDS, AttentionParams, Backend
from ringflash.kernels.trial import Trial

RUN_ON_HOPPER = ("3.6.0", "3.7.1", "3.9.0")  # the Triton versions under which `hopper` has passed its tests
_PLAIN = AttentionParams(scale=1.0)


def checked_backend(backend: str | None, names: tuple[str, ...] = BACKENDS) -> str | None:
    if backend is not None and backend not in names:
        raise ValueError(f"backend must be None or one of {', '.join(names)}, not {backend!r}.")
    return backend


def is_fp8(precision: str | None) -> bool:
    if precision not in (None, "fp8"):
        raise ValueError(f"precision must be None or 'fp8', not {precision!r}.")
    return precision == "fp8"


def choose_backend(
    q: Tensor, v: Tensor, name: str | None = None, params: AttentionParams = _PLAIN
) -> Backend:
    """The back end called `name`, or the fastest that takes these inputs and options."""
    if params.fp8:
        _check_fp8(q, v, name)
    if name is None:
        return _load(_fastest(q, v, params) if q.is_cuda else "eager")
    if (reason := refusal(name, q, v, params=params)) is not None:
        raise ValueError(f"The {name} back end cannot run this call: {reason}.")
    return _load(name)


def refusal(
    name: str, q: Tensor, v: Tensor, chosen: bool = True, params: AttentionParams = _PLAIN
) -> str | None:
    """Why this back end cannot take these inputs and options, or None.

    Unless the user has `chosen` it by name, this also warns once if the back end is broken, or if it is
    `cudnn` on a GPU that has nothing else as fast.
    """
    fault = _import_fault(name)
    reason = fault or _load(name).refusal(q, v, params)
    if reason is None and _needs_trial(name):
        reason = fault = _trial_fault(name, Trial.like(q, v, params))
    if reason is not None and not chosen and (fault or _is_only_fast_one(name, q.device)):
        warn_once(f"ringflash does without its {name} back end, and is slower: {reason}.")
    return reason


def explain(
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    group: int,  # query heads for each KV head
    name: str | None = None,
    fp8: bool = False,
) -> str:
    """Name the back end for these inputs, and say why. Raises if `name` asks for one that cannot run."""
    q, v = (torch.zeros(1, 1, heads, head_size, dtype=dtype, device=device) for heads in (group, 1))
    chosen = choose_backend(q, v, name, _PLAIN._replace(fp8=fp8)).NAME
    if name is not None or fp8:
        return f"the {chosen} back end{' in FP8' if fp8 else ''}, as asked"
    if device.type != "cuda":
        return f"the {chosen} back end, since there is no GPU"
    passed_over = [
        f" (not {faster}: {refusal(faster, q, v)})" for faster in BACKENDS[: BACKENDS.index(chosen)]
    ]
    return f"the {chosen} back end{''.join(passed_over)}"


def warn_of_eager(reason: str) -> None:
    """Warn once that a GPU call runs in plain PyTorch, unless `refusal` has warned of a failed import."""
    if _import_fault("portable") is None:
        warn_once(
            f"ringflash runs this call in plain PyTorch, which is many times slower, since its portable back "
            f"end cannot: {reason}. To choose that and silence this, pass backend='eager'."
        )


def _fastest(q: Tensor, v: Tensor, params: AttentionParams) -> str:
    # A lone key's dV is a plain sum of dO. `portable` adds that in PyTorch's order, and `hopper` in reverse.
    is_lone_key = v.shape[1] == 1 < q.shape[1] and not params.fp8
    for name in (*(["portable"] if is_lone_key else _tuned(q, v, params.fp8)), *BACKENDS[:-1]):
        if (reason := refusal(name, q, v, False, params)) is None:
            return name
    warn_of_eager(str(reason))
    return "eager"


def _tuned(q: Tensor, v: Tensor, fp8: bool) -> tuple[str, ...]:
    name = None if fp8 else tuning.choice(tuning.backend_key(q, v), q.device)
    return () if name is None else (name,)


def _check_fp8(q: Tensor, v: Tensor, name: str | None) -> None:
    reason = refusal("hopper", q, v) if name in (None, "hopper") else f"backend is {name!r}"
    dim = max(q.shape[3], v.shape[3])
    if reason is None and dim > 256:
        reason = f"in FP8 it takes head sizes up to 256, not {dim}"
    if reason is not None:
        raise ValueError(f"precision='fp8' needs the hopper back end, but {reason}. Leave precision out.")


@functools.cache
def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"ringflash.kernels.{name}"))


@functools.cache
def _import_fault(name: str) -> str | None:
    try:
        _load(name)
    except Exception as error:  # Gluon is experimental: a new Triton may break it in any way
        return f"it cannot be imported ({error_summary(error)})"
    return None


@functools.cache
def _trial_fault(name: str, trial: Trial) -> str | None:
    """Run the trial on this back end and on `portable`, and say what is wrong if they disagree."""
    want = trial.results(_load("portable"))
    try:
        got = trial.results(_load(name))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it fails on a small input ({error_summary(error)})"
    agree = all((a - b).norm() <= 0.02 * b.norm() for a, b in zip(got, want, strict=True))
    return None if agree else "its results are wrong on a small input"


def _is_only_fast_one(name: str, device: torch.device) -> bool:
    return name == "cudnn" and importlib.import_module("ringflash.kernels.cudnn.library").is_blackwell(device)


@functools.cache
def _needs_trial(name: str) -> bool:
    """We have not run `cudnn`'s kernels for Blackwell, nor `hopper` under every Triton."""
    if name == "hopper":
        return importlib.import_module("triton").__version__ not in RUN_ON_HOPPER
    return name == "cudnn"


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
