"""Attention over a ring of ranks: layouts, plans, transfers and schedules."""

from ringflash.ring.errors import RingFaultError, RingMismatchError
from ringflash.ring.layout import Layout
from ringflash.ring.ring import Ring

__all__ = ["Layout", "Ring", "RingFaultError", "RingMismatchError"]
