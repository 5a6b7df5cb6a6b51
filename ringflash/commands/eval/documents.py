"""The documents whose loss `eval` measures. All models get the same tokens, and none from their training."""

import dataclasses
import heapq
import logging
import secrets

from ringflash.commands.data.cache import Cache
from ringflash.commands.data.documents import Document, target_count
from ringflash.commands.data.packing import Split, split
from ringflash.commands.data.tokenizer import Tokenizer
from ringflash.commands.eval import unseen
from ringflash.commands.eval.options import Options
from ringflash.commands.eval.recipe import FOR_READING
from ringflash.commands.loading import Pretrained
from ringflash.commands.train import dataset, model, recipe, settings
from ringflash.commands.train import options as training
from ringflash.distributed import job
from ringflash.integrations.hf.configs import context_of

log = logging.getLogger(__name__)


def longest(options: Options, models: list[Pretrained], tokens: int) -> list[Document]:
    """Take the longest documents, so that the same ones cover as many ranges of positions as possible."""
    is_runs_data = bool(options.recipe and not options.data)
    if is_runs_data:
        tokenizer, parts = _held_out_by(options)
    else:
        tokenizer = _tokenizer(options, models[0])
        corpus = dataset.corpus_of(
            options.data, tokenizer, _reading(options), evaluation=True, is_all_data=not options.recipe
        )
        parts = [split(corpus, 0)[0]]
    for other in models:
        _check_vocabulary(tokenizer, other, options.trust_remote_code)
    cache = Cache(options.cache, job=secrets.token_hex())
    places = job.on_first(lambda: unseen.places(parts, options.model, cache, is_runs_data), patiently=True)
    starts = (part[place][:tokens] for part, some in zip(parts, places, strict=True) for place in some)
    documents = heapq.nlargest(options.documents, filter(target_count, starts), key=len)
    if not documents:
        raise ValueError(f"no document has a target in its first {tokens:,} tokens. Raise --tokens.")
    least, most = f"{len(documents[-1]):,}", f"{len(documents[0]):,}"
    log.info("Measuring the longest %d, of %s to %s tokens.", len(documents), least, most)
    if len(documents[0]) < tokens:
        log.warning("No document has %s tokens, so the loss by position ends earlier.", f"{tokens:,}")
    return documents


def _reading(options: Options) -> training.Options:
    return training.Options(
        eval_data=options.data,
        eval_split=options.split,
        exclude=options.exclude,
        join=options.join,
        text_column=(options.text_column,) if options.text_column else (),
        data_format=options.data_format,
        encoding=(options.encoding,) if options.encoding else (),
        ignore_fields=options.ignore_fields,
        skip_bad_records=options.skip_bad_records,
        allow_template_drops=options.allow_template_drops,
        cache=options.cache,
    )


def _tokenizer(options: Options, first: Pretrained) -> Tokenizer:
    vocabulary = first.config.get_text_config().vocab_size
    of_recipe = recipe.read(options.recipe)[0].tokenizer if options.recipe else None
    tokenizer = Tokenizer(of_recipe or first.tokenizer_name, vocabulary, options.trust_remote_code)
    if options.chat_template:
        tokenizer.use_template(options.chat_template, options.trust_remote_code)
    return tokenizer


def _held_out_by(options: Options) -> tuple[Tokenizer, list[Split]]:
    """Read the recipe's data exactly as its run does, since that decides which documents are held out."""
    assert options.recipe
    run, _ = recipe.read(options.recipe)
    given = {name: getattr(options, name) for name in FOR_READING if getattr(options, name)}
    run = dataclasses.replace(run, **given)
    config = model.read_config(run)
    chosen = settings.resolve(run, None, True, True, context_of(config))
    if not chosen.held_out:
        raise ValueError(
            f"{options.recipe} has neither eval_data nor held_out, so its run trains on all its data. "
            "Pass other --data, or --tasks retrieval."
        )
    tokenizer = model.tokenizer_of(run, config)
    data = dataset.load(run, chosen, tokenizer)
    return tokenizer, [split(part.corpus, chosen.held_out)[1] for part in data.parts]


def _check_vocabulary(tokenizer: Tokenizer, other: Pretrained, trust_remote_code: bool) -> None:
    if other.tokenizer_name == tokenizer.name:
        return
    try:
        tokenizer.check_vocabulary(other.tokenizer_name, trust_remote_code)
    except ValueError:
        raise ValueError(
            f"{other.name} has another vocabulary than {tokenizer.name}, so their losses for each token "
            "cannot be compared. Evaluate them apart, or pass --tasks retrieval."
        ) from None
