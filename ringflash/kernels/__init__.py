"""Attention of one block of queries over one KV block, on four back ends."""

from ringflash.kernels.choice import choose_backend, refusal
from ringflash.kernels.contract import BACKENDS

__all__ = ["BACKENDS", "choose_backend", "refusal"]
