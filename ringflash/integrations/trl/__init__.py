"""TRL's trainers on rings: see docs/trl.md. Every other name that TRL has is TRL's own here."""

import importlib
import importlib.util
from typing import Any

from ringflash.base.extras import from_extra

with from_extra("trl"):
    import trl
    from trl import DistillationConfig, DPOConfig, KTOConfig, RewardConfig, SFTConfig

    from ringflash.integrations.trl.distillation import DistillationTrainer
    from ringflash.integrations.trl.grpo import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
    from ringflash.integrations.trl.internals import check_interface
    from ringflash.integrations.trl.trainers import DPOTrainer, KTOTrainer, RewardTrainer, SFTTrainer

check_interface()

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
]


def __getattr__(name: str) -> Any:
    if name.endswith("Trainer") and name in trl.__all__:
        trainers = ", ".join(ours for ours in __all__ if ours.endswith("Trainer"))
        raise ImportError(
            f"TRL's {name} would be wrong on a ring, since it gives each rank a batch of its own. Use one of "
            f"{trainers}, or import {name} from trl and train without a ring."
        )
    if name in trl.__all__:
        return getattr(trl, name)
    if not name.startswith("_") and importlib.util.find_spec(f"trl.{name}"):
        return importlib.import_module(f"trl.{name}")
    raise AttributeError(f"Neither {__name__} nor trl has {name}.")
