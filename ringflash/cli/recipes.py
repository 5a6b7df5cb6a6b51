"""Reading a recipe: a YAML file whose keys are a command's options."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import yaml

from ringflash import textfiles

MAX_RECIPE_CHARACTERS = 1 << 16


class Entry(NamedTuple):
    """Text as typed, a list of such texts, or a mapping; and the file and line that it is on."""

    value: str | list[str] | dict[str, Any]
    where: str


def read_recipe(path: str, known: Collection[str]) -> dict[str, Entry]:
    """The recipe's entries that have a value. Keys may be written with dashes, as flags are."""
    text = textfiles.read_text(path, MAX_RECIPE_CHARACTERS)
    try:
        return _entries(_Loader(_without_tabs(text)), path, known)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{path}, line {line}: not a valid recipe: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None


def _entries(loader: "_Loader", path: str, known: Collection[str]) -> dict[str, Entry]:
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} is not a recipe: it should hold lines such as `steps: 100`.")
    entries = {}
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        name = _text(key).replace("-", "_")
        textfiles.check_keys([name], known, where)
        if isinstance(node, yaml.MappingNode):
            entries[name] = Entry(loader.construct_document(node), where)
        elif isinstance(node, yaml.SequenceNode):
            entries[name] = Entry([_text(item) for item in node.value], where)
        elif not node.tag.endswith(":null"):
            entries[name] = Entry(_text(node), where)
    return entries


def _text(node: yaml.Node) -> str:
    """A scalar as it was typed: the option's type says what `no` or `007` means, not YAML."""
    if not isinstance(node, yaml.ScalarNode) or node.tag not in _Loader.yaml_constructors:
        raise _refusal("expected a plain value", node.start_mark)
    return node.value


def _without_tabs(text: str) -> str:
    """YAML refuses the tabs that editors leave before, and at the end of, a line or a value."""
    return re.sub(r"(?m)^[ \t]++|(?<=:)\t++|[ \t]++(?=#|$)", lambda m: m[0].expandtabs(4), text)


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, deep nesting and aliases, by which a small file can grow huge."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            raise _refusal("aliases are not supported; write the value out", event.start_mark)
        if self.depth > textfiles.MAX_NESTING:
            raise _refusal(f"nested deeper than {textfiles.MAX_NESTING} levels", event.start_mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if (name := _text(key).replace("-", "_")) in seen:
                raise _refusal(f"the key {name!r} appears twice", key.start_mark)
            seen.add(name)
        return node


# YAML 1.1 reads 5e6 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)
