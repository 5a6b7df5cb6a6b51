"""Exact attention for training at 32K to 1M tokens."""

from ringflash.functional import attention, merge
from ringflash.spans import Spans

__all__ = ["Spans", "attention", "merge"]
