"""The files of a model's folder, on disk or on the Hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError

from ringflash.base import textfiles

CONFIG = "config.json"
GENERATION = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

_WEIGHT_SUFFIXES = {
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack"),
    *(".onnx", ".onnx_data", ".tflite", ".ot", ".nemo"),
}
_MAX_CHARACTERS = 1 << 28  # An index lists every tensor of every expert.


def is_weights(path: Path) -> bool:
    """Whether the file holds weights, or their index, in any format."""
    return not _WEIGHT_SUFFIXES.isdisjoint(path.suffixes)


def has_weights(folder: Path) -> bool:
    return any(map(is_weights, folder.iterdir()))


def lacks_tokenizer(name: str) -> bool:
    """Whether it is a folder without a tokenizer. For some families, Transformers would load an empty one."""
    folder = Path(name)
    return folder.is_dir() and not any(x.name.startswith(("tokenizer", "vocab")) for x in folder.iterdir())


def weight_files(folder: Path) -> list[Path]:
    """The files that `from_pretrained` reads."""
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / WEIGHTS_INDEX).exists():
        raise FileNotFoundError(
            f"{folder} holds no {WEIGHTS} or index of such files. Save it as safetensors."
        )
    names = sorted({*read_json(folder / WEIGHTS_INDEX).get("weight_map", {}).values()})
    if not names or any(Path(name).name != name for name in names):
        raise ValueError(f"{folder / WEIGHTS_INDEX} must have a weight_map that names files beside it.")
    return [folder / name for name in names]


def absolute(name: str | None) -> str | None:
    """A name that means the same from any working folder: a full path, or the name on the Hub."""
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def folder_of(name: str, revision: str | None = None, with_weights: bool = False) -> Path:
    """A model's folder. One from the Hub is named after its commit, and has no weights in other formats."""
    if Path(name).is_dir():
        return Path(name).resolve()
    left_out = ["*/*", *(f"*{suffix}" for suffix in _WEIGHT_SUFFIXES)]
    folder = _download(name, revision, ignore_patterns=left_out)
    already_there = [CONFIG, "tokenizer_config.json"]  # The Hub's client warns if no pattern matches.
    wanted = [*already_there, "additional_chat_templates/*", *([WEIGHTS] if with_weights else [])]
    _download(name, folder.name, allow_patterns=wanted)
    if with_weights:
        _download(name, folder.name, allow_patterns=[path.name for path in weight_files(folder)])
    return folder


def _download(name: str, revision: str | None, **patterns: Any) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, **patterns))
    except LocalEntryNotFoundError as error:
        if not hasattr(error, "snapshot_path"):
            raise
        return Path(error.snapshot_path)  # Offline, the files that `from_pretrained` has cached must do.


def read_json(path: Path) -> dict[str, Any]:
    """Read it as Transformers does: a key may be repeated, and a number may be infinite."""
    try:
        return json.loads(textfiles.read_text(path, _MAX_CHARACTERS))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not JSON: {error}.") from None


def write_json(path: Path, entries: dict[str, Any]) -> None:
    path.write_text(json.dumps(entries, indent=2) + "\n")
