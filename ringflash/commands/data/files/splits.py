"""Which of a dataset's files are in which split, by the rules of `datasets` and by the dataset's card.

The rules are applied to a list of names, which serves a folder and a repository on the Hub alike.
`datasets` has no public function for that, and this module is the only one to use its private one.
It takes a second to import, so only the functions that need it do.
"""

import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from fsspec.utils import glob_translate

from ringflash.base import textfiles

_MAX_CARD_CHARACTERS = 1 << 22
_MAX_CARD_VALUES = 500_000
_HELD_OUT = re.compile(
    r"(^|[\W\d_])(test(ing)?|val(id(ation)?)?|dev|eval(uation)?)([\W\d_]|$)", re.IGNORECASE
)

Splits = dict[str, list[str]]  # The file names in each split.


def of(names: list[str], card: Path | None, subset: str | None) -> tuple[Splits, list[str]]:
    """Returns the splits that the card or the file names give the subset, and the names in none of them."""
    from datasets.data_files import sanitize_patterns

    config = _config(card, subset)
    folder = config.get("data_dir") or "."

    def matching(patterns: Iterable[str]) -> list[str]:
        return _matching([posixpath.normpath(f"{folder}/{pattern}") for pattern in patterns], names)

    if "data_files" in config:
        return {str(split): matching(x) for split, x in sanitize_patterns(config["data_files"]).items()}, []
    inside = {posixpath.relpath(name, folder): name for name in matching(["**"])}
    found = {split: [inside[name] for name in held] for split, held in by_names(list(inside)).items()}
    assigned = {name for held in found.values() for name in held}
    return found, [name for name in inside.values() if name not in assigned]


def by_names(names: list[str]) -> Splits:
    """Returns the splits that the names themselves give, such as train/a.txt and wiki.test.tokens."""
    found: Splits = {}
    # `datasets` stops at the first rule that matches, so a folder test/ would hide a file valid.txt.
    while "train" not in found and (more := _by_first_rule(names)):
        for split, held in more.items():
            found.setdefault(split, []).extend(held)
        assigned = {name for held in more.values() for name in held}
        names = [name for name in names if name not in assigned]
    return found


def is_held_out(split: str) -> bool:
    return bool(_HELD_OUT.search(split))


def _by_first_rule(names: list[str]) -> Splits:
    from datasets.data_files import DEFAULT_PATTERNS_ALL, _get_data_files_patterns

    keys = {name: _as_the_rules_expect(name) for name in names}
    patterns = _get_data_files_patterns(lambda pattern: _matching([pattern], keys.values())) if names else {}
    if patterns == DEFAULT_PATTERNS_ALL:
        return {}
    matched = {str(split): set(_matching(some, keys.values())) for split, some in patterns.items()}
    return {split: [name for name in names if keys[name] in held] for split, held in matched.items()}


def _as_the_rules_expect(name: str) -> str:
    """The rules need small letters and a suffix. In test/train/a.txt, the outer folder alone must decide."""
    outer, _, rest = name.lower().partition("/")
    return f"{outer}/_" if rest and (outer == "train" or is_held_out(outer)) else f"{name.lower()}."


def _matching(patterns: list[str], names: Iterable[str]) -> list[str]:
    matchers = [re.compile(glob_translate(pattern)).match for pattern in patterns]
    return [name for name in names if any(matches(name) for matches in matchers)]


def _config(card: Path | None, subset: str | None) -> dict[str, Any]:
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    configs, header = MetadataConfigs(), _header_of(card) if card else ""
    if "\nconfigs:" in header:
        try:
            _check_size(header)
            configs = MetadataConfigs.from_dataset_card_data(DatasetCard(header).data)
        except (yaml.YAMLError, ValueError, TypeError) as error:
            raise ValueError(f"the header of {card} is not valid: {textfiles.one_line(error)}") from None
    if not configs and subset is None:
        return {}
    chosen = subset or configs.get_default_config_name()
    if chosen in configs:
        return configs[chosen]
    if not configs:
        raise ValueError(f"it has no subsets, so none named {subset!r}.")
    listed = ", ".join(list(configs)[:30]) + (", ..." if len(configs) > 30 else "")
    raise ValueError(f"choose a subset by adding :SUBSET to its name. It has {listed}.")


def _header_of(card: Path) -> str:
    """Returns the YAML between the first two lines of dashes. The rest may be data, in any encoding."""
    with textfiles.open_text(card, strict=False) as file:
        text = file.read(_MAX_CARD_CHARACTERS)
    header = re.match(r"\s*---[ \t]*\n.*?\n---", text, re.DOTALL)
    if not header and len(text) == _MAX_CARD_CHARACTERS and text.lstrip().startswith("---"):
        raise ValueError(f"the header of {card} is past the limit of {_MAX_CARD_CHARACTERS:,} characters.")
    return header[0] if header else ""


def _check_size(header: str) -> None:
    """A few lines of nested aliases can stand for billions of values, so count them before building any."""
    values, sizes, opened = 0, {}, []
    for event in yaml.parse(header, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = _MAX_CARD_VALUES  # Until it is closed, an alias of it would be endless.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > textfiles.MAX_NESTING:
            raise ValueError(f"it is {textfiles.TOO_DEEP}")
        if values > _MAX_CARD_VALUES:
            raise ValueError(f"with its aliases, it is past the limit of {_MAX_CARD_VALUES:,} values.")
