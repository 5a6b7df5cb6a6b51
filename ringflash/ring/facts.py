"""A call's arguments as short texts, which ranks compare and errors quote."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Facts = Mapping[str, str]
_QUOTED = 8  # how many numbers of a list are spelled out


class Topic(NamedTuple):
    """What an exchange is for. On gloo, only exchanges with the same tag can meet."""

    purpose: str  # completes "waiting for rank 3 to ..."
    tag: int
    facts: Facts

    @staticmethod
    def of(purpose: str, facts: Facts | None = None) -> "Topic":
        return Topic(purpose, digest(json.dumps([purpose, facts]).encode()) % 2**30, facts or {})


def facts_of(**values: Any) -> dict[str, str]:
    return {name: _text(value) for name, value in values.items()}


def checksum(*tensors: Tensor) -> str:
    """Stands for the shapes and contents of tensors."""
    data = bytearray(repr([tuple(x.shape) for x in tensors]).encode())
    for x in filter(torch.numel, tensors):
        copy = bytearray(x.numel() * x.element_size())
        torch.frombuffer(copy, dtype=x.dtype).copy_(x.detach().flatten())
        data += copy
    return f"<checksum {digest(data) % 2**48:012x}>"


def digest(data: bytes | bytearray) -> int:
    """A hash that fits an int64, and is the same in every process."""
    return int.from_bytes(hashlib.sha256(data).digest()[:7])


def _text(value: Any) -> str:
    if isinstance(value, Tensor):
        return checksum(value)
    if isinstance(value, list | tuple) and len(value) > _QUOTED:
        first = ", ".join(map(str, value[:_QUOTED]))
        return f"[{first}, ... <{len(value)} in all, checksum {digest(repr(value).encode()) % 2**48:012x}>]"
    return str(list(value) if isinstance(value, tuple) else value)
