"""From flags and a recipe to the fields of a command's `Options`."""

import argparse
import ast
import dataclasses
import inspect
import re
import types
import typing
from itertools import pairwise
from typing import Any

import jsonargparse

from ringflash import textfiles
from ringflash.cli.recipes import read_recipe


def parse(
    options: type, flags: list[str], name: str, summary: str = "", takes_recipe: bool = False
) -> dict[str, Any]:
    """The fields of the dataclass `options` that the user set. Flags win over the recipe."""
    parser = _parser(options, name, summary)
    if takes_recipe:
        parser.add_argument("recipe", nargs="?", help="A YAML file with any of the options below.")
    _check_flags(flags, options)
    given = _parse_flags(parser, flags, where=name)
    if (path := given.pop("recipe", None)) is not None:
        given = _parse_recipe(parser, options, path) | given
    hints = _hints(options)
    for field in dataclasses.fields(options):
        if _is_required(field) and field.name not in given:
            raise ValueError(f"{name} needs {_flag(field.name)}.")
    return {key: _as_declared(value, hints[key]) for key, value in given.items()}


def _parser(options: type, name: str, summary: str) -> jsonargparse.ArgumentParser:
    parser = jsonargparse.ArgumentParser(
        prog=f"ringflash {name}",
        usage="%(prog)s [options]",
        description=summary,
        exit_on_error=False,
        allow_abbrev=False,
        formatter_class=_HelpFormatter,
    )
    hints, docs = _hints(options), _field_docs(options)
    for field in dataclasses.fields(options):
        text = docs.get(field.name, "")
        if field.default not in (dataclasses.MISSING, None, False, ()):
            text += f" Default: {field.default}."
        parser.add_argument(_flag(field.name), help=text, **_reading(hints[field.name]))
    return parser


class _HelpFormatter(jsonargparse.DefaultHelpFormatter):
    """Shows the help as written: the dataclass holds the defaults, and the parser none."""

    def _get_help_string(self, action: argparse.Action) -> str:
        return action.help or ""


def _reading(hint: Any) -> dict[str, Any]:
    """How the parser reads a value of this type."""
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction}
    if _is_sequence(hint):
        return {**_reading(typing.get_args(hint)[0]), "nargs": "+"}
    if typing.get_origin(hint) is typing.Literal:
        choices = typing.get_args(hint)
        return {**_reading(type(choices[0])), "choices": choices}
    return {} if hint is str else {"type": hint}  # Without a type, text is never read as YAML.


def _parse_flags(parser: argparse.ArgumentParser, flags: list[str], where: str) -> dict[str, Any]:
    try:
        parsed = vars(parser.parse_args(flags))
    except argparse.ArgumentError as error:
        message = re.sub(r"a <class '(\w+)'>", r"\1", str(error).removeprefix("Parser key "))
        raise ValueError(f"{where}: {' '.join(message.split())}") from None
    return {key: value for key, value in parsed.items() if value is not None and key[0] != "_"}


def _parse_recipe(parser: argparse.ArgumentParser, options: type, path: str) -> dict[str, Any]:
    hints = _hints(options)
    given: dict[str, Any] = {}
    for key, (value, where) in read_recipe(path, hints).items():
        if hints[key] is bool:
            given[key] = _truth(value, f"{where}: {key}")
        elif isinstance(value, dict) != (typing.get_origin(hints[key]) is dict):
            wanted = "a value, not keys" if isinstance(value, dict) else "keys and values"
            raise ValueError(f"{where}: {key} takes {wanted}, and got {value!r}.")
        elif isinstance(value, dict):
            given[key] = value
        else:
            flags = [_flag(key), *value] if isinstance(value, list) else [f"{_flag(key)}={value}"]
            given[key] = _parse_flags(parser, flags, where)[key]
    return given


def _truth(value: Any, where: str) -> bool:
    if str(value).lower() not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"{where} must be true or false, and is {value!r}.")
    return value.lower() in ("true", "yes", "on")


def _check_flags(flags: list[str], options: type) -> None:
    known = ["--help"]
    for name, hint in _hints(options).items():
        known += [_flag(name), _flag(f"no_{name}")] if hint is bool else [_flag(name)]
    for flag in (word.partition("=")[0] for word in flags):
        if flag.startswith("--") and " " not in flag and flag not in known:
            raise ValueError(f"unknown option {flag}. {textfiles.suggestion(flag, known)}")


def _hints(options: type) -> dict[str, Any]:
    """Each field's type, without the `| None` that only says that it may be left out."""
    hints = typing.get_type_hints(options)
    return {field.name: _without_none(hints[field.name]) for field in dataclasses.fields(options)}


def _without_none(hint: Any) -> Any:
    if typing.get_origin(hint) not in (typing.Union, types.UnionType):
        return hint
    kinds = [kind for kind in typing.get_args(hint) if kind is not types.NoneType]
    return kinds[0] if len(kinds) == 1 else hint


def _field_docs(options: type) -> dict[str, str]:
    """The string below each field, inherited ones too."""
    source = "".join(inspect.getsource(kind) for kind in reversed(options.__mro__[:-1]))
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(below.value).split())
        for definition in ast.parse(source).body
        if isinstance(definition, ast.ClassDef)
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _as_declared(value: Any, hint: Any) -> Any:
    return tuple(value) if typing.get_origin(hint) is tuple else value


def _is_sequence(hint: Any) -> bool:
    return typing.get_origin(hint) in (list, tuple)


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is field.default_factory is dataclasses.MISSING


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
