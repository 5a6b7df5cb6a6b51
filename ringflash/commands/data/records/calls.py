"""Tools and tool calls, brought into the one form that chat templates read."""

import ast
import json
from typing import Any

from ringflash.commands.data.documents import BadRecordError
from ringflash.commands.data.records.fields import agreed, structured, without_nulls

Function = dict[str, Any]  # {"type": "function", "function": {"name": ..., ...}}


def tools(given: Any) -> list[Function]:
    listed = structured(given, "tools") or []
    if not isinstance(listed, list):
        raise BadRecordError(f"tools must be a list, and is {listed!r:.40}.")
    found = [_as_function(tool, "a tool") for tool in listed]
    for function in (tool["function"] for tool in found):
        if "parameters" in function:
            function["parameters"] = structured(function["parameters"], "a tool's parameters")
    return found


def joined(known: list[Function], more: list[Function]) -> list[Function]:
    return known + [tool for tool in more if tool not in known]


def calls(given: Any) -> list[Function]:
    """Reads one call or a list of them, as objects or as a string of JSON."""
    found = structured(given, "its tool calls") or []
    return [_call(call) for call in (found if isinstance(found, list) else [found])]


def agreed_calls(fields: dict[str, list[Function]]) -> list[Function]:
    """The calls of a message that may list them in several fields. Only their ids may differ."""
    agreed({name: [call["function"] for call in listed] for name, listed in fields.items()})
    return next(filter(None, fields.values()), [])


def python_calls(text: str) -> list[Function]:
    """Reads calls as Dolci writes them, one in each line: `weather.get(city="Oslo", hourly=true)`."""
    return [_call(_python_call(line.strip())) for line in text.split("\n") if line.strip()]


def _python_call(line: str) -> dict[str, Any]:
    name, _, rest = line.partition("(")
    source = f"f({rest}"  # A tool's name need not be one that Python allows.
    try:
        call = ast.parse(source, mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(x.arg for x in call.keywords):
            raise ValueError
        return {"name": name, "arguments": {x.arg: _literal(source, x.value) for x in call.keywords}}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise BadRecordError(f"a call must look like name(key=value), and is {line!r:.60}.") from None


def _literal(source: str, value: ast.expr) -> Any:
    try:
        return json.loads(ast.get_source_segment(source, value) or "")
    except ValueError:
        return ast.literal_eval(value)


def _call(given: Any) -> Function:
    """Templates encode the arguments themselves, so a string of JSON becomes an object first."""
    call = _as_function(given, "a tool call")
    function = call["function"]
    arguments = structured(function.get("arguments", function.get("parameters")), "a tool call's arguments")
    if not isinstance(arguments, dict | None):
        raise BadRecordError(f"a tool call's arguments must be an object, and are {arguments!r:.40}.")
    return call | {"function": {"name": function["name"], "arguments": arguments or {}}}


def _as_function(value: Any, what: str) -> Function:
    """Wraps a tool or a tool call as a `Function`, unless it is one already."""
    value = structured(value, what)
    if isinstance(value, dict) and value.get("function") is None:
        inner = {key: item for key, item in value.items() if key not in ("id", "type")}
        value = {"id": value.get("id"), "function": inner}
    function = structured(value["function"], what) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecordError(f"{what} must be an object with a function's name, and is {value!r:.60}.")
    return {"type": "function"} | without_nulls(value) | {"function": without_nulls(function)}
