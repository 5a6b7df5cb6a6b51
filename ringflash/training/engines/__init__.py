"""DeepSpeed, FSDP2 and DDP behind one interface, `base.Engine`."""

from typing import Any

from torch import nn

from ringflash.ring import Ring
from ringflash.training.engines import zero_config
from ringflash.training.engines.base import Engine
from ringflash.training.settings import Settings


def shards_weights(name: str, zero_file: dict[str, Any]) -> bool:
    """Whether the engine takes a model of which each rank holds only its own rows: see `own_rows.py`."""
    return name == "fsdp" or zero_config.stage(zero_file) == 3


def create(name: str, model: nn.Module, settings: Settings, ring: Ring, zero_file: dict[str, Any]) -> Engine:
    """Only the engine that runs is imported."""
    if name == "deepspeed":
        from ringflash.training.engines.zero import Zero, Zero3

        return (Zero3 if shards_weights(name, zero_file) else Zero)(model, settings, ring, zero_file)
    from ringflash.training.engines.native import Ddp, Fsdp

    return (Fsdp if name == "fsdp" else Ddp)(model, settings, ring.device)
