"""Text files as people save them: any Unicode encoding, any line ending, gzip, and mistyped keys."""

import codecs
import difflib
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, count
from pathlib import Path
from typing import Any, TextIO

MAX_SETTINGS_CHARACTERS = 1 << 20
MAX_NESTING = 64

StrPath = str | os.PathLike[str]

_GZIP_MAGIC = b"\x1f\x8b"
_MARKS = (  # UTF-32 first: its little-endian mark starts with UTF-16's.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that `surrogateescape` let through
_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?')
_BRACKET = re.compile(r"[][{}]")


def cache_folder(name: str) -> Path:
    """Where ringflash keeps what it could make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ringflash", name)


def read_text(path: StrPath, limit: int = MAX_SETTINGS_CHARACTERS) -> str:
    """The whole file, with "\\n" line ends and no byte-order mark. `limit` counts characters."""
    with _open(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise ValueError(f"{path} holds more than {limit:,} characters, the limit for such a file.")
    _check_decoded(text, path, first_line=1)
    return text


def read_lines(path: StrPath, limit: int) -> Iterator[tuple[int, str]]:
    """The file's lines that are not blank, one at a time, each with its number."""
    with _open(path) as file:
        for number in count(1):
            line = file.readline(limit + 1)
            if not line:
                return
            if len(line) > limit and not line.endswith("\n"):
                raise ValueError(
                    f"{path}, line {number}: longer than the limit of {limit:,} characters. "
                    "Split it into several records."
                )
            _check_decoded(line, path, first_line=number)
            if line := line.lstrip("\ufeff").strip():  # Joined files keep each one's mark.
                yield number, line


def read_blocks(path: StrPath, size: int) -> Iterator[str]:
    """The file's text, `size` characters at a time and then up to the end of that line."""
    line = 1
    with _open(path) as file:
        while block := file.read(size) + file.readline(size):
            _check_decoded(block, path, first_line=line)
            line += block.count("\n")
            yield block


def is_binary(path: StrPath) -> bool:
    with _open(path) as file:
        return "\0" in file.read(4096)


def parse_json(text: str, where: str) -> Any:
    """`json.loads`, refusing deep nesting and repeated keys. Errors start with `where`."""
    check_nesting(text, where)
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " if "\n" in text else ""
        raise ValueError(f"{where}: not valid JSON at {place}column {error.colno} ({error.msg}).") from None
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a repeated key instead of keeping its last value."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice. Keep one.")
        result[key] = value
    return result


def check_nesting(text: str, where: str) -> None:
    """Refuse JSON whose brackets nest more than `MAX_NESTING` deep, before a parser sees it."""
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return
    brackets = _BRACKET.finditer(_STRING.sub("", text))
    depths = accumulate(1 if bracket[0] in "[{" else -1 for bracket in brackets)
    if any(depth > MAX_NESTING for depth in depths):
        raise ValueError(f"{where}: nested deeper than the limit of {MAX_NESTING} levels.")


def check_keys(keys: Iterable[Any], known: Collection[str], where: str) -> None:
    """Refuse the first key that is not known, suggesting the nearest one that is."""
    for key in keys:
        if key not in known:
            raise ValueError(f"{where}: unknown key {key!r}. {suggestion(str(key), known)}")


def suggestion(word: str, known: Collection[str]) -> str:
    """A sentence with the known word nearest to `word`, or with all of them if none is near."""
    nearest = difflib.get_close_matches(word[:100].lower(), known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."


@contextmanager
def _open(path: StrPath) -> Iterator[TextIO]:
    with open(path, "rb") as raw:
        try:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
            encoding = _encoding(stream.peek(256)[:256])
            with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as file:
                yield file
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{path} is not valid {error.encoding} ({error.reason}). Save it as UTF-8."
            ) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # UTF-16 without a mark shows in the zero high byte of every Latin character.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4 and min(even, odd) <= len(start) // 32:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def _check_decoded(text: str, path: StrPath, first_line: int) -> None:
    if text.isascii() and "\0" not in text:
        return
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise ValueError(
            f"{path}, line {line}: the byte 0x{ord(found[0]) & 0xFF:02x} is not UTF-8 text. "
            "Save the file as UTF-8, or leave it out if it is binary."
        )
