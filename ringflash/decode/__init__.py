"""A few new queries against a cache of keys and values."""

from ringflash.decode.arguments import Cache, Rotary
from ringflash.decode.call import decode

__all__ = ["Cache", "Rotary", "decode"]
