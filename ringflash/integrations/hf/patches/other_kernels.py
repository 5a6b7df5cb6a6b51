"""Liger's kernels and Transformers' Hub kernels, applied after `enable`.

Both replace a module's `forward` instead of wrapping it, and so drop ringflash's. Transformers does so by
default, at every `train()` and `eval()` of a loaded model. Ours then goes back on top of theirs.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.modules import decoder_of, override, override_again

Method = Callable[..., Any]


def install(model: PreTrainedModel) -> None:
    for name in internals.KERNELIZING:
        if hasattr(model, name):
            override(model, name, _restoring_after)
    override(decoder_of(model), "forward", partial(_restoring_before, model))  # Liger gives no notice.


def restore(model: nn.Module) -> None:
    for module in model.modules():
        if _was_replaced(module):
            override_again(module)


def _was_replaced(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    if isinstance(forward, MethodType):
        return internals.has_hub_kernel(module) or internals.is_ligers(forward)
    return forward is None


def _restoring_after(model: PreTrainedModel, stock: Method, *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **kwargs)
    restore(model)
    return result


def _restoring_before(model: PreTrainedModel, _: nn.Module, stock: Method, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and internals.cache_in(kwargs) is None:  # Decoding has no time.
        restore(model)
    return stock(*args, **kwargs)
