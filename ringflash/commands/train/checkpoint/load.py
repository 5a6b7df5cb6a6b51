"""Finding a run's checkpoints, and restoring an engine from one."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from ringflash.commands import storage
from ringflash.commands.data.packing import Cursor
from ringflash.commands.train.checkpoint import migrate, pieces
from ringflash.commands.train.engines.base import WEIGHT, Engine
from ringflash.commands.train.settings import Settings
from ringflash.distributed import job

FORMAT = 3
INDEX = "checkpoint.json"


@dataclass
class Progress:
    step: int = 0
    updates: int = 0  # The steps that were not skipped.
    cursor: Cursor = Cursor()  # noqa: RUF009
    tokens: int = 0


class Checkpoint:
    """A finished checkpoint. `identity` describes what a resumed run must not change."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self._reading(folder / INDEX):
            index, self._pieces_in = migrate.upgraded(storage.read_record(folder / INDEX, FORMAT), folder)
            settings = index["settings"]
            settings |= {key: tuple(x) for key, x in settings.items() if isinstance(x, list)}
            self.progress = Progress(
                index["step"], index["updates"], Cursor(**index["cursor"]), index["tokens"]
            )
            self.settings = Settings(**settings)
            self.identity: dict[str, Any] = index["identity"]
            self.shapes: dict[str, list[int]] = index["shapes"]
            self._moments: list[str] = index["moments"]
            self._parts: list[str] = index["parts"]

    def check_model(self, config: dict[str, Any]) -> None:
        """Refuse another model. Config keys that only one of the two has are not compared."""
        for key, saved in self.identity["model"].items():
            value = config.get(key, saved)
            if value != saved:
                raise ValueError(
                    f"the model's {key} is {value!r}, and {saved!r} in {self.folder}. "
                    "Resume with the run's own --model, --model-config and --rope-scaling."
                )

    def check_frozen(self, fingerprint: str, missing: list[str]) -> None:
        """Frozen weights are not saved, so they must be the ones that the run began with.

        `missing` names the weights that the base's files lack.
        """
        if migrate.drew_frozen_weights(self.identity, missing, self.shapes):
            return
        if self.identity["frozen"] not in (None, fingerprint):
            raise ValueError(
                f"the model's frozen weights are not those that {self.folder} was trained with. "
                "Pass the run's own --model."
            )

    def restore(self, engine: Engine, idle_step: Callable[[], object]) -> None:
        """Fill the engine. `idle_step` has a learning rate of 0, and makes the optimizer allocate state."""
        for name in sorted({*self.shapes, *engine.shapes}):
            saved, shape = self.shapes.get(name), engine.shapes.get(name)
            if saved != shape:
                raise ValueError(
                    f"{name} has shape {shape} in the model and {saved} in {self.folder}. "
                    "Resume with the run's own --model."
                )
        job.together(lambda: self._fill(engine, [WEIGHT]))
        idle_step()
        if engine.moments() != self._moments and self.progress.updates:
            raise ValueError(
                f"the optimizer keeps {engine.moments()}, and {self.folder} holds {self._moments}. "
                "Resume with the run's own optimizer."
            )
        job.together(lambda: self._fill(engine, self._moments))
        engine.set_updates(self.progress.updates)

    def read(self, spans: dict[str, range]) -> Iterator[tuple[str, Tensor]]:
        """Read the given span of each flattened tensor, one tensor at a time."""
        for key, found in self._pieces(spans).items():
            yield key, self._joined(found, spans[key])

    def weights(self) -> Callable[[str], Tensor]:
        """A function that reads a whole trained weight, by its name."""
        spans = {f"{WEIGHT}/{name}": range(math.prod(shape)) for name, shape in self.shapes.items()}
        found = self._pieces(spans)

        def weight(name: str) -> Tensor:
            key = f"{WEIGHT}/{name}"
            return self._joined(found[key], spans[key]).view(self.shapes[name])

        return weight

    def _joined(self, found: list[pieces.Piece], span: range) -> Tensor:
        values = torch.empty(len(span), dtype=torch.float32)
        for piece in found:
            shared = _overlap(piece.span, span)
            with self._reading(piece.path):
                ours = piece.load()[shared.start - piece.span.start :][: len(shared)]
            values[shared.start - span.start :][: len(shared)] = ours
        return values

    def _fill(self, engine: Engine, kinds: list[str]) -> None:
        spans = {f"{kind}/{name}": engine.span(name) for kind in kinds for name in self.shapes}
        for key, values in self.read(spans):
            kind, _, name = key.partition("/")
            engine.write(name, kind, values)

    def _pieces(self, spans: dict[str, range]) -> dict[str, list[pieces.Piece]]:
        """Find the pieces that overlap `spans`. This rank's own files come first, and usually suffice."""
        found, missing = defaultdict(list), {key: len(span) for key, span in spans.items()}
        for part in sorted(self._parts, key=lambda name: not name.startswith(part_prefix())):
            if not any(missing.values()):
                break
            with self._reading(self.folder / part):
                for piece in self._pieces_in(self.folder / part):
                    if shared := _overlap(piece.span, spans.get(piece.key, range(0))):
                        found[piece.key].append(piece)
                        missing[piece.key] -= len(shared)
        with self._reading(self.folder):
            if key := next((key for key, count in missing.items() if count), None):
                raise ValueError(f"no file holds all of {key}")
        return found

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except storage.LaterFormatError:
            raise
        except (KeyError, TypeError, ValueError, FileNotFoundError, safetensors.SafetensorError) as error:
            folders = storage.checkpoints_of(self.folder.parent.parent).values()
            earlier = [folder for folder in folders if folder < self.folder]
            offer = f"Move {self.folder} away to resume from {earlier[-1]}." if earlier else None
            cause = str(error).removeprefix(f"{path}: ").rstrip(".")
            raise ValueError(f"{path} is damaged ({cause}). {offer or 'No earlier step is saved.'}") from None


def part_prefix() -> str:
    """How the names of this rank's files start."""
    return f"rank-{job.rank():05d}-"


def latest(run: Path) -> Checkpoint | None:
    folder = storage.last_checkpoint_of(run)
    return Checkpoint(folder) if folder else None


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
