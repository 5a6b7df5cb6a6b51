"""Finding the data's files, and reading each as a stream of checked records."""

import logging
import os
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ringflash import textfiles

MAX_RECORD_CHARACTERS = 1 << 26
MAX_MESSAGES = 2000
TEXT_BLOCK_CHARACTERS = 1 << 23  # About two million tokens: longer than any context.

_CONTENT_KEYS = ("input_ids", "messages", "text")  # A record is the first of these that it has.
_KEYS = (*_CONTENT_KEYS, "labels", "attention_mask", "tools")
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}

log = logging.getLogger(__name__)


class Record(NamedTuple):
    kind: str
    fields: dict[str, Any]
    where: str


def find_files(paths: Iterable[str], but: Iterable[Path] = ()) -> list[Path]:
    """The named files, and those in the named folders that are neither hidden, binary nor under `but`."""
    files = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise FileNotFoundError(f"the data {str(path)!r} does not exist.")
        if not path.is_dir() and not path.is_file():
            raise ValueError(f"the data {str(path)!r} must be a file or a folder, not a stream.")
        files += _readable(list(_walk(path, but=but)), path) if path.is_dir() else [path]
    return files


def standard_library() -> list[Path]:
    """The source of the running Python's own modules."""
    return [
        path for path in _walk(Path(sysconfig.get_path("stdlib")), skip=_NOT_LIBRARY) if path.suffix == ".py"
    ]


def read_records(path: Path) -> Iterator[Record]:
    reader = _READERS.get(_suffix(path), _text_rows)
    for where, row in reader(path):
        yield _checked(row, where)


def _walk(folder: Path, skip: Iterable[str] = (), but: Iterable[Path] = ()) -> Iterator[Path]:
    seen = {os.path.realpath(path) for path in but}
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_raise):
        if (real := os.path.realpath(parent)) in seen:  # A link can lead back to its own parent.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in skip)
        paths = (Path(parent, name) for name in sorted(names) if name[0] != ".")
        yield from (path for path in paths if path.is_file())


def _raise(error: OSError) -> None:
    raise error


def _readable(files: list[Path], folder: Path) -> list[Path]:
    binary = {path for path in files if _suffix(path) not in _READERS and _is_binary(path)}
    if binary:
        log.warning("Skipping %d binary file(s) in %s, such as %s.", len(binary), folder, min(binary))
    if len(binary) == len(files):
        raise ValueError(f"the folder {folder} holds no text, JSON Lines or Parquet file.")
    return [path for path in files if path not in binary]


def _is_binary(path: Path) -> bool:
    with textfiles.open_text(path) as file:
        file.reconfigure(errors="replace")
        return "\0" in file.read(4096)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _text_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with textfiles.open_text(path) as file:
        while block := file.read(TEXT_BLOCK_CHARACTERS) + file.readline(TEXT_BLOCK_CHARACTERS):
            if "\0" in block:
                raise ValueError(f"{path} is not text: it holds a zero byte. Leave it out.")
            yield str(path), {"text": block}


def _json_lines_rows(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in textfiles.read_lines(path, MAX_RECORD_CHARACTERS):
        where = f"{path}, line {number}"
        yield where, textfiles.parse_json(line, where)


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Data sets give the name .json both to JSON Lines and to one list of records."""
    _, first = next(textfiles.read_lines(path, MAX_RECORD_CHARACTERS), (0, "{}"))
    if first.startswith("{") and first.endswith("}"):
        yield from _json_lines_rows(path)
        return
    rows = textfiles.parse_json(textfiles.read_text(path, MAX_RECORD_CHARACTERS), str(path))
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield f"{path}, record {number}", row


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        names = file.schema_arrow.names
        _content_key(names, str(path))
        batches = file.iter_batches(16, columns=[name for name in names if name in _KEYS])
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


_READERS = {
    ".jsonl": _json_lines_rows,
    ".ndjson": _json_lines_rows,
    ".json": _json_rows,
    ".parquet": _parquet_rows,
}


def _checked(row: Any, where: str) -> Record:
    if not isinstance(row, dict):
        raise ValueError(f'{where}: a record is an object such as {{"text": "..."}}: {row!r:.40}')
    fields = _without_nulls(row)
    kind = _content_key(fields, where)
    if kind == "text":
        _check_text(fields["text"], f"{where}: text")
    elif kind == "messages":
        fields["messages"] = _checked_messages(fields["messages"], where)
    return Record(kind, fields, where)


def _without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if value is not None}


def _content_key(keys: Iterable[str], where: str) -> str:
    for key in _CONTENT_KEYS:
        if key in keys:
            return key
    raise ValueError(
        f"{where}: a record needs a value for text, input_ids or messages, and this one has "
        f"{list(keys)!r:.200}. Rename the key that holds the document."
    )


def _check_text(text: Any, where: str) -> None:
    if not isinstance(text, str):
        raise ValueError(f"{where} must be a string, and is {text!r:.40}.")
    if len(text) > MAX_RECORD_CHARACTERS:
        raise ValueError(f"{where} is past the limit of {MAX_RECORD_CHARACTERS:,} characters.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{where} holds half a character, {text[error.start]!r}.") from None


def _checked_messages(messages: Any, where: str) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not all(isinstance(turn, dict) for turn in messages):
        raise ValueError(f"{where}: messages must be a list of objects with a role and content.")
    if len(messages) > MAX_MESSAGES:
        raise ValueError(f"{where}: {len(messages):,} messages; the limit is {MAX_MESSAGES:,}.")
    messages = [_without_nulls(message) for message in messages]
    for number, message in enumerate(messages, 1):
        if (role := message.get("role")) not in _ROLES:
            advice = textfiles.suggestion(str(role), _ROLES)
            raise ValueError(f"{where}: message {number} has the role {role!r:.40}. {advice}")
        if "tool_calls" in message:
            message.setdefault("content", "")
        _check_text(message.get("content"), f"{where}: the content of message {number}")
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise ValueError(f"{where}: no assistant answers a message, so there is nothing to learn.")
    return messages
