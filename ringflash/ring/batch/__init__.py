"""From a collator's batch to one packed row, and to this rank's shard of it."""

from ringflash.ring.batch.packing import IGNORED

__all__ = ["IGNORED"]
