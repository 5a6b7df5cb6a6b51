"""Finding a run's checkpoints, and restoring an engine from one."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ringflash.training import storage
from ringflash.training.data.packing import Cursor
from ringflash.training.engines.base import WEIGHT, Engine
from ringflash.training.settings import Settings

FORMAT = 1
INDEX = "checkpoint.json"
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
        index = storage.read_record(folder / INDEX, FORMAT)
        with self._reading():
            self.progress = Progress(index["step"], index["updates"], Cursor(**index["cursor"]))
            self.settings = Settings(**index["settings"] | {"betas": tuple(index["settings"]["betas"])})
            self.identity: dict[str, Any] = index["identity"]
            self._shapes: dict[str, list[int]] = index["shapes"]
            self._moments: list[str] = index["moments"]
            self._parts: list[str] = index["parts"]

    def check(self, identity: dict[str, Any]) -> None:
        """Refuse another model. Config keys that only one of the two has are not compared."""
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
    folders = finished(run)
    return Checkpoint(folders[-1]) if folders else None


def finished(run: Path) -> list[Path]:
    matches = ((_NAME.fullmatch(path.name), path) for path in (run / "checkpoints").glob("step-*"))
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]
