"""Liger's kernels, the peer of the benchmarks of whole steps."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch


def can_run() -> bool:
    return torch.cuda.is_available() and find_spec("liger_kernel") is not None


def knows(config: Any) -> bool:
    """Whether it has kernels for the model. If not, it would leave the model as it is, and say nothing."""
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    return config.model_type in MODEL_TYPE_TO_APPLY_LIGER_FN


@contextmanager
def applied(model: Any, **options: bool) -> Iterator[None]:
    """Liger also writes to the model's Python module. That is undone, or it would reach the next entrant."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    with patch.dict(vars(sys.modules[type(model).__module__])):
        _apply_liger_kernel_to_instance(model, **options)
        yield
