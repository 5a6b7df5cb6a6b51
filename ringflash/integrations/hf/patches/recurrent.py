"""A model's mixers, its recurrent and convolutional layers, on packed documents and across a ring.

Mixers call a few module-level functions by name. Those are replaced by ones that run `mixer_functions` inside
an enabled mixer, and the stock function anywhere else. As for attention, the layout or the documents travel
in the mask, the one argument that reaches every mixer, also when a checkpoint recomputes.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.masks import BatchMask, padding_in, shard_mask_in
from ringflash.integrations.hf.mixer_functions import CONVOLUTION, FUNCTIONS, SCANS
from ringflash.integrations.hf.mixers import MAKE_MASK, has_state, mixers
from ringflash.integrations.hf.modules import by_name, globals_of, intercept, override, setting
from ringflash.integrations.hf.patches import attention

Forward = Callable[..., Any]
Options = dict[str, Any]  # `layout` or `documents`, and `backend`, as `ringflash.recurrence` takes them


@dataclass(frozen=True)
class _MixerMask:
    padding: Tensor | None  # the stock mask
    options: Options | None  # None leaves the call to the stock functions, which can use a cache


_in_decoder: ContextVar[_MixerMask | None] = ContextVar("in_decoder", default=None)
_in_mixer: ContextVar[tuple[Options, Counter[str]] | None] = ContextVar("in_mixer", default=None)
_in_reference: ContextVar[bool] = ContextVar("in_reference", default=False)


def install(decoder: PreTrainedModel, backend: str | None) -> None:
    """Call it before `decoder_forward` is installed, so that it sees the masks which that makes."""
    if found := mixers(decoder):
        override(decoder, "forward", partial(_decoder_forward, "eager" if backend == "eager" else None))
    for mixer in found:
        override(mixer, "forward", _mixer_forward)


def without_kernels(model: nn.Module) -> AbstractContextManager[None]:
    """Keep stock mixers from fla's and Mamba's kernels, which round float32 and so make a poor reference."""
    for mixer in mixers(model):
        _intercept_functions(mixer)
    return setting(_in_reference, True)


def _decoder_forward(
    backend: str | None, decoder: PreTrainedModel, stock: Forward, *args: Any, **kwargs: Any
) -> Any:
    arguments = by_name(stock, args, kwargs)
    if not attention.is_enabled(decoder):
        return stock(**arguments)
    where = _where(arguments)
    wants_cache = internals.cache_in(arguments) is not None or arguments.get("use_cache")
    if where and wants_cache:
        raise ValueError("Recurrent layers cannot keep a cache of packed documents. Pass use_cache=False.")
    if where or (decoder.training and not wants_cache):
        arguments["use_cache"] = False
    elif arguments.get("use_cache") is None:
        wants_cache = wants_cache or decoder.config.use_cache
    padding = padding_in(arguments.get("attention_mask"))
    intercept(globals_of(decoder), MAKE_MASK, _make_mask)
    with setting(_in_decoder, _MixerMask(padding, None if wants_cache else where | {"backend": backend})):
        return stock(**arguments)


def _where(arguments: dict[str, Any]) -> Options:
    """The layout, the documents, or nothing if each row is one document."""
    mask = arguments.get("attention_mask")
    if shard := shard_mask_in(mask):
        return {"layout": shard.layout}
    documents = BatchMask(padding_in(mask), arguments.get("position_ids")).documents()
    return {} if documents is None else {"documents": documents}


def _make_mask(stock: Forward, *args: Any, **kwargs: Any) -> Any:
    if (mask := _in_decoder.get()) is None:
        return stock(*args, **kwargs)
    return replace(mask, padding=stock(**by_name(stock, args, kwargs) | {"attention_mask": mask.padding}))


def _mixer_forward(mixer: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    mask = next((x for x in (*args, *kwargs.values()) if isinstance(x, _MixerMask)), None)
    if mask is None:
        _refuse_lost_documents(mixer)
        return stock(*args, **kwargs)
    args = tuple(mask.padding if x is mask else x for x in args)
    kwargs = {name: mask.padding if x is mask else x for name, x in kwargs.items()}
    if mask.options is None:
        return stock(*args, **kwargs)
    if internals.has_hub_kernel(mixer):  # A kernel for the whole layer calls none of the functions.
        stock = partial(type(mixer).forward, mixer)
    _intercept_functions(mixer)
    calls: Counter[str] = Counter()
    with setting(_in_mixer, (mask.options, calls)):
        result = stock(*args, **kwargs)
    convolutions = sum(isinstance(child, nn.Conv1d) for child in mixer.children())
    if calls[CONVOLUTION] < convolutions or (has_state(mixer) and not any(calls[name] for name in SCANS)):
        raise ValueError(
            f"{type(mixer).__name__} ran kernels that know nothing of ranks or packed documents. "
            "Load the model without use_kernels=True, and do not kernelize it."
        )
    return result


def _refuse_lost_documents(mixer: nn.Module) -> None:
    mask = _in_decoder.get()
    if mask is not None and (mask.options or {}).keys() & {"layout", "documents"}:
        raise ValueError(
            f"{type(mixer).__name__} did not get the model's mask, so it cannot tell where documents start. "
            "Pass a 2-D attention_mask or none, and position_ids that restart in each document."
        )


def _intercept_functions(mixer: nn.Module) -> None:
    for name in FUNCTIONS:
        intercept(globals_of(mixer), name, partial(_dispatch, name))


def _dispatch(name: str, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    if (inside := _in_mixer.get()) is None:
        return (internals.plain_function(stock) if _in_reference.get() else stock)(*args, **kwargs)
    options, calls = inside
    calls[name] += 1
    return FUNCTIONS[name](options, *args, **kwargs)
