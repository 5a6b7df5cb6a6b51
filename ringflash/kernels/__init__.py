"""Attention of one block of queries over one KV block, on three back ends."""

from ringflash.kernels.choice import BACKENDS, choose_backend, refusal

__all__ = ["BACKENDS", "choose_backend", "refusal"]
