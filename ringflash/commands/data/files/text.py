"""Readers for prose and JSON.

The readers of `datasets` would guess types (the text "007" becomes 7) and hold a whole JSON list in memory,
and they name no line. So the standard library parses these.
"""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from ringflash.base import textfiles
from ringflash.commands.data.documents import BadRecordError
from ringflash.commands.data.records.fields import MAX_RECORD_CHARACTERS

# A row's place in its file, such as "line 3", and the row or the reason why it could not be parsed.
Rows = Iterator[tuple[str, Any]]

BLOCK_CHARACTERS = 1 << 23  # About two million tokens: longer than any context.

_READ_CHARACTERS = 1 << 20
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


def prose(path: Path, encoding: str | None) -> Iterator[str]:
    """Yields the file's text in blocks that end with a line."""
    with textfiles.open_text(path, encoding) as file:
        while block := file.read(BLOCK_CHARACTERS) + file.readline(BLOCK_CHARACTERS):
            if "\0" in block:
                raise ValueError(f"{path} is not text: it holds a zero byte. Unpack it, or leave it out.")
            yield block


def joined(files: Iterable[tuple[str, Iterator[str]]]) -> Iterator[str]:
    """Joins files, each after a line with its name and before an empty line. Yields the text in blocks."""
    whole = io.StringIO()
    for piece in (piece for name, blocks in files for piece in _with_name(name, blocks)):
        if whole.tell() >= BLOCK_CHARACTERS:
            yield whole.getvalue()
            whole = io.StringIO()
        whole.write(piece)
    yield whole.getvalue()


def _with_name(name: str, blocks: Iterator[str]) -> Iterator[str]:
    piece = f"{os.fsencode(name).decode(errors='backslashreplace')}\n{next(blocks, '')}"
    for following in blocks:
        yield piece
        piece = following
    yield piece.removesuffix("\n") + "\n\n"


def json_records(path: Path, encoding: str | None) -> Rows:
    """Whatever its suffix, the file may hold JSON Lines, one list of records, or indented records."""
    with textfiles.open_text(path, encoding) as file:
        start = file.read(_READ_CHARACTERS)
        if re.match(r"\s*(\[|\{\s*\n)", start):
            yield from _json_values(path, start.lstrip(), file)
            return
    for number, line in textfiles.json_lines(path, MAX_RECORD_CHARACTERS, encoding):
        try:
            row = textfiles.parse_json(line, "the record")
        except ValueError as error:
            row = BadRecordError(str(error).removeprefix("the record: "))
        yield f"line {number}", row


def _json_values(path: Path, pending: str, file: TextIO) -> Rows:
    """Parses one record at a time, so that a list of any length fits in memory."""
    decoder = json.JSONDecoder(object_pairs_hook=textfiles.unique_keys)
    in_list = pending.startswith("[")
    start = int(in_list)
    for number in count(1):
        where = f"{path}, record {number}"
        while True:
            start = _BETWEEN_RECORDS.match(pending, start).end()  # type: ignore[union-attr]
            try:
                row, end = decoder.raw_decode(pending, start)
                break
            except json.JSONDecodeError as error:
                pending, start, fault = pending[start:], 0, error.msg
            except RecursionError:
                raise ValueError(f"{where}: {textfiles.TOO_DEEP}") from None
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
            if len(pending) > MAX_RECORD_CHARACTERS:
                raise ValueError(
                    f"{where}: not valid JSON ({fault}), or past the limit of "
                    f"{MAX_RECORD_CHARACTERS:,} characters."
                )
            if not (more := file.read(max(_READ_CHARACTERS, len(pending)))):
                if pending.rstrip() != ("]" if in_list else ""):
                    raise ValueError(f"{where}: not valid JSON ({fault}). Is the file whole?")
                return
            pending += more
        textfiles.check_nesting(pending[start:end], where)
        start = end
        yield f"record {number}", row
