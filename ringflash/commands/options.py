"""From flags and a recipe to the fields of a command's `Options`.

jsonargparse reads the dataclass's fields, defaults and docstrings, and converts and checks each value.
"""

import argparse
import os
import re
import types
import typing
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jsonargparse

from ringflash.base import textfiles
from ringflash.commands import recipes

jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)

# The switches that may take a value: how the help shows it, and the words that are one.
_VALUED_SWITCHES: dict[Any, tuple[str, str]] = {
    bool | typing.Literal["auto"]: ("[auto]", "auto"),
    bool | float: ("[TOLERANCE]", r"[-+]?[.\d]+(e[-+]?\d+)?%?"),
}
# The options that may name a path. A shell expands no `~` in a recipe, or after `--option=`.
_PATHS = {
    *("model", "tokenizer", "chat_template", "data", "eval_data", "deepspeed", "out", "cache", "recipe"),
    *("run", "json", "plot", "prompt_file", "prompts"),
}


def parse(
    options: Any, flags: list[str], name: str, summary: str = "", takes_recipe: bool = False
) -> dict[str, Any]:
    """The fields of the dataclass `options` that the user set. Flags win over the recipe.

    A class with a field `recipe` takes another command's recipes, and its `from_recipe` reads them.
    """
    parser = _Parser(options, name, summary)
    is_anothers = hasattr(options, "from_recipe")
    if takes_recipe:
        kind = "the options of train" if is_anothers else "any of the options below"
        parser.add_argument("recipe", nargs="?", help=f"A YAML file with {kind}.")
        parser.usage = "%(prog)s [recipe] [options]"
    flags = [parser.with_value(*pair) for pair in pairwise([*flags, ""])]
    for flag in (word.partition("=")[0] for word in flags):
        if flag.startswith("--") and " " not in flag and flag not in parser.flags:
            meant = recipes.usual_name(flag[2:].replace("-", "_"), parser.hints).replace("_", "-")
            raise ValueError(f"unknown option {flag}. {textfiles.suggestion(f'--{meant}', parser.flags)}")
    given = _values(parser.parse_args, flags, where=name)
    if given.get("recipe") is not None and not os.path.exists(given["recipe"]):
        raise FileNotFoundError(f"the recipe {given['recipe']} does not exist. Name a model after --model.")
    if given.get("recipe") is not None and is_anothers:
        return options.from_recipe(given)
    if given.get("recipe") is not None:
        for where, entry in recipes.entries(given["recipe"], parser.hints):
            given = _values(parser.parse_string, entry, where) | given
    elif takes_recipe:
        _refuse_recipe_in_a_list(flags)
    return {key: value for key, value in given.items() if key in parser.hints}


def _refuse_recipe_in_a_list(flags: list[str]) -> None:
    """In `--data a recipe.yaml` the recipe would be one more file to train on."""
    for before, word in pairwise(flags):
        if word.lower().endswith((".yaml", ".yml")) and "--" not in (before[:2], word[:2]):
            raise ValueError(
                f"{word} ends a list of values, so it is not read as a recipe. Put a recipe before the "
                "options. If it is data, give it a --data of its own."
            )


def _values(parse: Callable[..., Any], text: str | list[str], where: str) -> dict[str, Any]:
    try:
        parsed = vars(parse(text, defaults=False))
    except argparse.ArgumentError as error:
        message = re.sub(r"a <class '(\w+)'>", r"\1", str(error).removeprefix("Parser key "))
        raise ValueError(f"{where}: {textfiles.one_line(message)}") from None
    return {key: _as_a_field(key, value) for key, value in parsed.items()}


def _as_a_field(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_as_a_field(key, item) for item in value)
    return os.path.expanduser(value) if key in _PATHS and isinstance(value, str) else value


class _Parser(jsonargparse.ArgumentParser):
    """Spells options as torchrun does: `--ring-size 8`, `--resume`, `--no-tiled-loss` and `--data a b`."""

    def __init__(self, options: type, name: str, summary: str) -> None:
        self.hints = {key: _without_none(hint) for key, hint in typing.get_type_hints(options).items()}
        self.hints.pop("recipe", None)
        self.flags: list[str] = []
        super().__init__(f"ringflash {name}", "%(prog)s [options]", summary, exit_on_error=False)
        self.add_class_arguments(options, as_group=False, as_positional="run" in self.hints, skip={"recipe"})

    def with_value(self, word: str, following: str) -> str:
        """Spell out the value of a switch that may also take one, so that it swallows no recipe's name."""
        name = word.removeprefix("--no-").removeprefix("--")
        hint = self.hints.get(name.replace("-", "_"))
        if word == name or hint not in _VALUED_SWITCHES:
            return word
        if word != f"--{name}":
            return f"--{name}=false"
        return word if re.fullmatch(_VALUED_SWITCHES[hint][1], following) else f"{word}=true"

    def add_argument(self, *names: str, **settings: Any) -> Any:
        if hint := self.hints.get(names[0].removeprefix("--")):
            names = (names[0].replace("_", "-"),)
            settings = {key: settings[key] for key in ("help", "default", "required") if key in settings}
            if settings.get("default") in (None, ()):  # The help says what leaving it out means.
                settings["default"] = argparse.SUPPRESS
            settings |= _syntax(hint)
        item = settings.pop("type", None) if settings.get("action") == "extend" else None
        action = super().add_argument(*names, **settings)
        action.type = item or action.type  # jsonargparse would not take it beside an action.
        self.flags += action.option_strings
        return action


def _syntax(hint: Any) -> dict[str, Any]:
    """The arguments of `add_argument` for an option of this type."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is bool:
        return {"action": jsonargparse.ActionYesNo(no_prefix="no-")}
    if hint in _VALUED_SWITCHES:
        return {"type": hint, "metavar": _VALUED_SWITCHES[hint][0]}
    if origin is tuple:  # A repeated flag adds to a list of any length, and replaces one of a fixed length.
        return {**_syntax(parts[0]), "nargs": "+", **({"action": "extend"} if ... in parts else {})}
    return {"choices": parts} if origin is typing.Literal else {"type": hint}


def _without_none(hint: Any) -> Any:
    return typing.get_args(hint)[0] if types.NoneType in typing.get_args(hint) else hint
