"""RoPE. Attention modules call a module-level function for it, which is redirected inside enabled ones."""

import functools
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patches.fused import conditions
from ringflash.integrations.hf.patching import Forward, Patches, globals_of, redirected
from ringflash.kernels.rotation import Rotation

_FUNCTIONS = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave")


class _Form(NamedTuple):
    token_axis: int
    rotation: Rotation
    dtypes: tuple[torch.dtype, ...]  # of the results


def install(patches: Patches, parts: ModelParts) -> None:
    for module in parts.attentions:
        if globals_of(module).keys() & _FUNCTIONS:
            patches.add(module, "forward", _forward)


def _forward(module: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    if not conditions.takes(args[0] if args else kwargs.get("hidden_states")):
        return stock(*args, **kwargs)
    with redirected(module, dict.fromkeys(_FUNCTIONS, _rotate)):
        return stock(*args, **kwargs)


def _rotate(stock: Forward, *args: Any, **options: Any) -> Any:
    """`args` are one or two tensors to rotate, and then the cosines and the sines."""
    if len(args) not in (3, 4) or not conditions.takes(*args):
        return stock(*args, **options)
    *inputs, cos, sin = args
    kinds, form = tuple((x.ndim, x.shape[-1], x.dtype) for x in args), None
    if all(type(x) is int for x in options.values()) and not (cos.requires_grad or sin.requires_grad):
        form = _form_of(stock, kinds, *options.items())
    if form is None or not all(_fits(x.transpose(1, form.token_axis), cos, sin) for x in inputs):
        return stock(*args, **options)
    results = tuple(
        conditions.kernels()
        .rotated(x.transpose(1, form.token_axis), cos, sin, form.rotation, dtype)
        .transpose(1, form.token_axis)
        for x, dtype in zip(inputs, form.dtypes, strict=True)
    )
    return results if len(results) == 2 else results[0]


def _fits(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return (
        cos.shape == sin.shape
        and len(cos) in (1, len(x))
        and cos.shape[1] == x.shape[1]
        and x.numel() < 2**31 * x.shape[3]
    )


@functools.cache
def _form_of(stock: Forward, kinds: tuple[Any, ...], *options: tuple[str, int]) -> _Form | None:
    """Try the stock function out. `kinds` has each argument's number of dimensions, last size and dtype."""
    if [kind[0] for kind in kinds] != [4] * (len(kinds) - 2) + [3, 3]:
        return None
    columns = kinds[-1][1]
    cos, sin = (conditions.numbers(2, 5, columns, seed=n).cos() for n in range(2))
    inputs = [conditions.numbers(2, 5, 3, dim, seed=2 + n).cos() for n, (_, dim, _) in enumerate(kinds[:-2])]

    def run(axis: int, dtypes: list[torch.dtype]) -> list[Tensor]:
        arguments = [*(x.transpose(1, axis) for x in inputs), cos, sin]
        results = stock(
            *(x.to(dtype, copy=True) for x, dtype in zip(arguments, dtypes, strict=True)), **dict(options)
        )
        return [x.transpose(1, axis) for x in (results if len(inputs) == 2 else [results])]

    def trial(axis: int, rotation: Rotation) -> _Form | None:
        found = zip(run(axis, [torch.float64] * len(kinds)), inputs, strict=True)
        if not all(conditions.agree(got, rotation.formula(x, cos, sin), 1e-4) for got, x in found):
            return None
        return _Form(axis, rotation, tuple(x.dtype for x in run(axis, [kind[2] for kind in kinds])))

    sizes = [(columns // 2, columns // 2), (columns // 2, 0), (columns, 0)]
    for axis, neighbours, size in product((2, 1), [(False, False), (True, False), (True, True)], sizes):
        if form := conditions.tried(trial, axis, Rotation(*size, *neighbours)):
            return form
    return None
