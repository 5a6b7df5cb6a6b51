"""Text files as people save them: compressed, with any line ends, and with mistyped keys."""

import difflib
import io
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

MAX_SETTINGS_CHARACTERS = 1 << 20
MAX_NESTING = 64
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels."

StrPath = str | os.PathLike[str]

_WITH_A_MARK = ("utf-8-sig", "utf-16", "utf-32")
_OTHER_ENCODING = (
    "Save it as UTF-8. For data and prompts, --encoding NAME reads all files in another encoding. "
    "--exclude leaves a file out of a folder of data."
)
_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?')
_BRACKET = re.compile(r"[][{}]")
# Surrogates stand for a name's bad bytes.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def cache_folder(name: str) -> Path:
    """The folder for files that ringflash can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ringflash", name)


class _LineCounter(io.BufferedReader):
    """Counts the lines that it hands to the decoder, whose errors name none."""

    lines = 0

    def read1(self, size: int = -1, /) -> bytes:
        chunk = super().read1(size)
        self.lines += chunk.count(b"\n")
        return chunk


@contextmanager
def open_text(path: StrPath, encoding: str | None = None, strict: bool = True) -> Iterator[io.TextIOWrapper]:
    """Opens a file as text, with "\\n" line ends. A byte-order mark overrides `encoding`."""
    from xopen import xopen

    # Given a file without a name, xopen goes by its content: browsers unpack a .gz and keep its name.
    with open(path, "rb") as named, open(named.fileno(), "rb", closefd=False) as raw:
        try:
            stream = _LineCounter(cast(Any, xopen(raw, "rb", threads=0)))
            if (marked := json.detect_encoding(stream.peek())) in _WITH_A_MARK:
                encoding = marked
            if strict and not encoding and b"\0" in stream.peek():
                line = 1 + stream.peek().partition(b"\0")[0].count(b"\n")
                raise ValueError(f"{path}, line {line}: not UTF-8 text, but a zero byte. {_OTHER_ENCODING}")
            yield io.TextIOWrapper(stream, encoding or "utf-8", "strict" if strict else "replace")
        except UnicodeDecodeError as error:
            line = 1 + stream.lines - error.object.count(b"\n", error.start)
            found = error.object[max(0, error.start - 20) : error.end]
            raise ValueError(
                f"{path}, line {line}: not {encoding or 'UTF-8'} text in {found!r}. {_OTHER_ENCODING}"
            ) from None
        except (ValueError, MemoryError):
            raise
        except LookupError:
            raise ValueError(
                f"--encoding is {encoding!r}, which is unknown. Use a name like cp1252."
            ) from None
        except Exception as error:  # The decompressors' errors share no narrower base.
            raise ValueError(f"{path} is damaged ({error}). Copy it again.") from None


def read_text(path: StrPath, limit: int = MAX_SETTINGS_CHARACTERS, encoding: str | None = None) -> str:
    """Reads the whole file, which may hold `limit` characters."""
    with open_text(path, encoding) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise ValueError(f"{path} holds more than {limit:,} characters, the limit for such a file.")
    return text


def read_lines(path: StrPath, limit: int, encoding: str | None = None) -> Iterator[str]:
    """Reads one line at a time, with its line end. Each may hold `limit` characters."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
            if len(line) > limit and not line.endswith("\n"):
                raise ValueError(
                    f"{path}, line {number}: longer than the limit of {limit:,} characters. "
                    "Split it into several records."
                )
            yield line


def json_lines(path: StrPath, limit: int, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, stripped, with its number."""
    for number, line in enumerate(read_lines(path, limit, encoding), 1):
        if line := line.lstrip("\ufeff").strip():  # Concatenated files keep their byte-order marks.
            yield number, line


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
        raise ValueError(f"{where}: {TOO_DEEP}")


def check_keys(keys: Iterable[Any], known: Collection[str], where: str) -> None:
    """Refuse the first key that is not known, suggesting the nearest one that is."""
    for key in keys:
        if key not in known:
            raise ValueError(f"{where}: unknown key {key!r}. {suggestion(str(key), known)}")


def one_line(message: object) -> str:
    """Another library's message, without its line breaks and indents."""
    return " ".join(str(message).split())


def printable(text: str) -> str:
    """Spell out control codes, so that data and names cannot send commands to a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def suggestion(word: str, known: Collection[str]) -> str:
    """Returns a sentence that offers the known word that `word` begins or is nearest to, or else all."""
    longer = [other for other in known if word and other.startswith(word)]
    nearest = longer or difflib.get_close_matches(word[:100].lower(), known, n=1, cutoff=0.7)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
