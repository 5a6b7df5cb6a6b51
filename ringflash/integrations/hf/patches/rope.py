"""Rotary embeddings that are the same on every rank, and exact at any position.

Their frequencies stay in float32 through `model.bfloat16()`, an engine's cast and `to_empty`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ringflash.integrations.hf.modules import override

Frequencies = dict[str, Tensor]  # a rotary module's buffers, by name


def exact_frequencies(decoder: Any) -> dict[nn.Module, Frequencies]:
    """What the config gives for each rotary module. Raises if the module holds something else."""
    found = {}
    for rotary in _rotaries(decoder):
        with torch.device("cpu"):
            fresh = type(rotary)(config=getattr(rotary, "config", decoder.config))
        found[rotary] = dict(fresh.named_buffers(recurse=False))
        if not (follows_length(rotary) or "ringflash_frequencies" in vars(rotary)):
            _check_same(rotary, found[rotary])
    return found


def install(frequencies: dict[nn.Module, Frequencies]) -> None:
    for rotary, exact in frequencies.items():
        if "ringflash_frequencies" not in vars(rotary):
            for name, x in exact.items():
                device = rotary.get_buffer(name).device
                setattr(rotary, name, x.to(device, copy=True))
        vars(rotary)["ringflash_frequencies"] = exact
        override(rotary, "forward", _rotate)
        override(rotary, "_apply", _move_without_casting)


@contextmanager
def with_largest_position(decoder: nn.Module, largest_position: int) -> Iterator[None]:
    """Dynamic and longrope RoPE depend on the whole sequence's largest position, not on the shard's."""
    rotaries = [rotary for rotary in _rotaries(decoder) if follows_length(rotary)]
    for rotary in rotaries:
        vars(rotary)["ringflash_largest_position"] = largest_position
    try:
        yield
    finally:
        for rotary in rotaries:
            vars(rotary).pop("ringflash_largest_position", None)


def follows_length(decoder: nn.Module) -> bool:
    """Whether the frequencies change with the sequence's length."""
    kinds = " ".join(str(getattr(rotary, "rope_type", "")) for rotary in _rotaries(decoder))
    return "dynamic" in kinds or "longrope" in kinds


def _rotaries(decoder: nn.Module) -> list[nn.Module]:
    return [module for module in decoder.modules() if type(module).__name__.endswith("RotaryEmbedding")]


def _check_same(rotary: nn.Module, exact: Frequencies) -> None:
    for name, expected in exact.items():
        found = rotary.get_buffer(name)
        if found.is_meta:
            continue
        # The tolerance allows for an earlier cast to 16 bits.
        if found.shape != expected.shape or not found.float().cpu().allclose(expected.float(), 0.01, 1e-6):
            raise ValueError(
                f"{type(rotary).__name__}.{name} is not what the model's config gives. Set rope_parameters "
                "before the model is built, and call hf.enable before to_empty()."
            )


def _in_float32(rotary: nn.Module, name: str, device: torch.device) -> Tensor:
    """A buffer without the rounding of a cast that went round `_apply`. A user's changes are kept."""
    found, exact = getattr(rotary, name), vars(rotary)["ringflash_frequencies"][name]
    if found.is_meta:
        return exact.to(device, copy=True)
    if found.dtype == exact.dtype:
        return found.to(device)
    found, exact = found.to(device), exact.to(device)
    return torch.where(found == exact.to(found.dtype), exact, found.to(exact.dtype))


def _move_without_casting(rotary: nn.Module, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`Module._apply`, which `to`, `bfloat16` and `to_empty` all call."""
    before = {name: getattr(rotary, name) for name in vars(rotary)["ringflash_frequencies"]}
    stock(*args, **kwargs)
    for name, x in before.items():
        device = getattr(rotary, name).device
        setattr(rotary, name, x)
        setattr(rotary, name, _in_float32(rotary, name, device))
    return rotary


def _rotate(
    rotary: nn.Module, stock: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    for name, exact in vars(rotary)["ringflash_frequencies"].items():
        found = getattr(rotary, name)
        if (found.dtype, found.device) != (exact.dtype, x.device):
            setattr(rotary, name, _in_float32(rotary, name, x.device))
    largest, positions = vars(rotary).get("ringflash_largest_position"), position_ids.to(x.device)
    with _ExactOuterProducts():
        if largest is None:
            return stock(x, positions, *args, **kwargs)
        tables = stock(x, nn.functional.pad(positions, (0, 1), value=largest), *args, **kwargs)
    if isinstance(tables, Tensor):
        return tables[..., :-1, :]
    return tuple(table[..., :-1, :] for table in tables)


class _ExactOuterProducts(TorchFunctionMode):
    """Some versions get the angles from a matrix product, whose TF32 mode keeps 11 bits of a position."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.matmul, Tensor.__matmul__) and args[0].shape[-1] == 1:
            return args[0] * args[1]
        return func(*args, **(kwargs or {}))
