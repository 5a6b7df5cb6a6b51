"""A run's folder: locked by one job at a time, and never overwritten by another run."""

import json
import os
import secrets
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import filelock

from ringflash.commands import loading, storage
from ringflash.distributed import job

FORMAT = 1

_RUNS = Path("runs")
_EXPORTS = (loading.MODEL, loading.ADAPTER)
_OURS = (storage.RUN_RECORD, "metrics.jsonl", storage.CHECKPOINTS, *_EXPORTS)
_LOCK = ".lock"
_LOCK_SECONDS = 3  # The ranks of a job that was just killed need a moment to exit.


def claim(out: str | None, resume: bool, held: ExitStack) -> Path:
    """The run's folder, locked until `held` closes."""
    folder = Path(out) if out else _to_resume(resume)
    if folder:
        try:
            _lock(folder, held, _LOCK_SECONDS)
        except filelock.Timeout:
            raise ValueError(f"another job is running in {folder}. Choose another --out.") from None
    else:
        folder = _lock_next(held)
    found = [name for name in _OURS if (folder / name).exists()]
    if found and not storage.is_run(folder):
        raise ValueError(f"{folder} holds {found[0]}, which a run would replace. Choose another --out.")
    if found and not resume and not _is_restart(folder):
        raise ValueError(f"{folder} holds another run. Pass --resume to continue it, or another --out.")
    return folder


def check_shared(folder: Path) -> None:
    """Refuse a folder in which a rank does not find what rank 0 writes. Its checkpoints would be in parts."""

    def write_mark() -> Path:
        mark = folder / f".shared-{secrets.token_hex(6)}"
        mark.touch()
        return mark

    mark = job.on_first(write_mark)
    seen = job.gather(mark.exists())
    job.on_first(mark.unlink)
    if not all(seen):
        raise ValueError(
            f"rank {seen.index(False)} does not see the files that rank 0 writes in the run's folder, "
            f"{folder}. Choose an --out on a disk that all nodes share."
        )


def check_unfinished(folder: Path) -> None:
    """A run without a checkpoint starts at step 1, and must not replace what a finished run exported."""
    for export in (folder / name for name in _EXPORTS):
        if export.exists():
            raise ValueError(
                f"{folder} has no checkpoint to resume from, so the run would start anew and replace "
                f"{export}. Choose another --out, or move that away."
            )


def begin(folder: Path) -> str:
    """Mark the folder as this launch's, and return the run's id, which resuming keeps."""
    run_id = _record(folder).get("id") or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
    record = {"format": FORMAT, "id": run_id, "launch": _launch()}
    storage.write_text(folder / storage.RUN_RECORD, json.dumps(record, indent=2) + "\n")
    return run_id


def _lock(folder: Path, held: ExitStack, seconds: float) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    held.enter_context(filelock.FileLock(folder / _LOCK, timeout=seconds))


def _numbers() -> list[int]:
    return sorted(int(path.name) for path in _RUNS.glob("*") if path.name.isdecimal())


def _to_resume(resume: bool) -> Path | None:
    folders = (_RUNS / str(number) for number in reversed(_numbers()))
    return next((x for x in folders if (resume and _record(x)) or _is_restart(x)), None)


def _lock_next(held: ExitStack) -> Path:
    """A refused run leaves its folder empty, so the next run takes the same number."""
    number = max(_numbers(), default=1)
    while True:
        folder, number = _RUNS / str(number), number + 1
        if not folder.is_file() and all(path.name == _LOCK for path in folder.glob("*")):
            with suppress(filelock.Timeout):  # A job that started beside this one took it.
                _lock(folder, held, seconds=0)
                return folder


def _record(folder: Path) -> dict[str, Any]:
    return storage.read_record(folder / storage.RUN_RECORD, FORMAT) if storage.is_run(folder) else {}


def _launch() -> str | None:
    """The name of torchrun's temporary folder, which stays the same when it restarts the ranks."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return error_file.parents[2].name if len(error_file.parents) > 2 else None


def _is_restart(folder: Path) -> bool:
    return _launch() is not None and _record(folder).get("launch") == _launch()
