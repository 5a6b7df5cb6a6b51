"""The tokenised corpus: written once, then memory-mapped by every rank of every run."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray
from rich import progress
from rich.console import Console

from ringflash.base import textfiles
from ringflash.commands import storage
from ringflash.commands.data import reading
from ringflash.commands.data.documents import Document, is_example, target_count
from ringflash.commands.data.reading import Reading
from ringflash.commands.data.tally import Tally

FORMAT = 1

_SUMMARY, _TOKENS, _EDGES = "corpus.json", "tokens.bin", "edges.bin"
_CHUNK_DOCUMENTS = 1 << 16


class Corpus:
    """A cache entry. `corpus[i]` is a document."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            summary = storage.read_record(folder / _SUMMARY, FORMAT)
            self.digest: str = summary["digest"]
            self.tokens: int = summary["tokens"]
            self.longest_example: int = summary["longest_example"]
            self.tally = Tally(**summary["tally"]) if "tally" in summary else None  # Release 0.1 kept none.
            count = summary["documents"]
        except storage.LaterFormatError:
            raise
        except (ValueError, KeyError, TypeError, FileNotFoundError):
            raise self._damaged(_SUMMARY) from None
        self._ids = self._mapped(_TOKENS, "<u4", self.tokens)
        self._edges = self._mapped(_EDGES, "<i8", count + 1)

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: int) -> Document:
        return self._ids[self._edges[index] : self._edges[index + 1]]

    def lengths(self) -> Iterator[NDArray[np.int64]]:
        """Yields the documents' lengths in chunks, so that memory does not grow with the corpus."""
        for start in range(0, len(self), _CHUNK_DOCUMENTS):
            yield np.diff(self._edges[start : start + _CHUNK_DOCUMENTS + 1])

    def verify(self) -> None:
        """Reads the whole corpus, and raises an error if it no longer matches its digest."""
        if self._edges[0] or self._edges[-1] != self.tokens or any(x.min() < 1 for x in self.lengths()):
            raise self._damaged(_EDGES)
        digest, end = hashlib.sha256(), 0
        with open(self.folder / _TOKENS, "rb") as ids:
            for length in (length for some in self.lengths() for length in some.tolist()):
                end += length
                digest.update(ids.read(4 * length) + end.to_bytes(8, "little"))
        if digest.hexdigest() != self.digest:
            raise self._damaged(_TOKENS)

    def _mapped(self, name: str, dtype: str, count: int) -> NDArray[Any]:
        try:
            return np.asarray(np.memmap(self.folder / name, dtype, "r", shape=count))
        except (ValueError, FileNotFoundError):
            raise self._damaged(name) from None

    def _damaged(self, name: str) -> ValueError:
        return ValueError(
            f"{self.folder / name} is damaged. Delete its folder, and the data will be tokenised again."
        )


class Cache:
    """A folder of corpora. `job` is the same on all ranks, so that only one checks each copy of a corpus."""

    def __init__(self, folder: str | None, job: str) -> None:
        self.root = Path(folder) if folder else textfiles.cache_folder("data")
        self._job = job

    def corpus(self, of: Reading) -> Corpus:
        """Tokenises the reading's files, unless that has been done."""
        key = [FORMAT, reading.VERSION, of.tokenizer.trl_version(), of.inputs()]
        return self._entry(key, lambda folder: _build(of, folder))

    def fitted(self, corpus: Corpus, tokens: int) -> Corpus:
        """Returns the corpus with each example cut to one sequence, so that no target loses its prompt."""
        if corpus.longest_example <= tokens:
            return corpus
        return self._entry([corpus.folder.name, tokens], lambda folder: _build_fitted(corpus, tokens, folder))

    def find(self, digest: str) -> Corpus | None:
        """Finds the corpus with this digest, whichever files it was made from."""
        for summary in sorted(self.root.glob(f"[!.]*/{_SUMMARY}")):
            if os.access(summary, os.R_OK) and digest.encode() in summary.read_bytes():
                return self._checked(summary.parent)
        return None

    def _entry(self, key: Any, build: Callable[[Path], None]) -> Corpus:
        """The first process to ask for an entry builds it while the others wait."""
        self.root.mkdir(parents=True, exist_ok=True)
        folder = self.root / digest_of(key)[:32]
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                with storage.new_folder(folder) as draft:
                    build(draft)
                folder.with_suffix(".checked").write_text(self._job)
        return self._checked(folder)

    def _checked(self, folder: Path) -> Corpus:
        corpus, mark = Corpus(folder), folder.with_suffix(".checked")
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not mark.exists() or mark.read_bytes() != self._job.encode():
                corpus.verify()
                mark.unlink(missing_ok=True)  # Another user may own it, so it cannot be overwritten.
                mark.write_text(self._job)
        return corpus


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _build(of: Reading, folder: Path) -> None:
    tally = Tally()
    _write(_with_progress(of, tally), tally, folder)
    if not tally.documents:
        cause = "a document needs two tokens or more, and one after the first that is not masked."
        if tally.bad_records and not tally.records:
            cause = f"all {tally.bad_records:,} records are bad. The first is {tally.faults[0]}"
        elif not tally.records:
            cause = "it is empty, or holds only a header."
        raise ValueError(f"the data ({of.sources[0].name}) has no document with a target: {cause}")


def _build_fitted(corpus: Corpus, tokens: int, folder: Path) -> None:
    whole = corpus.tally or Tally()
    tally = dataclasses.replace(whole, documents=0, targets=0, longest=[])
    origins = {index: origin for _, index, origin in whole.longest}

    def fitted() -> Iterator[Document]:
        for index in range(len(corpus)):
            document = corpus[index]
            if len(document) > tokens and is_example(document):
                tally.long_examples += 1
                document = document[:tokens]
            if targets := target_count(document):
                tally.count_document(len(document), targets, origins.get(index, f"document {index + 1:,}"))
                yield document
        tally.lost_targets = whole.targets - tally.targets

    _write(fitted(), tally, folder)
    if not tally.documents:
        raise ValueError(
            f"no example has a target in its first {tokens:,} tokens, and the longest has "
            f"{corpus.longest_example:,}. Raise --tokens."
        )


def _with_progress(of: Reading, tally: Tally) -> Iterator[Document]:
    columns = (
        progress.TextColumn("Tokenising"),
        progress.BarColumn(),
        progress.TextColumn(
            "{task.completed:,} of {task.total:,} files, {task.fields[tally].targets:,} targets"
        ),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=sum(len(source.files) for source in of.sources), tally=tally)
        yield from of.documents(tally, file_done=lambda: bar.advance(task))


def _write(documents: Iterable[Document], tally: Tally, folder: Path) -> None:
    """Writes a cache entry. `tally` is filled as the documents are made."""
    digest = hashlib.sha256()
    count = tokens = longest_example = 0
    with open(folder / _TOKENS, "wb") as ids, open(folder / _EDGES, "wb") as edges:
        edges.write(bytes(8))
        for document in documents:
            count, tokens = count + 1, tokens + len(document)
            if len(document) > longest_example and is_example(document):
                longest_example = len(document)
            content, edge = document.astype("<u4", copy=False).tobytes(), tokens.to_bytes(8, "little")
            ids.write(content)
            edges.write(edge)
            digest.update(content + edge)
    summary = {
        "format": FORMAT,
        "documents": count,
        "tokens": tokens,
        "longest_example": longest_example,
        "digest": digest.hexdigest(),
        "tally": dataclasses.asdict(tally),
    }
    (folder / _SUMMARY).write_text(json.dumps(summary))
