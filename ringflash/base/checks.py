"""Checks on plain values that users pass."""

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any

from torch import Tensor

DEFAULT_TOLERANCE = 0.02


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """Check `value` and return it as an int. Any kind of integer is taken, but not a bool."""
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = value if isinstance(value, int) else operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


def real_number(name: str, value: Any) -> float:
    """Check that `value` is a finite number, and return it as a float."""
    if isinstance(value, bool) or not isinstance(value, float | int | numbers.Real):
        raise TypeError(f"{name} must be a Python number, not {value!r}.")
    if not -math.inf < float(value) < math.inf:
        raise ValueError(f"{name} must be finite, not {value}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def python_scalar(value: Any) -> Any:
    """Unwrap a one-element tensor or NumPy value. Anything else, and a trainable tensor, is unchanged."""
    holds_one = hasattr(value, "item") and math.prod(value.shape) == 1
    return value.item() if holds_one and not getattr(value, "requires_grad", False) else value


def as_pair(value: Any) -> tuple[Any, Any] | None:
    """The two items of any indexable pair, such as a tuple, a tensor or an array; or else None."""
    is_sized = hasattr(value, "__getitem__") and hasattr(value, "__len__") and getattr(value, "ndim", 1) == 1
    if not is_sized or isinstance(value, str | bytes | Mapping) or len(value) != 2:
        return None
    return python_scalar(value[0]), python_scalar(value[1])


def instance_of(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}.")
    return value


def checked_softcap(softcap: float | None) -> float | None:
    if softcap is not None and real_number("softcap", softcap) <= 0:
        raise ValueError(f"softcap must be positive, not {softcap}. For no cap, pass None.")
    return None if softcap is None else float(softcap)


def check_shape(name: str, x: Any, *shape: str | int) -> None:
    """Raise unless `x` is a tensor of this shape. A word in `shape` stands for any size."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}.")
    if x.ndim != len(shape) or any(isinstance(n, int) and x.shape[i] != n for i, n in enumerate(shape)):
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but must be ({', '.join(map(str, shape))}).")


def checked_tolerance(sampled_backward: bool | float) -> float:
    """The tolerance that `sampled_backward` stands for, or 0 for an exact backward pass."""
    if isinstance(sampled_backward, bool):
        return DEFAULT_TOLERANCE if sampled_backward else 0.0
    if not 0 <= real_number("sampled_backward", sampled_backward) < 1:
        raise ValueError(
            f"sampled_backward is {sampled_backward}, but must be True, False or a relative error that is at "
            f"least 0 and less than 1, such as {DEFAULT_TOLERANCE}."
        )
    return float(sampled_backward)


def error_summary(error: Exception) -> str:
    """Another library's error in one line. A compiler's last line is the one that names the cause."""
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"
