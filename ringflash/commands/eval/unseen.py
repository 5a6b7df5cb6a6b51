"""Which of the documents to evaluate on a run was trained on, by the tokens in its cache."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ringflash.commands import storage
from ringflash.commands.data.cache import Cache
from ringflash.commands.data.documents import NO_TARGET, Document, is_example
from ringflash.commands.data.packing import Split, split
from ringflash.commands.train import dataset
from ringflash.commands.train.checkpoint.load import Checkpoint, latest

log = logging.getLogger(__name__)


def places(parts: list[Split], names: Iterable[str], cache: Cache, is_runs_data: bool) -> list[list[int]]:
    """For each part, the places of the documents that none of these models' runs was trained on."""
    left = [list(range(len(part))) for part in parts]
    for name in names:
        checkpoint = _last_checkpoint_of(name)
        if not checkpoint:
            continue
        before = sum(map(len, left))
        trained = _training_splits(name, checkpoint, parts, cache, is_runs_data)
        left = _without(parts, left, trained, checkpoint.settings.tokens)
        if not any(left):
            raise ValueError(
                f"{name} was trained on all of this data, so its loss would say nothing of new text. "
                "Pass other --data, or --tasks retrieval."
            )
        if seen := before - sum(map(len, left)):
            log.info("%s was trained on %s of these documents, which are left out.", name, f"{seen:,}")
    return left


def _last_checkpoint_of(model: str) -> Checkpoint | None:
    """The last checkpoint of the run whose folder holds the model, at any depth."""
    if not Path(model).is_dir():
        return None
    folder = Path(model).resolve()
    run = next(filter(storage.is_run, (folder, *folder.parents)), None)
    return latest(run) if run else None


def _training_splits(
    name: str, checkpoint: Checkpoint, parts: list[Split], cache: Cache, is_runs_data: bool
) -> list[Split]:
    digests = dataset.corpora_in(checkpoint.identity)
    if not all(cache.find(digest) is not None for digest in digests):
        for part in parts:  # The run may have been trained on this very data, with its long examples cut.
            with suppress(ValueError):
                cache.fitted(part.corpus, checkpoint.settings.tokens)
    corpora = [corpus for corpus in map(cache.find, digests) if corpus is not None]
    if len(corpora) < len(digests):
        if is_runs_data:
            raise ValueError(
                f"{name} was trained on other tokens than the recipe gives now, and {cache.root} lacks them, "
                "so it is not known what it held out. Pass the run's own --cache, or other --data."
            )
        log.warning("%s lacks the tokens of %s, so the data is not compared with them.", cache.root, name)
    return [split(corpus, checkpoint.settings.held_out)[0] for corpus in corpora]


def _without(parts: list[Split], left: list[list[int]], trained: list[Split], tokens: int) -> list[list[int]]:
    unseen = defaultdict(list)
    for number, part in enumerate(parts):
        for place in left[number]:
            unseen[_key(part[place], tokens)].append((number, place))
    for documents in trained:
        for place in range(len(documents)):
            unseen.pop(_key(documents[place], tokens), None)
    found: list[list[int]] = [[] for _ in parts]
    for number, place in sorted(pair for pairs in unseen.values() for pair in pairs):
        found[number].append(place)
    return found


def _key(document: Document, tokens: int) -> bytes:
    """An example counts by its first `tokens`, since a run cuts it there."""
    kept = document[:tokens] if is_example(document) else document
    return hashlib.sha256((kept & ~NO_TARGET).tobytes()).digest()
