"""A few new queries against a cache of keys and values."""

from ringflash.kernels.decode.arguments import Cache, Rotary
from ringflash.kernels.decode.call import decode

__all__ = ["Cache", "Rotary", "decode"]
