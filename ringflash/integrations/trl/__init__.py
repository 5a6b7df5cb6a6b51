"""TRL's trainers on rings: see docs/trl.md."""

from trl import DPOConfig, RewardConfig, SFTConfig

from ringflash.integrations.trl.grpo import GRPOConfig, GRPOTrainer
from ringflash.integrations.trl.internals import check_interface
from ringflash.integrations.trl.trainers import DPOTrainer, RewardTrainer, SFTTrainer

check_interface()

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
]
