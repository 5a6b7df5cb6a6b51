"""A run's data: what it trains on, and what it is evaluated on."""

import logging
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ringflash.commands.data import overlap, reading, report
from ringflash.commands.data.cache import Cache, Corpus, digest_of
from ringflash.commands.data.files import sources
from ringflash.commands.data.files.request import Request
from ringflash.commands.data.files.sources import Source
from ringflash.commands.data.packing import Cursor, MixturePacker, Packer, Sequence, Split, split
from ringflash.commands.data.reading import Reading
from ringflash.commands.data.report import Part
from ringflash.commands.data.tokenizer import Tokenizer
from ringflash.commands.train.checkpoint import migrate
from ringflash.commands.train.options import Options
from ringflash.commands.train.settings import Settings
from ringflash.distributed import job

Identity = dict[str, Any]  # What a checkpoint records of the data.


log = logging.getLogger(__name__)


@dataclass
class Dataset:
    training: Packer
    held_out: list[Sequence]
    parts: list[Part]  # Those that are trained on, then any that is evaluated on.
    identity: Identity
    has_changed: bool  # Whether the tokens differ from the checkpoint's.

    def steps_in(self, epochs: float, batch: int) -> int:
        return math.ceil(self.training.sequences_in(epochs) / batch)

    def epochs_in(self, tokens: int) -> float:
        return tokens / sum(split.tokens for split in self.training.splits)

    def go_on_from(self, cursor: Cursor) -> None:
        """Continue at `cursor`. Changed data restarts its document, and a changed mixture starts over."""
        if self.has_changed:
            sources = len(self.training.splits) if isinstance(self.training, MixturePacker) else 0
            cursor = cursor._replace(tokens=0) if len(cursor.sources) == sources else Cursor()
        self.training.cursor = cursor


class _Loader:
    """Finds and tokenises the data. All ranks call its methods together, and rank 0 looks for the files."""

    def __init__(self, options: Options, tokenizer: Tokenizer, run: Path | None = None) -> None:
        self.options, self.tokenizer = options, tokenizer
        self.run = run or (Path(options.out) if options.out else None)
        self.cache = Cache(options.cache, job=job.on_first(secrets.token_hex))

    def readings(self, requests: list[Request], apart: bool = False) -> list[Reading]:
        """One reading of all the requests together or, with `apart`, one reading for each."""
        ours = [self.cache.root, *([self.run] if self.run else [])]  # Never read these folders as data.
        found = job.on_first(
            lambda: sources.find_all(requests, ours) or [sources.standard_library()], patiently=True
        )
        options = self.options
        rules = options.ignore_fields, options.skip_bad_records, options.allow_template_drops
        return [Reading(x, self.tokenizer, *rules) for x in ([[x] for x in found] if apart else [found])]

    def training(
        self, began: Identity | None, tokens: int, evaluated: list[Source]
    ) -> tuple[list[Part], str | None]:
        """Returns the parts to train on, and the digest of their inputs. A resumed run keeps its tokens.

        `evaluated` holds the sources of `--eval-data`, to which `--exclude` applies too.
        """
        options, shares = self.options, _shares(self.options.data_weights)
        requests, read = _requests(options, options.data), partial(self.readings, apart=len(shares) > 1)
        corpora = self._without_reading(began, requests, read) if began else []
        if len(corpora) == len(shares):
            return [Part([], corpus, share) for corpus, share in zip(corpora, shares, strict=True)], None
        readings = read(requests)
        found = [source for x in readings for source in x.sources]
        sources.check_column(found)
        sources.check_globs(options.exclude, [*found, *evaluated])
        inputs = digest_of([x.inputs() for x in readings])
        corpora = self._kept(began) if began and began["data_inputs"] == inputs else []
        if not corpora:
            corpora = [self.cache.corpus(x) for x in readings]
            if not (began and migrate.began_with_whole_examples(began, corpora)):
                corpora = [self.cache.fitted(corpus, tokens) for corpus in corpora]
        return list(map(Part, (x.sources for x in readings), corpora, shares)), inputs

    def reading(self, names: tuple[str, ...], evaluation: bool) -> Reading:
        [found] = self.readings(_requests(self.options, names, evaluation))
        return found

    def part(self, found: Reading, evaluation: bool, tokens: int | None = None) -> Part:
        corpus = self.cache.corpus(found)
        fitted = self.cache.fitted(corpus, tokens) if tokens else corpus
        return Part(found.sources, fitted, share=None if evaluation else 1.0)

    def _without_reading(
        self, began: Identity, requests: list[Request], read: Callable[[list[Request]], list[Reading]]
    ) -> list[Corpus]:
        """The checkpoint's corpora if they were asked for, or if today's rules may not give them again."""
        if self.options.cached_data:
            corpora = self._kept(began)
            if not corpora:
                raise ValueError(
                    f"--cached-data needs the run's tokens, and {self.cache.root} lacks them. "
                    "Pass the run's own --cache, or drop --cached-data."
                )
            return corpora
        corpora = self._kept(began) if migrate.has_other_rules(began) else []
        if corpora and migrate.lacks_inputs(began):
            log.warning(
                "Resuming on the tokens that the run began with, in %s, without reading --data again. "
                "To read it anew, pass --accept-changed-data.",
                " and ".join(str(corpus.folder) for corpus in corpora),
            )
            return corpora
        return corpora if corpora and migrate.has_the_same_inputs(began, requests, read) else []

    def _kept(self, began: Identity) -> list[Corpus]:
        """The checkpoint's corpora if every rank's cache still has them all, or else none."""
        found = [self.cache.find(digest) for digest in corpora_in(began)]
        corpora = [corpus for corpus in found if corpus is not None]
        job.wait_for_all()
        return corpora if all(job.gather(len(corpora) == len(found))) else []


def load(
    options: Options,
    settings: Settings,
    tokenizer: Tokenizer,
    run: Path | None = None,
    began: Identity | None = None,
) -> Dataset:
    """`run` is the run's folder, by default `--out`. `began` is the identity in the resumed checkpoint."""
    if options.cached_data and options.accept_changed_data:
        raise ValueError(
            "--cached-data keeps the run's tokens, and --accept-changed-data does not. Drop one."
        )
    loader = _Loader(options, tokenizer, run)
    evaluated = loader.reading(options.eval_data, evaluation=True) if options.eval_data else None
    to_keep = None if options.accept_changed_data else began
    parts, inputs = loader.training(to_keep, settings.tokens, evaluated.sources if evaluated else [])
    identity = {"data": _digest(parts), "data_inputs": inputs, "data_rules": reading.VERSION}
    has_changed = began is not None and began["data"] != identity["data"]
    if began and has_changed:
        has_its_tokens = corpora_in(began) == corpora_in(identity)  # Then only the weights differ.
        could_be_the_rules = began["data_inputs"] == inputs or migrate.has_other_rules(began)
        _refuse_or_warn(options, could_be_the_rules and not has_its_tokens)
    elif began and (options.cached_data or migrate.has_other_rules(began)):
        identity = {key: began[key] for key in identity}

    shares = _shares(options.data_weights)
    training, held_out = zip(*(split(part.corpus, settings.held_out) for part in parts), strict=True)
    if evaluated:
        parts = [*parts, loader.part(evaluated, evaluation=True, tokens=settings.tokens)]
        held_out = (split(parts[-1].corpus, 0)[0],)
    if not migrate.has_other_rules(identity):
        overlap.refuse(parts, settings.held_out)
    if options.eval_every and not held_out[0]:
        raise ValueError("--eval-every has nothing to evaluate on. Pass --held-out or --eval-data.")
    report.log_summary(parts, sum(map(len, held_out)), settings.tokens)
    sequences = _packer(held_out, shares, settings.tokens, seed=0).one_epoch() if held_out[0] else ()
    packer = _packer(training, shares, settings.tokens, settings.seed)
    return Dataset(packer, list(islice(sequences, options.eval_sequences)), parts, identity, has_changed)


def corpus_of(
    names: tuple[str, ...],
    tokenizer: Tokenizer,
    options: Options,
    evaluation: bool = False,
    is_all_data: bool = True,
) -> Corpus:
    """The documents of `names` alone, read as `--data` or as `--eval-data` would be.

    With `is_all_data` the options are meant for no other data, so one that has no effect here is refused.
    """
    loader = _Loader(options, tokenizer)
    found = loader.reading(names, evaluation)
    if is_all_data:
        sources.check_column(found.sources)
        sources.check_globs(options.exclude, found.sources)
    part = loader.part(found, evaluation)
    report.log_summary([part], held_out=0, tokens=options.tokens or part.corpus.tokens)
    return part.corpus


def _requests(options: Options, names: tuple[str, ...], evaluation: bool = False) -> list[Request]:
    """The data to evaluate on is read as the first entry of `--data` is."""

    def nth(values: tuple[str, ...], index: int) -> str | None:
        value = values[index % len(values)] if values else "auto"
        return None if value == "auto" else value

    return [
        Request(
            name,
            split=options.eval_split if evaluation else nth(options.split, index),
            column=nth(options.text_column, 0 if evaluation else index),
            format=options.data_format,
            encoding=nth(options.encoding, 0 if evaluation else index),
            exclude=options.exclude,
            join=options.join,
            evaluation=evaluation,
        )
        for index, name in enumerate(names)
    ]


def _shares(weights: tuple[float, ...]) -> list[float]:
    return [weight / sum(weights) for weight in weights] or [1.0]


def _packer(splits: tuple[Split, ...], shares: list[float], tokens: int, seed: int) -> Packer:
    if len(splits) == 1:
        return Packer(splits[0], tokens, seed)
    return MixturePacker(list(splits), shares, tokens, seed)


def _digest(parts: list[Part]) -> str:
    """The digest of the tokens, whatever files they came from, with their shares in a mixture."""
    if len(parts) == 1:
        return parts[0].corpus.digest
    return " ".join(f"{part.corpus.digest}*{part.share:.9g}" for part in parts)


def corpora_in(identity: Identity) -> list[str]:
    """The digests of the corpora that a checkpoint was trained on."""
    return [part.partition("*")[0] for part in identity["data"].split()]


def _refuse_or_warn(options: Options, could_be_the_reading: bool) -> None:
    if options.accept_changed_data:
        log.warning(
            "Resuming on other tokens than the run began with. Some documents may repeat or be missed."
        )
        return
    hint = (
        " If it is unchanged, then its token cache is gone, or this ringflash reads it differently. "
        "In the latter case, --cached-data goes on with the cache."
    )
    cause = hint if could_be_the_reading else ""
    raise ValueError(
        f"the tokenised data is not what the run was trained on.{cause} Resume with the run's own --data, "
        "data options, tokenizer and --cache, or pass --accept-changed-data to go on with the data as it "
        "reads now."
    )
