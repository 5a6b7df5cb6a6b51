"""`ringflash export`: write the model or the adapter of one of a run's checkpoints."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ringflash.commands import storage
from ringflash.commands.data.tokenizer import Tokenizer
from ringflash.commands.limits import Checked, Count
from ringflash.commands.train import lora, messages, model
from ringflash.commands.train import options as training
from ringflash.commands.train.checkpoint import migrate
from ringflash.commands.train.checkpoint.load import Checkpoint
from ringflash.commands.train.export import config as configs
from ringflash.commands.train.export.exporter import Exporter
from ringflash.commands.train.weights import loader
from ringflash.commands.train.weights.base import Base


@dataclass(frozen=True)
class Options(Checked):
    run: str
    """The run's folder."""
    step: Count | None = None
    """Export this step's checkpoint, into RUN/exports/step-N/. Default: the last, into the run's folder."""
    lora_merge: bool = False
    """Besides the adapter, export the model with the adapter merged into it."""
    float32: bool = False
    """Store the trained weights in float32, whatever the base's dtypes are."""
    model: str | None = None
    """The model that the run started from, if it has moved. Default: the one that the checkpoint names."""
    tokenizer: str | None = None
    """The run's --tokenizer. Default: the one that the checkpoint names, or else the model's."""
    chat_template: str | None = None
    """The run's --chat-template. Default: the one that the checkpoint names, if any."""
    trust_remote_code: bool = False
    """Run code that comes with the model or the tokenizer."""


def main(options: Options) -> None:
    with messages.shown():
        run = Path(options.run)
        checkpoint = _checkpoint(run, options.step)
        if options.lora_merge and not checkpoint.settings.lora_rank:
            raise ValueError(f"{run} trained all weights, so it has no adapter. Leave out --lora-merge.")
        origin = _origin(checkpoint, options)
        base, config = _base(checkpoint, origin, options.trust_remote_code)
        exporter = Exporter(
            base,
            config,
            checkpoint.settings,
            _tokenizer(base, config, origin),
            trained=checkpoint.shapes,
            out=run / "exports" / checkpoint.folder.name if options.step else run,
            has_new_template=bool(origin["chat_template"]),
            lora_merge=options.lora_merge or origin["lora_merge"],
            in_float32=options.float32,
        )
        exporter.rehearse()
        exporter.write(checkpoint)


def _checkpoint(run: Path, step: int | None) -> Checkpoint:
    folders = storage.checkpoints_of(run)
    if not folders:
        raise ValueError(f"{run} holds no checkpoint. Name a run's folder, such as runs/1.")
    if step not in (None, *folders):
        raise ValueError(f"{run} has no checkpoint of step {step}, only of {', '.join(map(str, folders))}.")
    return Checkpoint(folders[step or max(folders)])


def _origin(checkpoint: Checkpoint, options: Options) -> dict[str, Any]:
    """What the run was started with. A flag wins over the checkpoint's record."""
    origin = checkpoint.identity["origin"]
    if origin is None:
        is_built_in = migrate.is_built_in_model(checkpoint.identity, options.tokenizer)
        if not options.model and (checkpoint.settings.lora_rank or not is_built_in):
            raise ValueError(
                f"{checkpoint.folder} is from a release that did not record what the run started from. "
                "Pass the run's --model, and its --tokenizer and --chat-template if it had them."
            )
        origin = dict.fromkeys(model.ORIGIN_KEYS)
    if options.model:
        origin = origin | {"model": options.model, "revision": None}
    if options.tokenizer or options.chat_template:
        given = {"tokenizer": options.tokenizer, "chat_template": options.chat_template}
        origin = origin | {key: x for key, x in given.items() if x} | {"tokenizer_digest": None}
    model.check_paths({key: origin[key] for key in ("model", "tokenizer", "chat_template")})
    return origin


def _base(checkpoint: Checkpoint, origin: dict[str, Any], trust_remote_code: bool) -> tuple[Base, Any]:
    """The base, checked against the checkpoint, and the config that the run trained under."""
    name, saved = origin["model"], checkpoint.identity["model"]
    own = model.read_config(training.Options(model=name, trust_remote_code=trust_remote_code))
    if own.model_type != saved["model_type"]:
        raise ValueError(f"{name} is a {own.model_type} model, and the run trained a {saved['model_type']}.")
    config = configs.read(type(own), saved)
    config.name_or_path = own.name_or_path  # It leads Transformers to a model's own code.
    base = Base(name, config, checkpoint.settings, trust_remote_code, origin["revision"])
    weights = dict(base.model.named_parameters())
    for key in lora.adapted(checkpoint.shapes) if checkpoint.settings.lora_rank else checkpoint.shapes:
        if key not in weights or (base.stored_dtype(key) is None and checkpoint.settings.lora_rank):
            raise ValueError(f"the run has trained {key}, which {name} lacks. Pass the run's own --model.")
    frozen = (key for key in weights if key not in checkpoint.shapes)
    checkpoint.check_frozen(
        loader.fingerprint(loader.start_of(base.read(key)) for key in frozen), base.missing()
    )
    return base, config


def _tokenizer(base: Base, config: Any, origin: dict[str, Any]) -> Tokenizer:
    given = training.Options(
        model=str(base.folder) if base.folder else None,
        tokenizer=origin["tokenizer"],
        chat_template=origin["chat_template"],
        trust_remote_code=base.trust_remote_code,
    )
    tokenizer = model.tokenizer_of(given, config, is_resumed=True)
    if origin["tokenizer_digest"] not in (None, tokenizer.fingerprint()):
        raise ValueError(
            f"the tokenizer or the chat template, from {origin['chat_template'] or tokenizer.name}, has "
            "changed since the run. Name the right ones with --tokenizer and --chat-template."
        )
    return tokenizer
