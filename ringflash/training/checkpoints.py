"""One checkpoint format for every engine and number of ranks: whole fp32 tensors, by name.

The tensors are grouped into parts of about a gigabyte, which the ranks take turns to write.
"""

import json
import math
import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ringflash.monitor import peers
from ringflash.training import storage
from ringflash.training.data.packing import Cursor
from ringflash.training.engines.base import WEIGHT, Engine
from ringflash.training.settings import Settings

FORMAT = 1
PART_BYTES = 1 << 30

_INDEX = "checkpoint.json"
_NAME = re.compile(r"step-(\d+)")


@dataclass
class Progress:
    step: int = 0
    updates: int = 0  # The steps that were not skipped.
    cursor: Cursor = Cursor()  # noqa: RUF009


class Checkpoint:
    """A finished checkpoint. `identity` describes what a resumed run must not change."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = storage.read_record(folder / _INDEX, FORMAT)
        with self._reading():
            self.progress = Progress(index["step"], index["updates"], Cursor(**index["cursor"]))
            self.settings = Settings(**index["settings"] | {"betas": tuple(index["settings"]["betas"])})
            self.identity: dict[str, Any] = index["identity"]
            self._shapes: dict[str, list[int]] = index["shapes"]
            self._moments: list[str] = index["moments"]
            self._parts: list[str] = index["parts"]

    def check(self, identity: dict[str, Any]) -> None:
        """Refuse other data, or another model. A setting that only one of the two knows is no difference."""
        if identity["data"] != self.identity["data"]:
            raise ValueError(
                f"the tokenised data is not what {self.folder} was trained on. Resume with the run's own "
                "--data and tokenizer, or start a new run from its exported model."
            )
        for key, saved in self.identity["model"].items():
            if (value := identity["model"].get(key, saved)) != saved:
                raise ValueError(
                    f"the model's {key} is {value!r}, and {saved!r} in {self.folder}. "
                    "Resume with the run's own --model, --model-config and --rope-scaling."
                )

    def restore(self, engine: Engine, idle_step: Callable[[], object]) -> None:
        """`idle_step` has a learning rate of 0. It makes the optimizer create the state to fill."""
        for name in sorted({*self._shapes, *engine.shapes}):
            if (saved := self._shapes.get(name)) != (shape := engine.shapes.get(name)):
                raise ValueError(
                    f"{name} has shape {shape} in the model and {saved} in {self.folder}. "
                    "Resume with the run's own --model."
                )
        for name, tensor in self.tensors(WEIGHT):
            engine.write(name, WEIGHT, tensor)
        idle_step()
        if engine.moments() != self._moments and self.progress.updates:
            raise ValueError(
                f"the optimizer keeps {engine.moments()}, and {self.folder} holds {self._moments}. "
                "Resume with the run's own optimizer."
            )
        for kind in self._moments:
            for name, tensor in self.tensors(kind):
                engine.write(name, kind, tensor)
        engine.set_updates(self.progress.updates)

    def tensors(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        missing = set(self._shapes)
        with self._reading():
            for part in self._parts:
                with safetensors.safe_open(self.folder / part, "pt") as file:
                    stored = set(file.keys())
                    for name in (name for name in self._shapes if f"{kind}/{name}" in stored):
                        missing.remove(name)
                        yield name, file.get_tensor(f"{kind}/{name}")
            if missing:
                raise KeyError(f"{kind}/{min(missing)}")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, FileNotFoundError, safetensors.SafetensorError) as error:
            raise ValueError(
                f"the checkpoint {self.folder} is damaged ({error!r}). "
                "Move it away to resume from the one before."
            ) from None


def latest(run: Path) -> Checkpoint | None:
    folders = _finished(run)
    return Checkpoint(folders[-1]) if folders else None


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
    """If the block cannot write, as on a full disk, say what the run can go on from."""
    try:
        yield
    except (OSError, FloatingPointError, safetensors.SafetensorError) as error:
        raise OSError(f"cannot save {folder}: {error}. {what_is_left(run)}") from None


def what_is_left(run: Path) -> str:
    folders = _finished(run)
    return f"{folders[-1]} is whole, and --resume goes on from it." if folders else "No step is saved."


def _finished(run: Path) -> list[Path]:
    matches = ((_NAME.fullmatch(path.name), path) for path in (run / "checkpoints").glob("step-*"))
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]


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
    (storage.draft_of(folder) / _INDEX).write_text(json.dumps(index) + "\n")
    storage.publish(folder)
    for old in _finished(folder.parent.parent)[:-keep]:
        storage.remove(old)
