"""One message of a chat, as OpenAI, ShareGPT, ms-swift, LlamaFactory or Dolci store it."""

import json
import re
from typing import Any, NamedTuple

from ringflash.base import textfiles
from ringflash.commands.data.documents import BadRecordError
from ringflash.commands.data.records import calls
from ringflash.commands.data.records.fields import (
    agreed,
    checked_text,
    not_text,
    refuse_unused,
    switch,
    without_nulls,
)

Message = dict[str, Any]

ESSENTIAL_FIELDS = {"role", "content", "from", "value"}

_CALL_ROLES = ("function_call", "tool_call")  # The content of such a message is the call.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "environment")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}
_PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("thinking", "reasoning"), "reasoning"),
    "tool_call": "tool_call",
    "tools": "tools",
}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TARGET_SWITCHES = (
    "weight",
    "loss",
    "loss_mask",
    "loss_weight",
    "loss_scale",
    "train",
    "training",
    "trainable",
)
_INLINE_REASONING = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*(.*)", re.DOTALL)


class Parsed(NamedTuple):
    message: Message  # In the form that templates read.
    is_learnt: bool | None  # What its weights and masks say, if it has any.
    is_bare_call: bool  # Whether it only adds a call to the answer before it.
    tools: list[calls.Function]


def parsed(fields: Any) -> Parsed:
    if not isinstance(fields, dict):
        raise BadRecordError(f"it must be an object with a role and content, and is {fields!r:.40}.")
    message = without_nulls(fields)
    speaker = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if speaker not in _ROLES:
        raise BadRecordError(f"its role is {speaker!r:.40}. {textfiles.suggestion(speaker, _ROLES)}")
    role = _ROLES[speaker]
    said = _take_switches(message)
    content = message.pop("content", message.pop("value", None))
    made = _take_calls(message)
    if speaker in _CALL_ROLES:
        content, made = "", made or calls.calls(content or message)
    elif role in ("tool", "environment") and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    elif content is None and (made or "function_calls" in message):
        content = ""
    parts = _parts(content, said)
    made += [call for part in parts["tool_call"] for call in calls.calls(part)]
    if role != "assistant" and (made or "function_calls" in message):
        raise BadRecordError(f"it has tool calls, and its role is {role}, not assistant.")
    if made:
        message["tool_calls"] = made
    message = {"role": role, "content": "".join(parts["text"]), **message}
    gather_reasoning(message, "the reasoning in its content", "".join(parts["reasoning"]))
    tools = [tool for part in parts["tools"] for tool in calls.tools(part)]
    return Parsed(message, _is_learnt(said, role), speaker in _CALL_ROLES, tools)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def is_empty(answer: Message) -> bool:
    return not answer["content"].strip() and answer.keys().isdisjoint(("tool_calls", "function_calls"))


def inline_reasoning(content: str) -> tuple[str, str] | None:
    """Splits content that has a `</think>` into its reasoning and its answer."""
    found = _INLINE_REASONING.fullmatch(content) if "</think>" in content else None
    return (found[1].strip(), found[2]) if found else None


def _take_calls(message: Message) -> list[calls.Function]:
    """Dolci's `function_calls` and `functions` are text, and stay for a template that writes them as such."""
    for name in ("function_calls", "functions"):
        if not message.get(name):
            message.pop(name, None)
    given = {name: message.pop(name, None) for name in ("tool_calls", "function_call")}
    listed = message.get("function_calls", "")
    if not isinstance(listed, str) or listed.lstrip().startswith(("[", "{")):
        given["function_calls"] = message.pop("function_calls")
    return calls.agreed_calls({name: calls.calls(value) for name, value in given.items()})


def _take_switches(fields: dict[str, Any]) -> list[tuple[str, bool]]:
    """Removes the weights and masks from a message or a part. Each says whether that is learnt."""
    said = [(name, switch(fields.pop(name), name)) for name in _TARGET_SWITCHES if name in fields]
    if "masked" in fields:
        said.append(("masked", not switch(fields.pop("masked"), "masked")))
    refuse_unused(fields, (), 'To leave an answer out of the loss, give it "weight": 0.')
    return said


def _is_learnt(said: list[tuple[str, bool]], role: str) -> bool | None:
    for name, is_on in said:
        if is_on and role != "assistant":
            raise BadRecordError(
                f"{name} makes a {role} message a target, and only answers can be. Remove it."
            )
    return all(is_on for _, is_on in said) if said else None


def _parts(content: Any, said: list[tuple[str, bool]]) -> dict[str, list[Any]]:
    """Sorts the content's parts by their type. A weight that all of them have is added to `said`."""
    found: dict[str, list[Any]] = {kind: [] for kind in _PART_TYPES.values()}
    if not isinstance(content, list):
        return found | {"text": [checked_text(content, "its content")]}
    weights = set()
    for given in content:
        part = without_nulls(given) if isinstance(given, dict) else {"text": given}
        own = _take_switches(part)
        weights.add(all(is_on for _, is_on in own))
        said += own
        name = str(part.get("type", "text"))
        if name not in _PART_TYPES:
            raise not_text(f"it has a part of type {name!r:.40}", is_image="image" in name)
        kind = _PART_TYPES[name]
        value = next((part[key] for key in (name, "text", "value", "content") if key in part), None)
        found[kind].append(checked_text(value, f"a {name} part") if kind in ("text", "reasoning") else value)
    if len(weights) > 1:
        raise BadRecordError("its parts have different weights. Give the whole message one.")
    return found


def gather_reasoning(message: Message, origin: str, more: str) -> None:
    """Moves the message's reasoning to `reasoning_content`, with `more` that was found in `origin`.

    Some datasets repeat it in several fields, or at the start of the content.
    """
    given = {origin: more} | {x: checked_text(message.pop(x, ""), f"its {x}") for x in _REASONING_FIELDS}
    agreed({name: text.strip() for name, text in given.items()})
    reasoning = max(given.values(), key=len)
    if not reasoning:
        return
    message["reasoning_content"] = reasoning
    inline = inline_reasoning(message["content"])
    if inline and message["content"].lstrip().startswith("<think>"):
        if inline[0] not in ("", reasoning.strip()):
            raise BadRecordError("it has reasoning in a field, and other reasoning in its content. Keep one.")
        message["content"] = inline[1]
