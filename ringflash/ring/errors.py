"""What goes wrong between ranks, and how it is put into words."""

from collections.abc import Iterable, Mapping
from itertools import groupby


class RingMismatchError(ValueError):
    """The ranks of a ring passed different arguments to the same call."""


class RingFaultError(RuntimeError):
    """A rank died, or kept another waiting for longer than the ring's timeout."""


def named(ranks: Iterable[int]) -> str:
    """As in "rank 3", "ranks 0, 1 and 2" or "ranks 0 to 6 and 8"."""
    ranks, words = sorted(set(ranks)), []
    for _, run in groupby(enumerate(ranks), key=lambda item: item[1] - item[0]):
        numbers = [str(rank) for _, rank in run]
        words += numbers if len(numbers) < 4 else [f"{numbers[0]} to {numbers[-1]}"]
    listed = f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def camps(values: Mapping[int, str]) -> list[tuple[str, str]]:
    """Each value with the named ranks that hold it, the smallest camp first."""
    holders: dict[str, list[int]] = {}
    for rank, value in values.items():
        holders.setdefault(value, []).append(rank)
    ordered = sorted(holders.items(), key=lambda camp: (len(camp[1]), -camp[1][0]))
    return [(named(ranks), value) for value, ranks in ordered]


def differences(facts: Mapping[int, Mapping[str, str]]) -> list[str]:
    """A sentence for each field on which the ranks differ."""
    sentences = []
    for field in dict.fromkeys(field for theirs in facts.values() for field in theirs):
        (first, value), *others = camps({r: theirs[field] for r, theirs in facts.items() if field in theirs})
        if others:
            rest = "".join(f", and {ranks} {field}={theirs}" for ranks, theirs in others)
            sentences.append(f"{first} passed {field}={value}{rest}.")
    return sentences
