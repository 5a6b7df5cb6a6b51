"""The package's extras, which bring the frameworks that it integrates with."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def from_extra(name: str) -> Iterator[None]:
    """Add the remedy to the error of an import that needs this extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        error.add_note(f'This needs: pip install "ringflash[{name}]"')
        raise
