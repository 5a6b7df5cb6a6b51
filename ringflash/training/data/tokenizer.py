"""Turning records into documents: arrays of token ids, with those that are no target marked."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import tokenizers
import transformers
from numpy.typing import NDArray

from ringflash.ring.batch import IGNORED
from ringflash.training.data.records import Record

Document = NDArray[np.uint32]

NO_TARGET = np.uint32(1 << 31)  # Set on a token that the model reads but need not predict.
BYTES = "bytes"

_BATCH_CHARACTERS = 1 << 20
_BATCH_RECORDS = 1024
_BYTE_VOCABULARIES = range(256, 1025)
_BYTE_CHAT = (
    "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

log = logging.getLogger(__name__)


class Tokenizer:
    """A Transformers tokenizer, held to a model's vocabulary."""

    def __init__(self, name: str, vocabulary: int, trust_remote_code: bool = False) -> None:
        self.name = name
        self.vocabulary = vocabulary
        self._inner = _load(name, trust_remote_code)

    @classmethod
    def of_model(cls, model: str | None, vocabulary: int, trust_remote_code: bool) -> "Tokenizer":
        """The model's own. A toy model that has none reads bytes."""
        if model is not None and _lacks_tokenizer(model) and vocabulary in _BYTE_VOCABULARIES:
            log.warning("%s holds no tokenizer, so text is read as bytes.", model)
            model = None
        return cls(model or BYTES, vocabulary, trust_remote_code)

    def documents(self, records: Iterable[Record]) -> Iterator[Document]:
        """The records' documents, in order, without those too short to hold a target."""
        for batch in _batches(records):
            texts = iter(self._texts([record for record in batch if record.kind == "text"]))
            for record in batch:
                document = next(texts) if record.kind == "text" else self._structured(record)
                if len(document) > 1:
                    self._check_vocabulary(int((document & ~NO_TARGET).max()), record.where)
                    yield document

    def fingerprint(self) -> str:
        """Differs between tokenizers that could give different documents."""
        parts: list[Any] = [self.vocabulary]
        if (inner := self._inner) is not None:
            rules = inner.backend_tokenizer.to_str() if inner.is_fast else inner.get_vocab()
            parts += [rules, inner.chat_template, inner.bos_token_id, inner.eos_token_id]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def save(self, folder: Path, context: int) -> None:
        if self._inner is not None:
            self._inner.model_max_length = context
            self._inner.save_pretrained(folder)

    def _texts(self, records: list[Record]) -> list[Document]:
        texts = [record.fields["text"] for record in records]
        if self.name == BYTES or not texts:
            return [np.frombuffer(text.encode(), np.uint8).astype(np.uint32) for text in texts]
        inner = self._for_text(records[0].where)
        rows = inner(texts, return_attention_mask=False, verbose=False)["input_ids"]
        end = [] if inner.eos_token_id is None else [inner.eos_token_id]
        rows = [row if row[-1:] == end else row + end for row in rows]
        return [np.array(row if text else [], np.uint32) for row, text in zip(rows, texts, strict=True)]

    def _structured(self, record: Record) -> Document:
        if record.kind == "input_ids":
            return self._given_ids(record)
        try:
            return _conversation(self._for_text(record.where), record)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"{record.where}: the chat template refuses it: {error}") from None

    def _given_ids(self, record: Record) -> Document:
        ids = _integers(record, "input_ids")
        labels = _integers(record, "labels") if "labels" in record.fields else ids
        real = _integers(record, "attention_mask") if "attention_mask" in record.fields else ids | 1
        self._check_vocabulary(int(ids.min(initial=0)), record.where)
        self._check_vocabulary(int(ids.max(initial=0)), record.where)
        if ((labels != ids) & (labels != IGNORED)).any():
            raise ValueError(f"{record.where}: each label must equal its own token, unshifted, or be -100.")
        return _marked(ids, targets=labels == ids)[real != 0]

    def _check_vocabulary(self, token: int, where: str) -> None:
        if not 0 <= token < self.vocabulary:
            raise ValueError(
                f"{where}: the token {token} is outside the model's vocabulary of "
                f"{self.vocabulary:,}. Use the tokenizer that belongs to the model."
            )

    def _for_text(self, where: str) -> Any:
        if self._inner is None:
            raise ValueError(
                f"{where} holds text, and {self.name} no tokenizer. "
                f"Pass --tokenizer NAME_OR_FOLDER, or --tokenizer {BYTES}."
            )
        return self._inner


def _load(name: str, trust_remote_code: bool) -> Any:
    if name == BYTES:
        return _byte_tokenizer()
    if _lacks_tokenizer(name):
        return None  # Data that is already tokenised needs none.
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)


def _lacks_tokenizer(name: str) -> bool:
    folder = Path(name)
    return folder.is_dir() and not any(
        file.name.startswith(("tokenizer", "vocab")) for file in folder.iterdir()
    )


def _byte_tokenizer() -> Any:
    """Token `b` is the byte `b`: with no other vocabulary, every character falls back to bytes."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.ByteFallback()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=_BYTE_CHAT)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Texts go to the tokenizer in batches, which it spreads over the cores."""
    batch: list[Record] = []
    characters = 0
    for record in records:
        batch.append(record)
        characters += len(record.fields["text"]) if record.kind == "text" else _BATCH_CHARACTERS
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_RECORDS:
            yield batch
            batch, characters = [], 0
    yield batch


def _integers(record: Record, key: str) -> NDArray[np.int64]:
    values = record.fields[key]
    if not isinstance(values, list) or not set(map(type, values)) <= {int}:
        raise ValueError(f"{record.where}: {key} must be a flat list of whole numbers.")
    if len(values) != len(record.fields["input_ids"]):
        raise ValueError(f"{record.where}: {key} and input_ids differ in length.")
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise ValueError(f"{record.where}: {key} holds a number too large for a token.") from None


def _marked(ids: Any, targets: NDArray[np.bool_]) -> Document:
    document = np.array(ids, np.uint32)
    document[~targets] |= NO_TARGET
    return document


def _conversation(inner: Any, record: Record) -> Document:
    """The conversation in the model's chat template, with only the answers as targets."""
    if not inner.chat_template or not inner.is_fast:
        raise ValueError(
            f"{record.where} holds messages, which need a fast tokenizer with a chat template. "
            "Pass that of the model's instruction-tuned version as --tokenizer."
        )
    messages = record.fields["messages"]

    def render(turns: int, prompt: bool = False) -> str:
        return inner.apply_chat_template(
            messages[:turns],
            tools=record.fields.get("tools"),
            add_generation_prompt=prompt,
            tokenize=False,
        )

    text = render(len(messages))
    encoded = inner(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = np.array(encoded["offset_mapping"]).T
    special = [index for index, token in inner.added_tokens_decoder.items() if token.special]
    special_ends = ends[np.isin(encoded["input_ids"], special)]
    targets = np.zeros(len(ends), bool)
    for turn in (i for i in range(1, len(messages)) if messages[i]["role"] == "assistant"):
        question, answered = render(turn, prompt=True), render(turn + 1).rstrip()
        # Some templates write the last answer differently; an earlier one ends at a special token.
        end = [len(answered)] if text.startswith(answered) else special_ends[special_ends > len(question)]
        if not text.startswith(question) or not len(end):
            raise ValueError(
                f"{record.where}: the chat template does not show where message {turn + 1} lies. "
                "Tokenise the data yourself, as input_ids with labels."
            )
        targets |= (ends > len(question)) & (starts < end[0])
    return _marked(encoded["input_ids"], targets)
