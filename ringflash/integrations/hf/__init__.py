"""Transformers models on ringflash.

docs/transformers.md shows how to use it, and docs/architecture.md the order in which to read it.
"""

from typing import Any

from ringflash.base.extras import from_extra

with from_extra("hf"):
    from ringflash.integrations.hf.enabling import enable
    from ringflash.integrations.hf.parts import layers
    from ringflash.integrations.hf.scoring import log_probs
    from ringflash.integrations.hf.verifying import verify

__all__ = ["RingTrainer", "enable", "layers", "log_probs", "verify"]


def __getattr__(name: str) -> Any:
    if name == "RingTrainer":  # Importing Trainer takes seconds, and needs Accelerate.
        from ringflash.integrations.hf.trainer import RingTrainer

        return RingTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
