"""`ringflash data`: tokenising a run's data without running it, and printing the full report."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ringflash.base import textfiles
from ringflash.commands.data import report
from ringflash.commands.limits import Natural
from ringflash.commands.train import dataset, messages, model, settings
from ringflash.commands.train import options as training
from ringflash.integrations.hf.configs import context_of


@dataclass(frozen=True)
class Options(training.Options):
    """All of `train`'s options are taken, so that its command lines and recipes serve as they are."""

    show: Natural = 2
    """How many documents to print, with their targets marked."""


def main(options: Options) -> None:
    with messages.shown():
        logging.getLogger("ringflash").setLevel(logging.WARNING)  # The report holds what a run would log.
        config = model.read_config(options)
        has_gpu, is_pretrained = torch.cuda.is_available(), model.is_pretrained(options.model)
        chosen = settings.resolve(options, None, has_gpu, is_pretrained, context_of(config))
        tokenizer = model.tokenizer_of(options, config)
        data = dataset.load(options, chosen, tokenizer)
    lines = [line for part in data.parts for line in (*report.details(part, chosen.tokens), "")]
    lines += _schedule(data, options, chosen)
    lines += (line for part in data.parts for line in report.samples(part.corpus, tokenizer, options.show))
    print(textfiles.printable("\n".join(lines)))


def _schedule(data: dataset.Dataset, options: Options, chosen: settings.Settings) -> Iterator[str]:
    splits = data.training.splits
    if held_out := sum(len(split.corpus) - len(split) for split in splits):
        yield f"Held out: {held_out:,} document(s)"
    epoch = data.training.sequences_in(1)
    steps = data.steps_in(options.epochs, chosen.batch) if options.epochs else chosen.steps
    epochs = steps * chosen.batch / epoch
    yield f"An epoch: {epoch:,} sequence(s) of up to {chosen.tokens:,} tokens"
    yield f"The run: {steps:,} step(s) of {chosen.batch:,} sequence(s), about {epochs:.3g} epoch(s)"
    if len(splits) > 1:
        tokens = epochs * sum(split.tokens for split in splits)
        for part, split in zip(data.parts, splits, strict=False):
            yield f"  {part.sources[0].name}: about {tokens * (part.share or 0) / split.tokens:.3g} pass(es)"
