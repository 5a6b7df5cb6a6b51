"""Giving freed host memory back to the system."""

import ctypes


def trim() -> None:
    """glibc keeps the pages of freed tensors of under 32 MiB, which can add up to most of a model."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
