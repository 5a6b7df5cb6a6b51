"""Opening what older releases stored. The rest of the package knows only today's formats.

Release 0.1 wrote checkpoints in format 1. It also read data and `rope_scaling` differently, and trained
vision towers. Its successor too had other rules for reading data. A run that either began must go on as it
began, even once its checkpoints have today's format.
Run folders, token caches and tuning files are still in their first format, so they need nothing here.
"""

import copy
import json
import logging
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
from torch import nn

from ringflash.commands.data import reading
from ringflash.commands.data.cache import Corpus, digest_of
from ringflash.commands.data.files.request import ALL_SPLITS, Request
from ringflash.commands.data.reading import Reading
from ringflash.commands.train.checkpoint import pieces
from ringflash.commands.train.settings import UNKNOWN_SCHEDULER, Settings

Record = dict[str, Any]

log = logging.getLogger(__name__)


def upgraded(index: Record, checkpoint: Path) -> tuple[Record, Callable[[Path], Iterator[pieces.Piece]]]:
    """A checkpoint's index with today's keys, and the function that lists the pieces in its files."""
    index = index | {"identity": {"data_rules": None, "origin": None} | index["identity"]}
    if index["format"] < 3:
        index = _with_what_was_logged(index, checkpoint.parent.parent / "metrics.jsonl")
    if index["format"] == 1:
        return index | {"identity": index["identity"] | {"data_inputs": None, "frozen": None}}, _whole_tensors
    return index, pieces.listed_in


def restore_rope(config: Any, identity: Record) -> bool:
    """Give `config` the saved RoPE if release 0.1 began the run. Returns whether it did."""
    if not _began_in_0_1(identity):
        return False
    text, saved = config.get_text_config(), identity["model"].get("text_config", identity["model"])
    for key in ("rope_parameters", "max_position_embeddings"):
        setattr(text, key, copy.deepcopy(saved[key]))
    log.info("RoPE is as the run began with it, whatever --rope-scaling says: %s.", text.rope_parameters)
    return True


def has_other_rules(identity: Record) -> bool:
    """Whether the run began under other rules for choosing and reading files than today's."""
    return identity["data_rules"] != reading.VERSION


def lacks_inputs(identity: Record) -> bool:
    """Whether the checkpoint has nothing to compare `--data` with, apart from its tokens."""
    return _began_in_0_1(identity)


def has_the_same_inputs(
    identity: Record, requests: list[Request], read: Callable[[list[Request]], list[Reading]]
) -> bool:
    """Whether these are the very files, options and tokenizer that an earlier release hashed.

    It read some folders whole, or by their only split, where today that must be asked for.
    """
    if any(request.join or request.encoding for request in requests):
        return False
    for split in (None, ALL_SPLITS, "train", "test", "validation"):
        asked = [x._replace(split=x.split or split) if _may_have_splits(x) else x for x in requests]
        with suppress(ValueError):  # Today's rules may refuse the choice.
            if digest_of([_inputs_as_released(x) for x in read(asked)]) == identity["data_inputs"]:
                return True
    return False


def began_with_whole_examples(identity: Record, corpora: list[Corpus]) -> bool:
    """Whether the run began on these corpora as they are. Earlier releases did not cut long examples."""
    return has_other_rules(identity) and all(corpus.digest in identity["data"] for corpus in corpora)


def is_built_in_model(identity: Record, tokenizer: str | None) -> bool:
    """Whether a checkpoint that names no base is of the default Llama. It reads bytes, or `tokenizer`."""
    config = identity["model"]
    has_no_special_tokens = config.get("bos_token_id") is None and config.get("eos_token_id") is None
    is_tokenizer_known = bool(tokenizer) or config.get("vocab_size") == 256
    return config["model_type"] == "llama" and has_no_special_tokens and is_tokenizer_known


def drew_frozen_weights(identity: Record, missing: Collection[str], saved: Collection[str]) -> bool:
    """Earlier releases drew a tower that the base lacks at random, so its fingerprint cannot be matched."""
    return identity["origin"] is None and any(name not in saved for name in missing)


def unfreeze_saved_weights(model: nn.Module, saved: Collection[str]) -> None:
    """Keep training every weight that the checkpoint holds, which for release 0.1 includes the towers."""
    for name, parameter in model.named_parameters():
        if name in saved:
            parameter.requires_grad_()


def _with_what_was_logged(index: Record, metrics: Path) -> Record:
    """Add what format 3 records: the tokens trained on, the routers' loss, and any DeepSpeed scheduler.

    A scheduler shows in the logged learning rate. A step that was not logged counts as a full one.
    """
    rows = {}
    for line in metrics.read_bytes().splitlines() if metrics.exists() else ():
        with suppress(ValueError, KeyError):  # A kill may have cut a line short.
            row = json.loads(line)
            rows[row["step"]] = {"tokens": row["tokens"], "lr": row["lr"]}
    step, settings = index["step"], Settings(**index["settings"])
    full_step = {"tokens": settings.batch * settings.tokens}
    tokens = sum(rows.get(n, full_step)["tokens"] for n in range(1, step + 1))
    last_two = rows.keys() & {step - 1, step}  # At its peak, any schedule has the same rate.
    has_own_schedule = all(math.isclose(rows[n]["lr"], settings.lr_at(n)) for n in last_two)
    text = index["identity"]["model"].get("text_config") or index["identity"]["model"]
    coefficient = text.get("router_aux_loss_coef") or text.get("aux_loss_coef") or 0.0
    added = {
        "router_loss": coefficient if text.get("output_router_logits") else 0.0,
        "scheduler": {} if has_own_schedule else UNKNOWN_SCHEDULER,
    }
    return index | {"tokens": tokens, "settings": index["settings"] | added}


def _may_have_splits(request: Request) -> bool:
    return not Path(request.name).is_file()


def _inputs_as_released(of: Reading) -> list[Any]:
    files = [[source.request.column, *file.stamp()] for source in of.sources for file in source.files]
    return [files, of.tokenizer.fingerprint(), sorted(of.ignored_fields), of.skip_bad_records]


def _began_in_0_1(identity: Record) -> bool:
    return identity["data_inputs"] is None


def _whole_tensors(path: Path) -> Iterator[pieces.Piece]:
    """Format 1 stores each tensor whole, under its own name and without a checksum."""
    with safetensors.safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118
            yield pieces.Piece(key, range(math.prod(file.get_slice(key).get_shape())), path, key, None)
