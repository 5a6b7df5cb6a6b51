"""A run's data: what it trains on, and what it is evaluated on."""

import logging
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ringflash.training.data import records
from ringflash.training.data.cache import tokenised
from ringflash.training.data.packing import Packer, Sequence, split
from ringflash.training.data.tokenizer import Tokenizer
from ringflash.training.options import Options
from ringflash.training.settings import Settings

log = logging.getLogger(__name__)


class Files(NamedTuple):
    training: list[Path]
    evaluation: list[Path]


class Dataset(NamedTuple):
    training: Packer
    held_out: list[Sequence]
    digest: str  # of the tokens, whatever files they came from


def find(options: Options, run: Path) -> Files:
    """A folder of data may hold the run's folder and the cache, which are not data."""
    ours = [run, *([Path(options.cache).expanduser()] if options.cache else [])]
    training = records.find_files(options.data, ours) if options.data else records.standard_library()
    evaluation = records.find_files(options.eval_data, ours)
    if shared := {path.resolve() for path in training} & {path.resolve() for path in evaluation}:
        log.warning("%d file(s) to evaluate on are also trained on, such as %s.", len(shared), min(shared))
    return Files(training, evaluation)


def load(files: Files, tokenizer: Tokenizer, options: Options, settings: Settings) -> Dataset:
    corpus = tokenised(files.training, tokenizer, options.cache)
    training, held_out = split(corpus, settings.held_out)
    if files.evaluation:
        held_out, _ = split(tokenised(files.evaluation, tokenizer, options.cache), 0)
    if options.eval_every and not held_out:
        raise ValueError("--eval-every has nothing to evaluate on. Pass --held-out or --eval-data.")
    log.info(
        "Data: %s tokens in %s documents%s.",
        f"{corpus.tokens:,}",
        f"{len(corpus):,}",
        f", and {len(held_out):,} to evaluate on" if files.evaluation else f", {len(held_out):,} held out",
    )
    if corpus.longest_example > settings.tokens:
        log.warning(
            "An example has %d tokens, so it is cut, and its answer loses its prompt. Raise --tokens.",
            corpus.longest_example,
        )
    sequences = Packer(held_out, settings.tokens, seed=0).one_epoch() if held_out else ()
    packer = Packer(training, settings.tokens, settings.seed)
    return Dataset(packer, list(islice(sequences, options.eval_sequences)), corpus.digest)
