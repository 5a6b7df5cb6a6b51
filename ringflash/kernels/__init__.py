"""One block of queries against one block of keys, on three back ends."""

from ringflash.kernels.choice import BACKENDS, choose_backend, refusal

__all__ = ["BACKENDS", "choose_backend", "refusal"]
