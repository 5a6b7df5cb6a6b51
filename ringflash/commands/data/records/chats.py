"""A record's chat, brought into the one form that chat templates read."""

import json
from typing import Any, NamedTuple

from ringflash.commands.data.documents import BadRecordError, Text
from ringflash.commands.data.records import calls, messages
from ringflash.commands.data.records.fields import agreed, checked_text, not_text, structured, without_nulls
from ringflash.commands.data.records.messages import Message, Parsed

MAX_MESSAGES = 10_000

SYSTEM_FIELDS = ("system", "system_prompt")
_MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")
FIELDS = (*SYSTEM_FIELDS, *_MEDIA_FIELDS, "tools", "functions", "documents", "chat_template_kwargs")


class Chat(NamedTuple):
    messages: list[Message]
    targets: list[bool]  # For each message, whether the model learns it.
    variables: dict[str, Any]  # What else the template reads, such as the tools.
    plain: Text | None = None  # What to train on instead, if the tokenizer has no template.
    empty_answers: int = 0  # They are not targets, since they would teach the model to stop at once.


def chat(record: dict[str, Any], given: Any, prompt_messages: int = 1) -> Chat:
    """Builds a chat from the messages `given`. No answer among the first `prompt_messages` is a target."""
    refuse_media(record)
    if not isinstance(given, list):
        raise BadRecordError("the messages must be a list of objects with a role and content.")
    if len(given) > MAX_MESSAGES:
        raise BadRecordError(f"the chat has {len(given):,} messages, and the limit is {MAX_MESSAGES:,}.")
    turns = _turns(given, prompt_messages)
    if not any(is_answer for _, is_answer in turns):
        raise BadRecordError("no assistant answers a message, so there is nothing to learn.")
    listed = _system_message(record, turns[0][0].message)
    targets, empty_answers = [False] * len(listed), 0
    for turn, is_answer in turns:
        is_empty = is_answer and turn.is_learnt is None and _says_nothing(turn.message)
        listed.append(turn.message)
        targets.append(is_answer and turn.is_learnt is not False and not is_empty)
        empty_answers += is_empty
    variables = _variables(record, [tool for turn, _ in turns for tool in turn.tools])
    checked_text(json.dumps([listed, variables], ensure_ascii=False, default=str), "the chat")
    return Chat(listed, targets, variables, empty_answers=empty_answers)


def refuse_media(record: dict[str, Any]) -> None:
    for name in _MEDIA_FIELDS:
        if record.get(name):
            raise not_text(f"it comes with {name}", is_image="image" in name)


def _turns(given: list[Any], prompt_messages: int) -> list[tuple[Parsed, bool]]:
    """Parses the messages, each with whether it is an answer. Bare calls join the answer before them."""
    turns: list[tuple[Parsed, bool]] = []
    for index, fields in enumerate(given):
        try:
            turn = messages.parsed(fields)
            if turn.is_bare_call and turns and turns[-1][0].message["role"] == "assistant":
                before, was_answer = turns.pop()
                turn = _with_call(before, turn, crosses_prompt=was_answer != (index >= prompt_messages))
        except BadRecordError as error:
            raise type(error)(f"message {index + 1}: {error}") from None
        turns.append((turn, turn.message["role"] == "assistant" and index >= prompt_messages))
    return turns


def _with_call(answer: Parsed, call: Parsed, crosses_prompt: bool) -> Parsed:
    if crosses_prompt or (call.is_learnt is not None and call.is_learnt != (answer.is_learnt is not False)):
        raise BadRecordError("a call is part of the answer before it, and only one of the two is a target.")
    answer.message.setdefault("tool_calls", []).extend(call.message.get("tool_calls", ()))
    messages.gather_reasoning(answer.message, "a call's reasoning", call.message.get("reasoning_content", ""))
    return answer


def _says_nothing(answer: Message) -> bool:
    return messages.is_empty(answer) and "reasoning_content" not in answer


def _system_message(record: dict[str, Any], first: Message) -> list[Message]:
    """Returns the record's system prompt as a message, unless it has none or the chat starts with it."""
    prompt = agreed({name: record.get(name) for name in SYSTEM_FIELDS})
    if prompt is None:
        return []
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": checked_text(prompt, "the system prompt")}]
    if first["content"] != prompt:
        raise BadRecordError("a field and the chat's first message are different system prompts. Keep one.")
    return []


def _variables(record: dict[str, Any], tools_in_messages: list[calls.Function]) -> dict[str, Any]:
    variables = structured(record.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise BadRecordError(f"chat_template_kwargs must be an object, and is {variables!r:.40}.")
    variables = without_nulls(variables)
    listed = {name: record.get(name) for name in ("tools", "functions")}
    listed["the tools in chat_template_kwargs"] = variables.get("tools")
    tools = agreed({name: calls.tools(value) for name, value in listed.items()}) or []
    if tools or tools_in_messages:
        variables["tools"] = calls.joined(tools, tools_in_messages)
    own = structured(record.get("documents"), "documents")
    if documents := agreed({"documents": own, "those in chat_template_kwargs": variables.get("documents")}):
        variables["documents"] = documents
    return variables
