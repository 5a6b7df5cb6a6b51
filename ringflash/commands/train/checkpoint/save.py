"""Saving a checkpoint: each rank copies its spans to host memory, and writes them while training goes on."""

import json
import logging
import shutil
import socket
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil
import safetensors
import torch
from torch import Tensor

from ringflash.base import cgroups
from ringflash.commands import storage
from ringflash.commands.train.checkpoint import pieces
from ringflash.commands.train.checkpoint.load import FORMAT, INDEX, Progress, part_prefix
from ringflash.commands.train.engines.base import WEIGHT, Engine
from ringflash.distributed import job

PART_VALUES = 1 << 26  # 256 MiB. Pinned memory comes in powers of two.
_FREE_SHARE = 0.8  # of the memory that a job has left on a node: the most for a background save's copies

Part = dict[str, Tensor]  # one file's entries

log = logging.getLogger(__name__)


class _Pending(NamedTuple):
    folder: Path
    record: dict[str, Any]
    files: Future[list[str]]


class Saver:
    """Saves one checkpoint at a time. All ranks call `start` and `finish` together, and fail together."""

    def __init__(self, run: Path, engine: Engine, identity: dict[str, Any], keep: int) -> None:
        self._run, self._engine, self._identity, self._keep = run, engine, identity, keep
        self._thread = ThreadPoolExecutor(1, "ringflash-checkpoint")
        self._pending: _Pending | None = None
        self._is_first = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        self._thread.shutdown(wait=failure in (None, SystemExit))

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.files.done()

    @cached_property
    def has_room_for_a_copy(self) -> bool:
        """Whether every node can hold its ranks' copies. Asked once, since torch keeps pinned memory."""
        engine, needed = self._engine, Counter[str]()
        ours = 4 * (1 + len(engine.moments())) * sum(len(engine.span_to_save(x)) for x in engine.shapes)
        room = min(psutil.virtual_memory().available, cgroups.memory_room())
        everyone = job.gather((socket.gethostname(), ours, room))
        for node, size, _ in everyone:
            needed[node] += size
        for node, _, free in everyone:
            if needed[node] > _FREE_SHARE * free:
                sizes = f"{needed[node] / 1e9:.3g} GB of host memory on {node}, which has {free / 1e9:.3g}"
                log.warning("Training waits for each save: in the background, one would take %s.", sizes)
                return False
        return True

    def start(self, progress: Progress, wait: bool) -> None:
        """Begin a checkpoint. With `wait`, also finish it, copying only one file's values at a time."""
        self.finish()
        folder = self._run / storage.CHECKPOINTS / f"step-{progress.step:08d}"
        moments = self._engine.moments()
        index = {
            "format": FORMAT,
            **asdict(progress),
            "cursor": progress.cursor._asdict(),
            "settings": asdict(self._engine.settings),
            "identity": self._identity,
            "moments": moments,
            "shapes": self._engine.shapes,
        }
        with writing(folder, self._run):
            draft = job.on_first(lambda: self._new_draft(folder))
        parts = _copied_parts(self._engine, [WEIGHT, *moments])
        if wait:
            self._publish(folder, index, lambda: _write(parts, draft))
        else:
            self._pending = _Pending(folder, index, self._thread.submit(_write, list(parts), draft))

    def finish(self) -> None:
        """Wait for every rank's files, and only then give the checkpoint its name and remove old ones."""
        pending, self._pending = self._pending, None
        if pending is not None:
            self._publish(pending.folder, pending.record, pending.files.result)

    def _new_draft(self, folder: Path) -> Path:
        """Make the hidden folder to write into. The first save also clears those of a killed job."""
        if self._is_first:
            for leftover in folder.parent.glob(".step-*"):
                shutil.rmtree(leftover)
        self._is_first = False
        return storage.start_draft(folder)

    def _publish(self, folder: Path, index: dict[str, Any], written: Callable[[], list[str]]) -> None:
        def publish(files: list[list[str]]) -> None:
            record = index | {"parts": [name for names in files for name in names]}
            (storage.draft_of(folder) / INDEX).write_text(json.dumps(record) + "\n")
            storage.publish(folder)
            self._thread.submit(_remove, list(storage.checkpoints_of(self._run).values())[: -self._keep])

        with writing(folder, self._run):
            try:
                files = job.together(written)
                job.on_first(lambda: publish(files))
            except (OSError, FloatingPointError):
                job.on_first(lambda: shutil.rmtree(storage.draft_of(folder), ignore_errors=True))
                raise


@contextmanager
def writing(folder: Path, run: Path) -> Iterator[None]:
    """If a write fails, as on a full disk, say which checkpoint the run can resume from."""
    try:
        yield
    except (OSError, FloatingPointError, safetensors.SafetensorError) as error:
        raise OSError(f"cannot save {folder}: {error}. {what_is_left(run)}") from None


def what_is_left(run: Path) -> str:
    last = storage.last_checkpoint_of(run)
    return f"{last} is whole, and --resume goes on from it." if last else "No step is saved."


def _copied_parts(engine: Engine, kinds: list[str]) -> Iterator[Part]:
    """This rank's state in host memory. A tensor that does not fit into one part goes on in the next."""
    spans = {name: engine.span_to_save(name) for name in engine.shapes if engine.span_to_save(name)}
    left, room, part = len(kinds) * sum(map(len, spans.values())), torch.empty(0), Part()
    for kind, (name, span) in ((kind, item) for kind in kinds for item in spans.items()):
        values = engine.read(name, kind)[span.start - engine.span(name).start :][: len(span)]
        while len(values):
            if not len(room):
                room = torch.empty(min(left, PART_VALUES), dtype=torch.float32, pin_memory=values.is_cuda)
            count = min(len(values), len(room))
            entry = pieces.entry_name(f"{kind}/{name}", span.stop - len(values))
            part[entry] = room[:count].copy_(values[:count])
            values, room, left = values[count:], room[count:], left - count
            if not len(room):
                yield part
                part = Part()


def _write(parts: Iterable[Part], draft: Path) -> list[str]:
    names: list[str] = []
    for part in parts:
        names.append(f"{part_prefix()}{len(names):05d}.safetensors")
        pieces.write(part, draft / names[-1])
        part.clear()  # frees its memory
    return names


def _remove(checkpoints: list[Path]) -> None:
    for folder in checkpoints:
        try:
            storage.remove(folder)
        except OSError as error:
            log.warning("The old checkpoint %s cannot be removed: %s", folder, error)
