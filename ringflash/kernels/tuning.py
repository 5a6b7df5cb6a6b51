"""The results of `ringflash tune`: one file for each kind of GPU and version of Triton."""

import functools
import importlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ringflash.base import textfiles
from ringflash.kernels.contract import BACKENDS

FORMAT = 1
SIZES, WARPS, STAGES, RESIDENTS = (16, 32, 64, 128, 256), (1, 2, 4, 8), (1, 2, 3, 4, 5), range(1, 9)

Setting = str | tuple[int, ...]  # a back end's name, or the fields of a kernel's `Tiles`

# The values that a setting may take, by the first word of its key.
_ALLOWED: dict[str, Any] = {
    **dict.fromkeys(["forward", "dq", "dkdv"], (SIZES[:-1], SIZES[:-1], WARPS, STAGES)),
    "decode": (SIZES, WARPS, STAGES, RESIDENTS),
    "backend": BACKENDS,
}
_on_trial: dict[str, Setting] = {}


def choice(key: str, device: torch.device) -> Any:
    """The setting that tuning chose for this key, or None."""
    return _on_trial.get(key) or _stored(device).get(key)


def backend_key(q: Tensor, v: Tensor) -> str:
    """Calls count as one shape if their lengths round up to the same power of two."""
    return f"backend {q.dtype} {q.shape[3]} {v.shape[3]} {1 << (q.shape[1] - 1).bit_length()}"


@contextmanager
def trying(choices: Mapping[str, Setting]) -> Iterator[None]:
    """Use these choices instead of the stored ones, inside the block."""
    before = dict(_on_trial)
    _on_trial.update(choices)
    try:
        yield
    finally:
        _on_trial.clear()
        _on_trial.update(before)


def store(choices: Mapping[str, Setting], device: torch.device) -> None:
    """Add to the device's file. The file is replaced atomically, since other processes may read it."""
    file = path(device)
    file.parent.mkdir(parents=True, exist_ok=True)
    _stored.cache_clear()
    draft = file.with_suffix(f".{os.getpid()}.partial")
    draft.write_text(json.dumps({"format": FORMAT, "choices": {**_stored(device), **choices}}) + "\n")
    draft.replace(file)
    _stored.cache_clear()


def path(device: torch.device) -> Path:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    name = re.sub(r"[^\w.]+", "-", f"{gpu} triton {importlib.import_module('triton').__version__}")
    return textfiles.cache_folder("tuning") / f"{name}.json"


@functools.cache
def _stored(device: torch.device) -> dict[str, Setting]:
    try:
        return _read(path(device))
    except (FileNotFoundError, ImportError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        warnings.warn(
            f"Ignoring a tuning file, {path(device)}: {error}. Run `ringflash tune` again.",
            RuntimeWarning,
            stacklevel=2,
        )
        return {}


def _read(file: Path) -> dict[str, Setting]:
    record = json.loads(file.read_bytes(), object_pairs_hook=textfiles.unique_keys)
    if (
        not isinstance(record, dict)
        or record.get("format") != FORMAT
        or not isinstance(record.get("choices"), dict)
    ):
        raise ValueError(f"it is not in format {FORMAT}")
    for key, value in record["choices"].items():
        if not _is_allowed(key.partition(" ")[0], value):
            raise ValueError(f"it has {value!r:.40} for {key!r:.60}")
    return {
        key: value if isinstance(value, str) else tuple(value) for key, value in record["choices"].items()
    }


def _is_allowed(kind: str, value: Any) -> bool:
    allowed = _ALLOWED.get(kind, ())
    if kind == "backend":
        return value in allowed
    fields = value if isinstance(value, list) and len(value) == len(allowed) else []
    return bool(fields) and all(
        type(n) is int and n in among for n, among in zip(fields, allowed, strict=True)
    )
