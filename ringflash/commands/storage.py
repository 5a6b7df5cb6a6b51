"""The files that ringflash stores: writing them atomically, and finding and reading them again.

A file or folder appears whole or not at all, even if the machine dies.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

RUN_RECORD, CHECKPOINTS = "run.json", "checkpoints"  # in a run's folder


class LaterFormatError(ValueError):
    """A later ringflash may have written the file, so it is not called damaged."""


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A draft to fill, which takes the place of `folder` unless the block raises."""
    draft = start_draft(folder)
    try:
        yield draft
        publish(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def start_draft(folder: Path) -> Path:
    recover(folder)
    draft = draft_of(folder)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


def publish(folder: Path) -> None:
    """Flush the draft to the disk, and rename it to `folder`. An earlier folder is deleted last."""
    draft, replaced = draft_of(folder), _replaced(folder)
    for path in (*draft.rglob("*"), draft):
        if not path.is_symlink():
            flush(path)
    _discard(replaced)
    try:
        if folder.exists():
            folder.rename(replaced)
        draft.rename(folder)
    finally:
        recover(folder)
    flush(folder.parent)
    _discard(replaced)


def whole_version_of(folder: Path) -> Path:
    """The folder itself, unless `publish` is between its two renames, or was killed there."""
    return _replaced(folder) if _replaced(folder).exists() and not folder.exists() else folder


def recover(folder: Path) -> None:
    if whole_version_of(folder) != folder:
        _replaced(folder).rename(folder)


def remove(folder: Path) -> None:
    """Rename the folder before deleting it, so that a half-deleted one is never taken for a whole one."""
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.removed-{secrets.token_hex(4)}")))


def _replaced(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def _discard(folder: Path) -> None:
    """NFS cannot delete a file that a reader has open. What is left is tried again next time."""
    for leftover in folder.parent.glob(f".{folder.name}.removed-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with suppress(OSError):
        remove(folder)


def write_text(path: Path, text: str) -> None:
    draft = draft_of(path)
    draft.write_text(text)
    flush(draft)
    draft.replace(path)


def read_record(path: Path, newest_format: int) -> dict[str, Any]:
    """A JSON object that ringflash wrote, in a format that this version can read."""
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: not valid JSON: {error}.") from None
    found = record.get("format") if isinstance(record, dict) else None
    if found not in range(1, newest_format + 1):
        raise LaterFormatError(
            f"{path} has format {found!r}, and this ringflash reads up to {newest_format}. "
            "Upgrade ringflash, if that is what wrote the file."
        )
    return record


def is_run(folder: Path) -> bool:
    return (folder / RUN_RECORD).exists()


def checkpoints_of(run: Path) -> dict[int, Path]:
    """The folders of a run's finished checkpoints by their steps, the earliest first."""
    matches = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in (run / CHECKPOINTS).glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def last_checkpoint_of(run: Path) -> Path | None:
    return next(reversed(checkpoints_of(run).values()), None)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
