"""Turns the files of some sources into documents, and counts what is read and what is left out."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ringflash.commands.data.documents import (
    NO_TARGET,
    BadRecordError,
    Document,
    NeedsTrlError,
    Text,
    target_count,
)
from ringflash.commands.data.encoder import batches
from ringflash.commands.data.files import formats, text
from ringflash.commands.data.files.sources import File, Source
from ringflash.commands.data.records import kinds
from ringflash.commands.data.records.chats import Chat
from ringflash.commands.data.tally import Tally
from ringflash.commands.data.tokenizer import Tokenizer

VERSION = 6  # Raise it with any change that could give other documents: it is part of a cache's name.

_MAX_FAULTS_KEPT = 5
_MAX_FIELDS_KEPT = 50
_START_RECORDS = 8  # Two files that start with this many equal records hold the same data.


class _Record(NamedTuple):
    origin: str  # Its file, and its place there.
    content: Text | list[Document]


@dataclass(frozen=True)
class Reading:
    """Everything that decides which documents a corpus holds."""

    sources: list[Source]
    tokenizer: Tokenizer
    ignored_fields: tuple[str, ...] = ()
    skip_bad_records: bool = False
    allow_template_drops: bool = False

    def inputs(self) -> list[Any]:
        """Returns values that change whenever the files, the options or the tokenizer do."""
        sources = [
            [x.request.column, x.request.format, x.request.encoding, x.is_joined]
            + [[file.name, *file.stamp()] for file in x.files]
            for x in self.sources
        ]
        options = [sorted(self.ignored_fields), self.skip_bad_records, self.allow_template_drops]
        return [sources, self.tokenizer.fingerprint(), options]

    def documents(self, tally: Tally, file_done: Callable[[], None]) -> Iterator[Document]:
        records = (record for source in self.sources for record in self._of_source(source, tally, file_done))
        for batch in batches(records, _size):
            texts = [record.content for record in batch if isinstance(record.content, Text)]
            encoded = self.tokenizer.documents(texts) if texts else iter(())
            for record in batch:
                documents = [next(encoded)] if isinstance(record.content, Text) else record.content
                tally.without_targets += not documents
                for document in documents:
                    if targets := self._checked_targets(document, record.origin):
                        tally.count_document(len(document), targets, record.origin)
                        yield document
                    else:
                        tally.without_targets += 1

    def _of_source(self, source: Source, tally: Tally, file_done: Callable[[], None]) -> Iterator[_Record]:
        if source.is_joined:
            for block in text.joined(_with_names(source, file_done)):
                tally.count_record("text")
                yield _Record(source.name, Text(block))
            return
        for file in source.files:
            if file.format == formats.PROSE:
                for block in formats.prose(file.local(), source.request):
                    tally.count_record("text")
                    yield _Record(str(file), Text(block))
            else:
                yield from _unless_a_copy(self._of_records(file, source, tally), file, tally)
            file_done()

    def _of_records(self, file: File, source: Source, tally: Tally) -> Iterator[_Record]:
        column = source.request.column
        shapes: set[Any] = set()
        for place, row in formats.rows(file.local(), file.format, source.request):
            try:
                row = kinds.with_usual_names(self._fields(row, column), column)
                names, given = kinds.content_of(row, column)
                content = self._rendered(given, tally) if isinstance(given, Chat) else given
            except ValueError as error:
                self._pass_over(error, f"{file}, {place}", tally)
                continue
            tally.count_record(" and ".join(names))
            shape = (names, *row)
            if given and len(shapes) < _MAX_FIELDS_KEPT and shape not in shapes:
                shapes.add(shape)
                unread = [*tally.unread_fields, *kinds.unread(row, names, given)]
                tally.unread_fields = list(dict.fromkeys(unread))[:_MAX_FIELDS_KEPT]
            yield _Record(f"{file}, {place}", content)

    def _rendered(self, chat: Chat, tally: Tally) -> Text | list[Document]:
        if chat.empty_answers:
            tally.note("an empty answer, which is not learnt")
        return (
            self.tokenizer.rendered(chat, tally.note, self.allow_template_drops) if any(chat.targets) else []
        )

    def _fields(self, row: Any, column: str | None) -> dict[str, Any]:
        if isinstance(row, BadRecordError):
            raise row
        if not isinstance(row, dict):
            raise BadRecordError(f'a record is an object such as {{"text": "..."}}, and this is {row!r:.40}.')
        return kinds.without(row, self.ignored_fields, column) if self.ignored_fields else row

    def _pass_over(self, error: ValueError, where: str, tally: Tally) -> None:
        is_bad = isinstance(error, BadRecordError)
        if not (is_bad and self.skip_bad_records):
            is_worth_skipping = is_bad and not isinstance(error, NeedsTrlError)
            advice = " (--skip-bad-records passes over such records.)" if is_worth_skipping else ""
            raise ValueError(f"{where}: {error}{advice}") from None
        tally.bad_records += 1
        if len(tally.faults) < _MAX_FAULTS_KEPT:
            tally.faults.append(f"{where}: {error}")

    def _checked_targets(self, document: Document, origin: str) -> int:
        """Counts the targets. A token outside the vocabulary means a wrong tokenizer, so is never skipped."""
        if len(document) < 2:
            return 0
        largest, targets = int(document.max()), len(document) - 1
        if largest >= NO_TARGET:
            largest, targets = int((document & ~NO_TARGET).max()), target_count(document)
        if largest >= self.tokenizer.vocabulary:
            raise ValueError(
                f"{origin}: the token {largest} is outside the model's vocabulary "
                f"of {self.tokenizer.vocabulary:,}. Use the tokenizer that belongs to the model."
            )
        return targets


def read_twice(first: str, second: str) -> ValueError:
    same = f"{first} is named twice" if first == second else f"{first} and {second} hold the same data"
    return ValueError(
        f"{same}, so it would be read twice and could not be held out. Drop one, or leave it out of its "
        "folder with --exclude. To repeat data, use --data-weights."
    )


def _with_names(source: Source, file_done: Callable[[], None]) -> Iterator[tuple[str, Iterator[str]]]:
    for file in source.files:
        yield file.name, formats.prose(file.local(), source.request)
        file_done()


def _unless_a_copy(records: Iterator[_Record], file: File, tally: Tally) -> Iterator[_Record]:
    """Passes the records on, and refuses a file that starts with the same ones as an earlier file."""
    digest, count = hashlib.sha256(), 0
    for record in records:
        yield record
        content = record.content
        start = content.text.encode() if isinstance(content, Text) else b"".join(x.tobytes() for x in content)
        if start.strip():
            digest.update(hashlib.sha256(start).digest())
            count += 1
        if count == _START_RECORDS:
            break
    if count:
        key = digest.hexdigest()[:16]
        if key in tally.starts:
            raise read_twice(tally.starts[key], str(file))
        tally.starts[key] = str(file)
    yield from records


def _size(record: _Record) -> int:
    content = record.content
    return len(content.text) if isinstance(content, Text) else sum(map(len, content))
