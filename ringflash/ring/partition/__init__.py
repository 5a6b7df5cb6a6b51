"""Which rank holds which tokens. This is host code, and gives the same result on every rank."""

from ringflash.ring.partition.partition import Partition
from ringflash.ring.partition.strategies import STRATEGIES, partition_tokens

__all__ = ["STRATEGIES", "Partition", "partition_tokens"]
