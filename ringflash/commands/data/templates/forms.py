"""Templates differ in the form of message that they read. Small trial chats show which form each needs."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ringflash.commands.data.documents import BadRecordError
from ringflash.commands.data.records import calls
from ringflash.commands.data.records.chats import Chat
from ringflash.commands.data.records.messages import Message, inline_reasoning
from ringflash.commands.data.templates.frames import ANSWER, PROBE, QUESTION

Render = Callable[[list[Message], dict[str, Any]], str]

_PLAINER_ROLES = {"developer": "system", "ipython": "tool", "environment": "tool"}
_THOUGHT = "Hmm"
_WELL_FORMED = ["<think>", _THOUGHT, "</think>"]
# The ways to give a template an answer's reasoning: in a field, or before the content. A template that opens
# the reasoning itself needs it without the first tag.
_FIELD, _INLINE, _OPENED = "field", "<think>\n{}\n</think>\n\n{}", "{}\n</think>\n\n{}"


class Forms:
    """Rewrites chats into the form that one template reads."""

    def __init__(self, source: str, render: Render) -> None:
        self._source, self._render = source, render
        self._roles = {role: plain for role, plain in _PLAINER_ROLES.items() if not self._reads(role)}
        self._needs_parts = False
        if ANSWER not in self._trial(PROBE[:2], {}):
            self._needs_parts = ANSWER in self._trial([*map(_with_parts, PROBE[:2])], {})
        self._reasoning_form = lru_cache(maxsize=64)(self._find_reasoning_form)

    def of_chat(self, chat: Chat) -> Chat:
        """Switches thinking on for a chat with reasoning, and parses Dolci's fields unless they are read."""
        listed, variables = [dict(message) for message in chat.messages], dict(chat.variables)
        for message, is_target in zip(listed, chat.targets, strict=True):
            if is_target and ("reasoning_content" in message or "</think>" in message["content"]):
                variables.setdefault("enable_thinking", True)  # Some templates would drop it otherwise.
            if "function_calls" in message and not self._reads("function_calls"):
                written = calls.python_calls(message.pop("function_calls"))
                given = {"tool_calls": message.get("tool_calls", []), "function_calls": written}
                message["tool_calls"] = calls.agreed_calls(given)
            if "functions" in message and not self._reads("functions"):
                tools = calls.tools(message.pop("functions"))
                variables["tools"] = calls.joined(variables.get("tools", []), tools)
        return chat._replace(messages=listed, variables=variables)

    def of_messages(self, listed: list[Message], variables: dict[str, Any]) -> list[Message]:
        switches = json.dumps(
            {k: x for k, x in variables.items() if k not in ("tools", "documents")}, default=str
        )
        last_question = max((n for n, message in enumerate(listed) if message["role"] == "user"), default=0)
        adapted = []
        for index, message in enumerate(listed):
            message = message | {"role": self._roles.get(message["role"], message["role"])}
            if message["role"] == "assistant":
                message = self._with_reasoning(message, switches, is_earlier=index < last_question)
            adapted.append(_with_parts(message) if self._needs_parts else message)
        return adapted

    def _reads(self, name: str) -> bool:
        """Whether the template has this name as a string or an attribute, and not just in its prose."""
        return bool(re.search(rf"""['"]{name}['"]|\w\.{name}\b""", self._source))

    def _with_reasoning(self, answer: Message, switches: str, is_earlier: bool) -> Message:
        content = answer["content"]
        if "reasoning_content" in answer:
            given, (reasoning, content) = _FIELD, (answer["reasoning_content"], content)
        elif (inline := inline_reasoning(content)) and "think>" in self._source:
            given, (reasoning, content) = (
                _INLINE if content.lstrip().startswith("<think>") else _OPENED,
                inline,
            )
        else:
            return answer
        form = self._reasoning_form(given, switches, is_earlier)
        return answer if form == given != _FIELD else _in_form(form, answer, reasoning, content)

    def _find_reasoning_form(self, given: str, switches: str, is_earlier: bool) -> str:
        """Finds a form whose reasoning is written between one pair of tags, at best the given one."""
        if "think>" not in self._source:
            return _FIELD
        for form in dict.fromkeys((given, _FIELD, _INLINE, _OPENED)):
            trial = [PROBE[0], _in_form(form, PROBE[1], _THOUGHT, ANSWER), *(PROBE[2:] if is_earlier else ())]
            written = self._trial(trial, json.loads(switches)).partition(QUESTION)[2].partition(ANSWER)[0]
            tags = re.findall(f"</?think>|{_THOUGHT}", written)
            may_lack_tags = form in (given, _FIELD)  # Then the text is the data's or the template's own.
            if tags == _WELL_FORMED or (may_lack_tags and tags in (_WELL_FORMED[1:], [_THOUGHT])):
                return form
        return _FIELD

    def _trial(self, listed: list[Message], variables: dict[str, Any]) -> str:
        """Returns "" if the template refuses the messages in this form."""
        try:
            return self._render([*map(_with_parts, listed)] if self._needs_parts else listed, variables)
        except BadRecordError:
            return ""


def _in_form(form: str, answer: Message, reasoning: str, content: str) -> Message:
    answer = {key: value for key, value in answer.items() if key != "reasoning_content"}
    if form != _FIELD:
        return answer | {"content": form.format(reasoning, content)}
    fields = {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
    return answer | {"content": content, **fields}


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
