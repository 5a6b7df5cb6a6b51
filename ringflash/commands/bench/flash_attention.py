"""FlashAttention 3 and 4, where they are installed. Packed documents go through their varlen functions."""

import functools
import importlib
import sys
from collections.abc import Callable
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ringflash.commands.bench.cases import Case

MODULES = {"fa3": "flash_attn_interface", "fa4": "flash_attn.cute"}
IN_TRANSFORMERS = {"fa3": "flash_attention_3", "fa4": "flash_attention_4"}


@functools.cache
def installed(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(MODULES[name])
    except ImportError as error:
        print(f"Left out {name}: {error}", file=sys.stderr)
        return None


def boundaries(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def causal(name: str, scale: float) -> Callable[..., Tensor]:
    library: Any = installed(name)
    return lambda *inputs: _output(library.flash_attn_func(*inputs, causal=True, softmax_scale=scale))


def _output(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def attention(name: str, case: Case, device: torch.device) -> Callable[..., Tensor] | None:
    """Its function, or None if it cannot express the case. FP8 is a plain cast, without backward."""
    options = case.options(device)
    if device.type != "cuda" or options.keys() & {"alibi_slopes", "dropout"} or not installed(name):
        return None
    library: Any = installed(name)
    function, given = library.flash_attn_func, {"causal": case.mask.causal, "softcap": 0.0}
    given |= {key: options[key] for key in options.keys() & {"softcap", "deterministic"}}
    window = {"window_size": (case.window - 1, case.window - 1)} if case.window else {}
    if case.mask.documents:
        lengths = case.mask.documents[0] * case.batch
        edges, longest = boundaries(lengths, device), max(lengths)
        function = functools.partial(
            library.flash_attn_varlen_func,
            cu_seqlens_q=edges,
            cu_seqlens_k=edges,
            max_seqlen_q=longest,
            max_seqlen_k=longest,
        )

    def attend(*inputs: Tensor) -> Tensor:
        qkv = [x.detach().to(torch.float8_e4m3fn) for x in inputs] if "fp8" in case.switches else inputs
        rows = (x.flatten(0, 1) if case.mask.documents else x for x in qkv)
        out = _output(function(*rows, **given, **window))
        return out.unflatten(0, inputs[0].shape[:2]) if case.mask.documents else out

    return attend
