"""`ringflash bench interfaces`: `bench train`'s step, beside the same in TRL and in `ringflash train`."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import datasets
import numpy as np
import peft
import trl

from ringflash.commands.bench import models, train, trainers
from ringflash.commands.bench.report import Figure, report
from ringflash.commands.limits import Count, Tokens
from ringflash.commands.train import lora, run
from ringflash.commands.train.export import room
from ringflash.commands.train.options import Options as RunOptions
from ringflash.integrations.trl import SFTTrainer
from ringflash.monitor import Monitor


@dataclass(frozen=True)
class Options(models.ModelOptions):
    tokens: tuple[Tokens, ...] = (32768,)
    """The tokens of a step."""
    document: Tokens = 4096
    """The length of the documents that they pack. It must divide them."""
    steps: Count = 3
    """The timed steps. They follow one that is not."""
    vocabulary: Count | None = None
    """Use this many token ids instead of the model's own, so that the head does not outweigh a few layers."""
    lora_rank: Count | None = None
    """Train adapters of this rank. Otherwise `ringflash train` also updates fp32 copies of the weights."""
    interfaces: tuple[Literal["sft", "ddp", "fsdp", "deepspeed"], ...] = ("sft", "ddp", "fsdp", "deepspeed")
    """TRL's SFTTrainer, and the engines of `ringflash train`."""
    workers: Count | None = None
    """TRL's `dataloader_num_workers`. Without any, the GPU waits while TRL collates each batch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(tokens % self.document for tokens in self.tokens):
            raise ValueError(f"--document is {self.document}, and must divide each of --tokens.")


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if {*options.interfaces} - {"sft"}:
            _model(options).save_pretrained(folder)
            trainers.tokenizer().save_pretrained(folder)
        figures = (figure for tokens in options.tokens for figure in _figures(options, tokens, folder))
        report("Training step, by interface", figures, options)


def _figures(options: Options, tokens: int, model_folder: str) -> Iterator[Figure]:
    """All have the same weights and lengths, checkpoint every layer, and run on one rank."""
    case, count = f"{tokens:,} tokens", tokens // options.document
    words = (
        options.vocabulary or models.config_of(models.LLAMA_1B, options.model).get_text_config().vocab_size
    )
    rows = np.random.default_rng(0).integers(words, size=(count * (options.steps + 2), options.document))
    records = datasets.Dataset.from_dict({"input_ids": rows})
    entrants: dict[str, Callable[[], float]] = {"own loop": partial(_own_loop, options, count)}
    for name in options.interfaces:
        if name == "sft":
            entrants["TRL's SFT"] = partial(_sft, options, tokens, records)
        else:
            entrants[f"train, {name}"] = partial(_command, options, tokens, records, model_folder, name)
    for entrant, seconds in entrants.items():
        if outcome := models.within_memory(seconds, f"{case}: {entrant}"):
            yield Figure(case, entrant, "tokens/s", tokens / outcome[0])


def _model(options: Options) -> Any:
    return models.random_model(models.LLAMA_1B, options.model, options.layers, vocabulary=options.vocabulary)


def _own_loop(options: Options, documents: int) -> float:
    shared = {x: getattr(options, x) for x in ("model", "layers", "vocabulary", "lora_rank")}
    shared["steps"] = max(options.steps, 2)  # A single step would get no warm-up.
    lengths = (options.document,) * documents
    return train.measure(train.Options(**shared), train.Entrant("ringflash"), lengths).seconds


def _sft(options: Options, tokens: int, records: datasets.Dataset) -> float:
    def make(arguments: dict[str, Any]) -> Any:
        model, rank = _model(options), options.lora_rank
        arguments |= {"dataloader_num_workers": options.workers or 0}
        return SFTTrainer(
            model,
            args=trl.SFTConfig(**arguments, per_device_train_batch_size=1, packing=True, max_length=tokens),
            train_dataset=records,
            processing_class=trainers.tokenizer(),
            peft_config=peft.LoraConfig(r=rank, target_modules=lora.layers_to_adapt(model)) if rank else None,
        )

    return trainers.timed(make, options.steps).seconds


class _Timed(Exception):
    """Ends a run before its last step, which would be saved and exported."""


def _command(options: Options, tokens: int, records: datasets.Dataset, model: str, engine: Any) -> float:
    stopwatch, log_step = trainers.Stopwatch(), Monitor.step

    def step(*arguments: Any, **metrics: Any) -> None:
        log_step(*arguments, **metrics)
        stopwatch.on_step_end()
        if len(stopwatch.moments) > options.steps:
            raise _Timed

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Monitor, "step", step),
        patch.object(room, "check"),
    ):
        data, cache, out = (str(Path(folder, name)) for name in ("records.parquet", "cache", "run"))
        records.to_parquet(data)
        given: dict[str, Any] = {
            "model": model,
            "data": (data,),
            "cache": cache,
            "out": out,
            "engine": engine,
        }
        given |= {"tokens": tokens, "steps": options.steps + 2, "lora_rank": options.lora_rank}
        with suppress(_Timed):
            run.main(RunOptions(**given, ranks=1, checkpointing=True))
    return stopwatch.seconds()
