"""A recipe is a YAML file of options. jsonargparse reads its entries one by one, so errors have a line."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any, get_args, get_origin

import yaml

from ringflash.base import textfiles

MAX_RECIPE_CHARACTERS = 1 << 16

_TAG = "tag:yaml.org,2002:"
# YAML refuses the tabs that editors leave before, and at the end of, a line or a value.
_TABS = re.compile(r"(?m)^[ \t]++|(?<=:)\t++|[ \t]++(?=#|$)")
# What Transformers' and TRL's trainers call the same options.
_OF_TRAINERS = {
    "learning_rate": "lr",
    "lora_r": "lora_rank",
    "max_grad_norm": "clip",
    "max_length": "tokens",
    "max_steps": "steps",
    "model_name_or_path": "model",
    "num_train_epochs": "epochs",
    "output_dir": "out",
    "save_steps": "save_every",
    "warmup_steps": "warmup",
}


def usual_name(name: str, known: Container[str]) -> str:
    """Our option that a trainer has under this name, or else the name itself."""
    return _OF_TRAINERS[name] if _OF_TRAINERS.get(name, "") in known else name


def entries(path: str, hints: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The file and line of each entry that has a value, and its YAML. `hints` are the options' types."""
    text = _TABS.sub(lambda tabs: tabs[0].expandtabs(4), textfiles.read_text(path, MAX_RECIPE_CHARACTERS))
    try:
        root = yaml.compose(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise ValueError(f"{path}{line}: not a valid recipe: {getattr(error, 'problem', error)}") from None
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} is not a recipe: it should hold lines such as `steps: 100`.")
    for key, node in root.value:
        where, key.value = f"{path}, line {key.start_mark.line + 1}", _name(key)
        if key.value not in hints:
            advice = textfiles.suggestion(usual_name(key.value, hints), hints)
            raise ValueError(f"{where}: unknown key {key.value!r}. {advice}")
        if node.tag != _TAG + "null":
            entry = (key, _as_typed(node, hints[key.value]))
            yield where, yaml.serialize(yaml.MappingNode(root.tag, [entry]))


def _as_typed(node: yaml.Node, hint: Any) -> yaml.Node:
    """As on the command line, the option's type decides what `no` or `007` means, and YAML does not."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if get_origin(hint) is tuple:
        return yaml.SequenceNode(_TAG + "seq", [_as_typed(item, get_args(hint)[0]) for item in items])
    if [type(item) for item in items] != [yaml.ScalarNode] or node.tag not in _Loader.yaml_constructors:
        return node
    if bool in (hint, *get_args(hint)) and items[0].value.lower() in _Loader.bool_values:
        return yaml.ScalarNode(_TAG + "bool", items[0].value)
    return yaml.ScalarNode(_TAG + "str", items[0].value, style='"')


def _name(key: yaml.Node) -> str:
    return str(key.value).replace("-", "_")


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        textfiles.unique_keys((_name(key), value) for key, value in node.value)
        return node
