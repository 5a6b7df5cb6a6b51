"""Refusing data that a run would read twice, or would both train and evaluate on."""

import hashlib
from collections.abc import Iterator
from typing import Any

from ringflash.commands.data import reading
from ringflash.commands.data.files import formats
from ringflash.commands.data.files.sources import File
from ringflash.commands.data.report import Part

_SMALL_FILE_BYTES = 1 << 16


def refuse(parts: list[Part], held_out: float) -> None:
    """Data that is read twice cannot be held out. A mixture that holds nothing out may repeat it."""
    seen: dict[Any, tuple[Part, str]] = {}
    sizes = {file.path.stat().st_size for file in _texts_to_compare(parts[-1])}
    for part in parts:
        for key, name in _contents(part, sizes):
            if key not in seen:
                seen[key] = part, name
                continue
            other, first = seen[key]
            if part.share is None and other is not part:
                copy = "" if first == name else f", as {first}"
                raise ValueError(
                    f"{name} is in --eval-data, and is also trained on{copy}. Leave it out of --data, or out "
                    "of its folder with --exclude, or use --held-out instead."
                )
            if held_out or other is part:
                raise reading.read_twice(first, name)


def _texts_to_compare(part: Part) -> Iterator[File]:
    """The text files of `--eval-data`. Folders may share a licence or another small file without harm."""
    files = (file for source in part.sources for file in source.files) if part.share is None else ()
    for file in files:
        is_local_text = file.format == formats.PROSE and not file.repository
        if is_local_text and (not file.name or file.path.stat().st_size > _SMALL_FILE_BYTES):
            yield file


def _contents(part: Part, sizes: set[int]) -> Iterator[tuple[Any, str]]:
    """Yields keys for the part's content, each with a file's name. Files of these `sizes` are hashed."""
    for source in part.sources:
        files = {file.identity(): file for file in source.files}  # Debian's Python links to its own files.
        for identity, file in files.items():
            yield (identity, source.request.column), str(file)
            if sizes and not file.repository and file.path.stat().st_size in sizes:
                with open(file.path, "rb") as content:
                    yield hashlib.file_digest(content, "sha256").digest(), str(file)
    if part.corpus.tally:
        yield from part.corpus.tally.starts.items()
