"""Shuffling documents and packing them into sequences, in memory that no corpus increases."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringflash.ring.batch import IGNORED
from ringflash.training.data.cache import Corpus, is_example
from ringflash.training.data.tokenizer import NO_TARGET, Document

Sequence = list[Document]

# What a ring with no sequence of its own computes, to keep in step with the others.
FILLER: Sequence = [np.full(2, NO_TARGET)]


class Cursor(NamedTuple):
    """A place in the endless stream: whole documents passed, and tokens of the next."""

    documents: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Split:
    """Some of a corpus's documents: the given places of one fixed shuffle."""

    corpus: Corpus
    places: range

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Document:
        return self.corpus[shuffled(self.places[index], len(self.corpus), "split")]


def split(corpus: Corpus, held_out: float) -> tuple[Split, Split]:
    """The documents to train on and those held out, which do not depend on the run's seed."""
    if held_out and len(corpus) < 2:
        raise ValueError(
            "held_out sets whole documents aside, and the data is one document. "
            "Split it into several files, or pass --eval-data."
        )
    count = min(max(1, round(held_out * len(corpus))), len(corpus) - 1) if held_out else 0
    return Split(corpus, range(count, len(corpus))), Split(corpus, range(count))


class Packer:
    """Sequences of `tokens` tokens for ever, the documents in a new order in each epoch.

    Text is cut where a sequence is full and goes on in the next. An example with a prompt starts
    a new sequence instead, unless it is longer than one.
    """

    def __init__(self, documents: Split, tokens: int, seed: int) -> None:
        self.cursor = Cursor()
        self._documents = documents
        self._tokens = tokens
        self._seed = seed

    @property
    def epochs(self) -> float:
        return self.cursor.documents / len(self._documents)

    def take(self, count: int) -> list[Sequence]:
        return [self._sequence() for _ in range(count)]

    def one_epoch(self) -> Iterator[Sequence]:
        while self.epochs < 1:
            yield self._sequence(wrap=False)

    def _sequence(self, wrap: bool = True) -> Sequence:
        pieces: Sequence = []
        room = self._tokens
        while room and (wrap or self.epochs < 1):
            passed, offset = self.cursor
            rest = self._document(passed)[offset:]
            if pieces and len(rest) > room and is_example(rest[: self._tokens]):
                break
            pieces.append(rest[:room])
            self.cursor = Cursor(passed, offset + room) if len(rest) > room else Cursor(passed + 1)
            room -= len(pieces[-1])
        return pieces

    def _document(self, number: int) -> Document:
        epoch, place = divmod(number, len(self._documents))
        return self._documents[shuffled(place, len(self._documents), f"{self._seed} {epoch}")]


def shuffled(index: int, size: int, key: str) -> int:
    """Where the permutation of `range(size)` that `key` names sends `index`, without storing it.

    A Feistel network permutes the next power of four, and is reapplied until it lands in range.
    """
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(4):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        if (index := left << bits | right) < size:
            return index


def collate(sequences: list[Sequence]) -> dict[str, Tensor]:
    """One packed row, as `Ring.shard` takes it: positions start again with each document."""
    pieces = [piece for sequence in sequences for piece in sequence] or FILLER
    marked = np.concatenate(pieces)
    ids = (marked & ~NO_TARGET).astype(np.int64)
    row = {
        "input_ids": ids,
        "labels": np.where(marked < NO_TARGET, ids, IGNORED),
        "position_ids": np.concatenate([np.arange(len(piece)) for piece in pieces]),
    }
    return {name: torch.from_numpy(values)[None] for name, values in row.items()}


def count_targets(sequences: list[Sequence]) -> int:
    return sum(int((piece[1:] < NO_TARGET).sum()) for sequence in sequences for piece in sequence)


def count_tokens(sequences: list[Sequence]) -> int:
    return sum(len(piece) for sequence in sequences for piece in sequence)
