"""Loading a checkpoint for the commands: a language model, a vision-language model or a LoRA adapter."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers

from ringflash.commands import model_files, storage
from ringflash.integrations import hf
from ringflash.integrations.hf.parts import ModelParts

MODEL, ADAPTER = "model", "adapter"  # The exports, in a run's folder.
BASE_CONFIG = "base_config"  # The folder, in an adapter's, with the configuration that it was trained under.
RECORD = "export.json"

_RECORD_FORMAT = 1


def load_config(name: str, trust_remote_code: bool = False) -> Any:
    """Load a config from a folder or the hub. A name that can only be a path is not looked up there."""
    path = Path(name)
    if path.is_dir() and not (path / "config.json").exists():
        raise ValueError(f"{name} holds no config.json. A run's model is in its folder model/.")
    if not path.is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1 or path.exists()):
        raise FileNotFoundError(f"the model {name!r} is not a folder.")
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def model_class(config: Any) -> Any:
    """For a vision-language checkpoint, the class with the tower. The causal class may leave it out."""
    is_remote = "AutoModelForImageTextToText" in (getattr(config, "auto_map", None) or ())
    if is_remote or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@contextmanager
def reading_weights(name: str) -> Iterator[None]:
    try:
        yield
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"the weights in {name} are damaged ({error}). Download or copy them again."
        ) from None


def end_tokens(eos_token_id: int | list[int] | None) -> list[int]:
    return [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or ())


def write_record(export: Path, step: int, base: str | None) -> None:
    """Note in an export which step it holds, and in an adapter which model it is for."""
    record = {"format": _RECORD_FORMAT, "step": step}
    model_files.write_json(export / RECORD, record | {"base": base} if is_adapter(str(export)) else record)


def is_adapter(name: str) -> bool:
    return (Path(name) / "adapter_config.json").exists()


class Pretrained:
    """A model's name or folder, a run's folder, or that of a PEFT LoRA adapter, which names its base."""

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        name = _export_of(Path(name)) if storage.is_run(Path(name)) else name
        self.name, self._trust = name, {"trust_remote_code": trust_remote_code}
        self._base = _base_of(name) if is_adapter(name) else name
        trained_under = Path(name, BASE_CONFIG)
        has_own = is_adapter(name) and trained_under.is_dir()
        self.config = load_config(str(trained_under) if has_own else self._base, trust_remote_code)
        self.tokenizer_name = name if Path(name, "tokenizer_config.json").exists() else self._base

    def tokenizer(self) -> Any:
        if model_files.lacks_tokenizer(self.tokenizer_name):
            raise ValueError(f"{self.tokenizer_name} holds no tokenizer. Copy the model's into that folder.")
        return transformers.AutoTokenizer.from_pretrained(self.tokenizer_name, **self._trust)

    def model(self, dtype: str) -> Any:
        """An adapter stays beside the weights: merging it into 16 bits would round small changes away."""
        settings = {"config": self.config, "dtype": dtype, "use_safetensors": True, **self._trust}
        with reading_weights(self._base):
            model, report = model_class(self.config).from_pretrained(
                self._base, output_loading_info=True, **settings
            )
        towers = ModelParts(model).towers
        if missing := _first_missing(model, report["missing_keys"], towers):
            raise ValueError(f"{self._base} lacks {missing}, which would be random. Check its files.")
        if is_adapter(self.name):
            with reading_weights(self.name):
                _add_adapter(model, self.name, towers)
            if Path(self.name, model_files.GENERATION).exists():
                model.generation_config = transformers.GenerationConfig.from_pretrained(self.name)
        return model.eval()

    def enabled_on(self, device: torch.device, dtype: str | None, allow_untested: bool) -> Any:
        """The whole model, after `hf.enable`. Without a dtype, a GPU uses the model's and a CPU float32."""
        model = self.model(dtype or ("auto" if device.type == "cuda" else "float32"))
        try:
            return hf.enable(model, allow_untested=allow_untested).to(device)
        except torch.OutOfMemoryError:
            raise MemoryError(f"the weights of {self.name} do not fit on one GPU.") from None


def _add_adapter(model: Any, adapter: str, towers: Sequence[torch.nn.Module]) -> None:
    """Add it in place. Only `load_adapter` reports weights that have no layer, or that the files lack."""
    import peft

    wrapped = peft.PeftModel.from_pretrained(model, adapter, autocast_adapter_dtype=False)
    report = wrapped.load_adapter(adapter, "default", autocast_adapter_dtype=False)
    if unused := report.unexpected_keys:
        raise ValueError(
            f"{adapter} holds {unused[0]}, for a layer that {type(model).__name__} lacks. Merge the adapter "
            "into the class that it was trained on, with PEFT's merge_and_unload, and pass that model."
        )
    if missing := _first_missing(wrapped, report.missing_keys, towers):
        raise ValueError(f"{adapter} lacks {missing}, so that layer would be untrained. Check its files.")


def _first_missing(model: Any, names: Collection[str], towers: Sequence[torch.nn.Module]) -> str | None:
    """The first of these weights that text passes through."""
    unused = {x for tower in towers for x in tower.parameters()}
    return next((name for name, x in model.named_parameters() if name in names and x not in unused), None)


def _record(export: Path) -> dict[str, Any]:
    """Exports of earlier releases have none."""
    return storage.read_record(export / RECORD, _RECORD_FORMAT) if (export / RECORD).exists() else {}


def _export_of(run: Path) -> str:
    """The export of a run's last checkpoint. An adapter is preferred, since merging rounds it."""
    folders = [storage.whole_version_of(run / name) for name in (ADAPTER, MODEL)]
    export = next((folder for folder in folders if folder.is_dir()), None)
    if export is None:
        raise ValueError(f"{run} has not exported a model yet. Run `ringflash export {run}`.")
    last = max(storage.checkpoints_of(run), default=0)
    step = _record(export).get("step", last)
    if step < last:
        raise ValueError(
            f"{export} is from step {step}, and the run has reached step {last}. "
            f"Run `ringflash export {run}`, or name {export} itself."
        )
    return str(export)


def _base_of(adapter: str) -> str:
    import peft

    config = peft.PeftConfig.from_pretrained(adapter)
    if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
        raise ValueError(f"{adapter} is not a plain LoRA adapter, the only kind that the commands load.")
    if not Path(adapter, "adapter_model.safetensors").exists():
        raise ValueError(f"{adapter} holds no adapter_model.safetensors. Save the adapter as safetensors.")
    base = config.base_model_name_or_path
    if base and Path(base).name == BASE_CONFIG:  # Its links to the weights may not survive a move.
        base = _record(Path(adapter)).get("base", base)
    if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
        raise FileNotFoundError(
            f"the base model of {adapter}, {base!r}, is not there. "
            "Set base_model_name_or_path in its adapter_config.json."
        )
    return base
