"""Transformers models on ringflash: see docs/transformers.md."""

from typing import Any

from ringflash.integrations.hf.enabling import enable
from ringflash.integrations.hf.modules import layers
from ringflash.integrations.hf.patches.head.scoring import log_probs
from ringflash.integrations.hf.verifying import verify

__all__ = ["RingTrainer", "enable", "layers", "log_probs", "verify"]


def __getattr__(name: str) -> Any:
    if name == "RingTrainer":  # Importing Trainer takes seconds, and needs Accelerate.
        from ringflash.integrations.hf.trainer import RingTrainer

        return RingTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
