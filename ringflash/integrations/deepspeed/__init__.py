"""DeepSpeed on rings. It sees plain data parallelism over all ranks: see docs/deepspeed.md."""

from ringflash.base.extras import from_extra

with from_extra("train"):
    from ringflash.integrations.deepspeed.config import read_config, ring_from
    from ringflash.integrations.deepspeed.engine import initialize

__all__ = ["initialize", "read_config", "ring_from"]
