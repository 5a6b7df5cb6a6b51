"""Rotary embeddings that are the same on every rank, and exact at any position.

Each rotary module hands its work to a float32 copy outside the model, where `model.bfloat16()`, an engine
or `to_empty` cannot reach the frequencies.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ringflash.integrations.hf.modules import override


class _Fp32Copy:
    def __init__(self, rotary: nn.Module, config: Any) -> None:
        with torch.device("cpu"):
            self.module = type(rotary)(config=config)
        _check_same(rotary, self.module)
        self.device = torch.device("cpu")
        self.largest_position: int | None = None


def fp32_copies(decoder: Any) -> dict[nn.Module, _Fp32Copy]:
    return {x: _Fp32Copy(x, getattr(x, "config", decoder.config)) for x in _rotaries(decoder)}


def install(copies: dict[nn.Module, _Fp32Copy]) -> None:
    for rotary, exact in copies.items():
        vars(rotary)["ringflash_fp32"] = exact
        override(rotary, "forward", _rotate)


@contextmanager
def with_largest_position(decoder: nn.Module, largest_position: int) -> Iterator[None]:
    """Dynamic and longrope RoPE depend on the whole sequence's largest position, not on the shard's."""
    copies = [vars(rotary)["ringflash_fp32"] for rotary in _rotaries(decoder)]
    for exact in copies:
        exact.largest_position = largest_position
    try:
        yield
    finally:
        for exact in copies:
            exact.largest_position = None


def follows_length(decoder: nn.Module) -> bool:
    """Whether the frequencies change with the sequence's length."""
    kinds = " ".join(str(getattr(rotary, "rope_type", "")) for rotary in _rotaries(decoder))
    return "dynamic" in kinds or "longrope" in kinds


def _rotaries(decoder: nn.Module) -> list[nn.Module]:
    return [module for module in decoder.modules() if type(module).__name__.endswith("RotaryEmbedding")]


def _check_same(rotary: nn.Module, exact: nn.Module) -> None:
    if follows_length(rotary):
        return
    close = partial(torch.allclose, rtol=0.01, atol=1e-6)  # They may have been rounded to 16 bits.
    for name, fresh in exact.named_buffers():
        found = rotary.get_buffer(name)
        if not found.is_meta and not (
            found.shape == fresh.shape and close(found.float().cpu(), fresh.float())
        ):
            raise ValueError(
                f"{type(rotary).__name__}.{name} is not what the model's config gives. Set rope_parameters "
                "before the model is built, and call hf.enable before to_empty()."
            )


def _rotate(rotary: nn.Module, _: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    exact = vars(rotary)["ringflash_fp32"]
    if exact.device != x.device:
        exact.module, exact.device = exact.module.to(x.device), x.device
    tokens, positions = position_ids.shape[-1], position_ids.to(x.device)
    if exact.largest_position is not None:
        positions = nn.functional.pad(positions, (0, 1), value=exact.largest_position)
    with _ExactOuterProducts():
        tables = exact.module(x, positions, *args, **kwargs)
    if isinstance(tables, Tensor):
        return tables[:, :tokens]
    return tuple(table[:, :tokens] for table in tables)


class _ExactOuterProducts(TorchFunctionMode):
    """Some versions get the angles from a matrix product, whose TF32 mode keeps 11 bits of a position."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.matmul, Tensor.__matmul__) and args[0].shape[-1] == 1:
            return args[0] * args[1]
        return func(*args, **(kwargs or {}))
