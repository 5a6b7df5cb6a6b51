"""Writing a checkpoint, in parts of about a gigabyte that the ranks take turns to write."""

import json
import math
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ringflash.monitor import peers
from ringflash.training import storage
from ringflash.training.checkpoint.load import FORMAT, INDEX, Progress, finished
from ringflash.training.engines.base import WEIGHT, Engine

PART_BYTES = 1 << 30


def save(run: Path, engine: Engine, progress: Progress, identity: dict[str, Any], keep: int) -> None:
    """Write a checkpoint, and only then remove old ones. All ranks call this, and fail together."""
    folder = run / "checkpoints" / f"step-{progress.step:08d}"
    moments = engine.moments()
    parts = _parts(engine.shapes, [WEIGHT, *moments])
    index = {
        "format": FORMAT,
        **asdict(progress),
        "cursor": progress.cursor._asdict(),
        "settings": asdict(engine.settings),
        "identity": identity,
        "moments": moments,
        "parts": list(parts),
        "shapes": engine.shapes,
    }
    with writing(folder, run):
        try:
            draft = peers.on_first(lambda: _start(folder))
            peers.together(_write_parts(engine, parts, draft).result)
            peers.on_first(lambda: _finish(folder, index, keep))
        except (OSError, FloatingPointError):
            peers.on_first(lambda: shutil.rmtree(storage.draft_of(folder), ignore_errors=True))
            raise


@contextmanager
def writing(folder: Path, run: Path) -> Iterator[None]:
    """If the block cannot write, as on a full disk, say which checkpoint the run can resume from."""
    try:
        yield
    except (OSError, FloatingPointError, safetensors.SafetensorError) as error:
        raise OSError(f"cannot save {folder}: {error}. {what_is_left(run)}") from None


def what_is_left(run: Path) -> str:
    folders = finished(run)
    return f"{folders[-1]} is whole, and --resume goes on from it." if folders else "No step is saved."


def _parts(shapes: dict[str, list[int]], kinds: list[str]) -> dict[str, list[tuple[str, str]]]:
    """The (name, kind) of each file's tensors. Weights have files of their own."""
    parts: dict[str, list[tuple[str, str]]] = {}
    for kind in kinds:
        before = 0
        for name, shape in shapes.items():
            parts.setdefault(f"{kind}-{before // PART_BYTES:05d}.safetensors", []).append((name, kind))
            before += 4 * math.prod(shape)
    return parts


def _start(folder: Path) -> Path:
    for leftover in folder.parent.glob(".step-*"):  # from a job that was killed while saving
        shutil.rmtree(leftover)
    return storage.start_draft(folder)


def _write_parts(engine: Engine, parts: dict[str, list[tuple[str, str]]], draft: Path) -> Future[None]:
    """Gather every part, and write this rank's in the background. Returns the first write that failed,
    or else the last: raising at once would leave the other ranks waiting in a collective."""
    write: Future[None] = Future()
    write.set_result(None)
    with ThreadPoolExecutor(1) as writer:
        for turn, (file, content) in enumerate(parts.items()):
            mine = turn % peers.size() == peers.rank() and write.exception() is None
            tensors = {}
            for name, kind in content:
                whole = engine.read(name, kind)
                if mine:
                    tensors[f"{kind}/{name}"] = whole.to("cpu", torch.float32, copy=True).contiguous()
            if mine:
                write = writer.submit(_write_part, tensors, draft / file)
    return write


def _write_part(tensors: dict[str, Tensor], path: Path) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise FloatingPointError(f"{name} is not finite")
    try:
        safetensors.torch.save_file(tensors, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    storage.flush(path)


def _finish(folder: Path, index: dict[str, Any], keep: int) -> None:
    (storage.draft_of(folder) / INDEX).write_text(json.dumps(index) + "\n")
    storage.publish(folder)
    for old in finished(folder.parent.parent)[:-keep]:
        storage.remove(old)
