"""Transformers' Trainer on rings: `RingTrainer`, and the mixin that TRL's trainers share with it."""

from ringflash.integrations.hf.trainer.ring_trainer import RingTrainer

__all__ = ["RingTrainer"]
