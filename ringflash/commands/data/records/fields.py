"""Checks on a record's fields, which all kinds of record share."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Any

from ringflash.base import textfiles
from ringflash.commands.data.documents import BadRecordError, NeedsTrlError

MAX_RECORD_CHARACTERS = 1 << 26

_LOSS_WORDS = re.compile(
    r"(^|_)(mask|masks|masked|loss_weights?|(sample|token|label)_weights?|loss_scale)$"
    r"|^(weights?|loss|shift_labels|train_detail|train_on_\w+)$",
    re.IGNORECASE,
)


@lru_cache(maxsize=1024)
def decides_loss(name: str) -> bool:
    """Whether a field of this name says which tokens count, or how much."""
    return bool(_LOSS_WORDS.search(name))


def refuse_unused(names: Iterable[str], used: Collection[str], advice: str) -> None:
    for name in names:
        if decides_loss(name) and name not in used:
            raise BadRecordError(f"{name} would decide the loss, and cannot be used here. {advice}")


def needs_trl(problem: str, trainer: str) -> NeedsTrlError:
    return NeedsTrlError(
        f"{problem}, which `ringflash train` does not train on. TRL does, over a ring: "
        f"`from ringflash.integrations.trl import {trainer}`. See docs/trl.md."
    )


def not_text(problem: str, is_image: bool) -> BadRecordError:
    if is_image:
        return needs_trl(problem, "SFTTrainer")
    return BadRecordError(f"{problem}, and only text can be trained on.")


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def agreed(fields: dict[str, Any]) -> Any:
    """The value of fields that are other names for one thing, or None if all are empty. They must agree."""
    given = [(name, value) for name, value in fields.items() if value]
    for (name, value), (other, its_value) in pairwise(given):
        if value != its_value:
            raise BadRecordError(f"{name} and {other} differ, and only one can be read. Keep one.")
    return given[0][1] if given else None


def checked_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise BadRecordError(f"{name} must be a string, and is {value!r:.40}.")
    if len(value) > MAX_RECORD_CHARACTERS:
        raise BadRecordError(f"{name} is past the limit of {MAX_RECORD_CHARACTERS:,} characters.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise BadRecordError(f"{name} holds half a character, {value[error.start]!r}.") from None
    return value


def structured(value: Any, name: str) -> Any:
    """Parses a list or an object that is stored as a string of JSON, as in tables and many JSON files."""
    if not isinstance(value, str):
        return value
    try:
        return textfiles.parse_json(value, name) if value.strip() else None
    except ValueError as error:
        raise BadRecordError(str(error)) from None


def as_number(value: Any) -> float | None:
    """Reads a number or a flag, which a table may store as a string such as "0.0" or "FALSE"."""
    word = str(value).strip().lower()
    try:
        return float({"false": "0", "no": "0", "true": "1", "yes": "1"}.get(word, word.replace(",", ".")))
    except ValueError:
        return None


def switch(value: Any, name: str) -> bool:
    """Reads a weight or a flag. A token is either a target or not, so a weight must be 0 or 1."""
    number = as_number(value)
    if number not in (0, 1):
        raise BadRecordError(
            f"{name} is {value!r:.40}, and only 0 and 1 can be used. To weigh data, use --data-weights."
        )
    return number == 1
