"""Exporting a checkpoint as a model, an adapter or both. One process does it, one weight at a time."""

import logging
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

from ringflash.base import textfiles
from ringflash.commands import loading, model_files, storage
from ringflash.commands.data.tokenizer import BYTES, Tokenizer
from ringflash.commands.train import lora
from ringflash.commands.train.checkpoint.load import Checkpoint
from ringflash.commands.train.checkpoint.save import writing
from ringflash.commands.train.export import companions, config, users_files
from ringflash.commands.train.export.tensors import Tensors
from ringflash.commands.train.settings import Settings
from ringflash.commands.train.weights import files, layout
from ringflash.commands.train.weights.base import Base
from ringflash.integrations.hf.configs import context_of

_SMALL_ERROR = 0.1  # of the run's change to the weights

log = logging.getLogger(__name__)


@dataclass
class Exporter:
    """`trained` names the weights in a checkpoint. `out` is the folder that gets model/ and adapter/."""

    base: Base
    config: Any
    settings: Settings
    tokenizer: Tokenizer
    trained: Collection[str]
    out: Path
    has_new_template: bool
    lora_merge: bool
    in_float32: bool = False

    def rehearse(self) -> None:
        """Write all but the weights to a scratch folder, so that a run which cannot export fails early."""
        for folder in (self.out / loading.MODEL, self.out / loading.ADAPTER):
            if folder.is_symlink() or folder.is_file():
                raise ValueError(f"{folder} is not a plain folder, and the export replaces it. Move it away.")
        with tempfile.TemporaryDirectory() as scratch:
            try:
                self._write_config(Path(scratch))
                self._write_beside(Path(scratch), step=0)
                if self._writes_model:
                    self._tensors.rehearse()
            except Exception as error:  # The validators' errors share no narrower base.
                raise ValueError(
                    f"the trained model could not be exported: {textfiles.one_line(error)[:600]} "
                    "Correct the model's files, or --model-config."
                ) from None

    def size(self) -> int:
        """The bytes of a model's files. An adapter is small beside its checkpoint."""
        return files.size_of(self._tensors.contents) if self._writes_model else 0

    def write(self, checkpoint: Checkpoint) -> None:
        log.info("Exporting step %d.", checkpoint.progress.step)
        new_value, step = checkpoint.weights(), checkpoint.progress.step
        self.out.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.out / ".export.lock"):  # A run and `ringflash export` may both be at it.
            if self.settings.lora_rank:
                adapter = lora.Adapter(self.base, self.settings, {x: new_value(x) for x in self.trained})
                with self._replacing(loading.ADAPTER, checkpoint) as draft:
                    self._write_adapter(adapter, draft)
                    self._write_beside(draft, step)
                new_value = adapter.merged
            if self._writes_model:
                with self._replacing(loading.MODEL, checkpoint, companions.copy_the_rest) as draft:
                    self._tensors.write(draft, new_value, stochastic=self._nearest_loses_much(new_value))
                    self._write_config(draft)
                    self._write_beside(draft, step)

    def _nearest_loses_much(self, new_value: Callable[[str], Tensor]) -> bool:
        """Whether rounding to the nearest value of the base's dtype would undo much of the training.

        A full run in bfloat16 computes with weights that are rounded so, and its export must equal those.
        """
        if self.settings.dtype != "float32" and not self.settings.lora_rank:
            return False
        loses_much = self._tensors.rounding_error(new_value) > _SMALL_ERROR
        if loses_much:
            log.info(
                "The weights have changed little for the base's dtype, so they are rounded stochastically."
            )
        return loses_much

    @cached_property
    def _writes_model(self) -> bool:
        """If an earlier export merged the adapter, it is merged again, so that model/ is never stale."""
        was_merged = storage.whole_version_of(self.out / loading.MODEL).exists()
        return not self.settings.lora_rank or self.lora_merge or was_merged

    @cached_property
    def _tensors(self) -> Tensors:
        changed = lora.adapted(self.trained) if self.settings.lora_rank else self.trained
        return Tensors(self.base, set(changed), self._cut_off(), self.in_float32)

    def _cut_off(self) -> set[str]:
        """The stored tensors that --model-config has removed from the model, such as its last layers."""
        base = self.base
        unused = base.files.tensors.keys() - {key for group in base.groups for key in group.stored}
        if not unused or self._new_config == self._own_config:
            return set()
        whole = base.without_weights(loading.load_config(str(base.folder), base.trust_remote_code))
        return unused & {key for group in layout.groups(whole, base.files.tensors) for key in group.stored}

    @cached_property
    def _own_config(self) -> config.Entries:
        folder = self.base.folder
        entries = model_files.read_json(folder / model_files.CONFIG) if folder else self.config.to_diff_dict()
        if self.base.is_random:
            dtype_key = "torch_dtype" if "torch_dtype" in entries else "dtype"
            entries |= {"architectures": [type(self.base.model).__name__], dtype_key: self.settings.dtype}
        return entries

    @cached_property
    def _new_config(self) -> config.Entries:
        return config.patched(self._own_config, self.config)

    @cached_property
    def _own_generation(self) -> dict[str, Any]:
        return companions.generation_settings(self.base.folder, self.config)

    @cached_property
    def _new_generation(self) -> dict[str, Any]:
        settings = companions.stopping_as_trained(self._own_generation, self.tokenizer)
        if settings != self._own_generation:
            names = " and ".join(self.tokenizer.decode([token]) for token in settings["eos_token_id"])
            log.info("The export will stop generating at %s.", names)
        return settings

    @cached_property
    def _tokenizer_folder(self) -> Path | None:
        """It is found before step 1, as the Hub may have a newer one by the last."""
        return None if self.tokenizer.name == BYTES else model_files.folder_of(self.tokenizer.name)

    def _write_config(self, folder: Path) -> None:
        entries = config.in_float32(self._new_config) if self.in_float32 else self._new_config
        model_files.write_json(folder / model_files.CONFIG, config.widened(entries))

    def _write_beside(self, folder: Path, step: int) -> None:
        context = max(context_of(self.config), self.settings.tokens)
        companions.write_tokenizer(
            self.tokenizer, self._tokenizer_folder, self.has_new_template, context, folder
        )
        if self._tokenizer_folder != self.base.folder or loading.is_adapter(str(folder)):
            companions.state_tokenizer_class(self.tokenizer, context, folder)
        model_files.write_json(folder / model_files.GENERATION, self._new_generation)
        loading.write_record(folder, step, self.base.name)

    def _write_adapter(self, adapter: lora.Adapter, draft: Path) -> None:
        """PEFT takes all settings from the folder that an adapter names as its base.

        So if the run has changed any, the adapter names a folder with the new ones and links to the weights.
        """
        base, folder = self.base, draft / loading.BASE_CONFIG
        folder.mkdir()
        model_files.write_json(folder / model_files.CONFIG, self._new_config)
        model_files.write_json(folder / model_files.GENERATION, self._new_generation)
        companions.copy_the_rest(base.folder, folder)
        name = str(base.name)
        if self._new_config != self._own_config or self._new_generation != self._own_generation:
            name = str((self.out / loading.ADAPTER / loading.BASE_CONFIG).resolve())
            for path in [*base.files.paths, *base.files.paths[0].parent.glob(model_files.WEIGHTS_INDEX)]:
                (folder / path.name).symlink_to(path)
        adapter.save(draft, name)

    @contextmanager
    def _replacing(
        self, name: str, checkpoint: Checkpoint, add: Callable[[Path | None, Path], None] | None = None
    ) -> Iterator[Path]:
        """A draft of the folder. A file that is already there wins over one that `add` would copy."""
        target = self.out / name
        with writing(target, checkpoint.folder.parent.parent), storage.new_folder(target) as draft:
            yield draft
            users_files.keep(target, draft)
            if add:
                add(self.base.folder, draft)
        log.info("The trained %s is in %s.", name, target)
