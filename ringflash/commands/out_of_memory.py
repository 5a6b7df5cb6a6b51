"""Running out of memory, which torch and its libraries report in several ways."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def explaining_memory(
    advice: str | Callable[[BaseException], str], kinds: tuple[type[Exception], ...] = (RuntimeError,)
) -> Iterator[None]:
    """Turn running out of memory into a `MemoryError` with this advice, which may depend on the error.

    By default, a `MemoryError` from within keeps its own advice.
    """
    try:
        yield
    except kinds as error:
        if not is_out_of_memory(error):
            raise
        raise MemoryError(advice if isinstance(advice, str) else advice(error)) from None
