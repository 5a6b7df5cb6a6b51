"""A model's tokenizer, which turns text and chats into documents."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers

from ringflash.base import textfiles
from ringflash.commands import model_files
from ringflash.commands.data.documents import NO_TARGET, BadRecordError, Document, Text
from ringflash.commands.data.encoder import Encoder
from ringflash.commands.data.records.chats import Chat
from ringflash.commands.data.templates import PROBE, PublishedTemplate

BYTES = "bytes"

_MAX_CONFIG_CHARACTERS = 1 << 24  # A tokenizer_config.json lists every added token.
_BYTE_VOCABULARIES = range(256, 1025)
_BYTE_CHAT = (
    "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_TOOL_CALL: dict[str, Any] = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}],
}

log = logging.getLogger(__name__)


class Tokenizer:
    """A Transformers tokenizer, and the size of the model's vocabulary that its ids must fit."""

    def __init__(self, name: str, vocabulary: int, trust_remote_code: bool = False) -> None:
        self.name = name
        self.vocabulary = vocabulary
        self._inner = _load(name, trust_remote_code)
        self._templates: dict[str, PublishedTemplate] = {}

    @classmethod
    def of_model(cls, model: str | None, vocabulary: int, trust_remote_code: bool) -> "Tokenizer":
        """Loads the model's own tokenizer. A toy model that has none reads bytes."""
        if model is not None and model_files.lacks_tokenizer(model) and vocabulary in _BYTE_VOCABULARIES:
            log.warning("%s holds no tokenizer, so text is read as bytes.", model)
            model = None
        return cls(model or BYTES, vocabulary, trust_remote_code)

    def check_vocabulary(self, model: str, trust_remote_code: bool) -> None:
        """Refuses a tokenizer whose ids mean other text than the model has learnt for them.

        Added tokens may differ: instruction-tuned versions rename those that their base keeps in reserve.
        """
        try:
            own = _load(model, trust_remote_code)
        except (OSError, ValueError):  # The model has no tokenizer to compare with.
            return
        if own is None or self._inner is None:
            return
        ours, added = self._inner.get_vocab(), {*own.added_tokens_decoder, *self._inner.added_tokens_decoder}
        changed = [
            (n, token) for token, n in own.get_vocab().items() if ours.get(token) != n and n not in added
        ]
        if changed:
            number, token = min(changed)
            raise ValueError(
                f"--tokenizer {self.name} has another vocabulary than {model} was trained with: "
                f"{len(changed):,} tokens differ, such as {number}, which is {token!r} to the model. "
                f"Drop --tokenizer. To use only its chat template, pass --chat-template {self.name}."
            )

    def use_template(self, name: str, trust_remote_code: bool) -> None:
        """Takes the chat template of a file or of another model. The tokens stay this tokenizer's own."""
        self._for_text().chat_template = _template_in(name, trust_remote_code)
        text = self.rendered(Chat(PROBE[:2], [False, True], {}), lambda _: None).text
        if self.name != BYTES and not self.stop_tokens():
            ending = text.partition(PROBE[1]["content"])[2].strip()
            raise ValueError(
                f"--chat-template {name} ends an answer with {ending!r}, which is not a special token of "
                f"{self.name}, so the model could not stop at it. Use a template that is made for this "
                "vocabulary, or edit a copy to end answers with {{ eos_token }}."
            )

    def rendered(self, chat: Chat, note: Callable[[str], None], allow_drops: bool = False) -> Text:
        """Renders the chat with the chat template. `note` is told what the user should know of the result."""
        if self._for_text().chat_template:
            text, left_out = self._template(chat.variables.get("tools")).render(chat)
            for what in sorted(left_out):
                if not allow_drops:
                    raise BadRecordError(
                        f"it has {what}. Pass a --chat-template that writes it, or --allow-template-drops to "
                        "train without it."
                    )
                note(what)
            return text
        if chat.plain is None:
            raise ValueError(
                f"it is a chat, and {self.name} has no chat template. "
                "Pass a Jinja file, or the name of the model's instruction-tuned version, as --chat-template."
            )
        note("a question and an answer, joined by an empty line since the tokenizer has no chat template")
        return chat.plain

    def documents(self, texts: list[Text]) -> Iterator[Document]:
        if self.name == BYTES and all(text.targets is None for text in texts):
            return (np.frombuffer(text.text.encode(), np.uint8).astype(np.uint32) for text in texts)
        return self._encoder.documents(texts)

    def stop_tokens(self) -> list[int]:
        """The special tokens that end an answer or a tool call in the chat template.

        Some templates end earlier answers with another token. It counts unless it occurs inside last answers.
        """
        if self._inner is None or not self._inner.chat_template:
            return []
        last = self._targets([PROBE[0], PROBE[1] | {"reasoning_content": "Hmm"}])
        earlier = [token for token in self._targets(PROBE)[-1:] if token not in last]
        ends = [*last[-1:], *earlier, *self._targets([PROBE[0], _TOOL_CALL])[-1:]]
        return [token for token in dict.fromkeys(ends) if token in self._inner.added_tokens_decoder]

    def decode(self, ids: list[int]) -> str:
        if self._inner is None:
            return " ".join(map(str, ids)) + " "
        if self.name == BYTES:
            return bytes(min(token, 255) for token in ids).decode(errors="replace")
        return self._inner.decode(ids)

    def fingerprint(self) -> str:
        """Returns a hash that differs between tokenizers that could give different documents."""
        parts: list[Any] = [self.vocabulary]
        if (inner := self._inner) is not None:
            inner("")  # The backend keeps the truncation and padding of the last call.
            rules = inner.backend_tokenizer.to_str() if inner.is_fast else inner.get_vocab()
            parts += [rules, inner.chat_template, inner.bos_token_id, inner.eos_token_id]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def trl_version(self) -> str | None:
        """Returns TRL's version if there is a chat template, since TRL may supply a training variant."""
        has_template = self.name != BYTES and self._inner is not None and self._inner.chat_template
        return next((trl.version for trl in metadata.distributions(name="trl") if has_template), None)

    def end_of_text(self) -> list[int]:
        """The token that is put after a text, if there is one."""
        end = None if self._inner is None else self._inner.eos_token_id
        return [] if end is None else [end]

    def save(self, folder: Path, context: int) -> None:
        if self._inner is not None:
            self._inner.model_max_length = context
            self._inner.save_pretrained(folder)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._for_text())

    def _targets(self, messages: list[dict[str, Any]]) -> list[int]:
        """Returns the target tokens of a chat, or none if the template cannot write it."""
        chat = Chat(messages, [message["role"] == "assistant" for message in messages], {})
        try:
            [document] = self.documents([self.rendered(chat, lambda _: None, allow_drops=True)])
        except ValueError:
            return []
        return document[document < NO_TARGET].tolist()

    def _template(self, tools: Any) -> PublishedTemplate:
        """A tokenizer may have another template for chats with tools."""
        source = self._inner.get_chat_template(tools=tools)
        if source not in self._templates:
            self._templates[source] = PublishedTemplate(self._inner, source, use_twin=self.name != BYTES)
        return self._templates[source]

    def _for_text(self) -> Any:
        if self._inner is None:
            raise ValueError(
                f"the data holds text, and {self.name} has no tokenizer. "
                f"Pass --tokenizer NAME_OR_FOLDER, or --tokenizer {BYTES}."
            )
        return self._inner


def _load(name: str, trust_remote_code: bool) -> Any:
    if name == BYTES:
        return _byte_tokenizer()
    if model_files.lacks_tokenizer(name):
        return None  # Data that is already tokenised needs none.
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)


def _template_in(name: str, trust_remote_code: bool) -> Any:
    """Reads the template of a Jinja file, of a JSON file such as tokenizer_config.json, or of a model."""
    path = Path(name)
    template: Any
    if path.is_file() and path.suffix != ".json":
        template = textfiles.read_text(path)
    elif path.is_file():
        settings = textfiles.parse_json(textfiles.read_text(path, _MAX_CONFIG_CHARACTERS), name)
        template = settings.get("chat_template") if isinstance(settings, dict) else None
    elif path.suffix in (".jinja", ".jinja2", ".j2", ".json"):  # A mistyped path should not go to a server.
        raise FileNotFoundError(f"--chat-template {name} does not exist.")
    else:
        template = getattr(_load(str(path), trust_remote_code), "chat_template", None)
    if isinstance(template, list):
        with suppress(KeyError, TypeError):
            template = {entry["name"]: entry["template"] for entry in template}
    texts = list(template.values()) if isinstance(template, dict) else [template]
    if not template or not all(isinstance(text, str) for text in texts):
        raise ValueError(
            f"--chat-template {name} holds no chat template. Name a Jinja file, or a chat model."
        )
    return template


def _byte_tokenizer() -> Any:
    """Token `b` is the byte `b`: with no other vocabulary, every character falls back to bytes."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.ByteFallback()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=_BYTE_CHAT)
