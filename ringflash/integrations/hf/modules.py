"""Finding a model's parts, and replacing a method on one instance."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer


def transformer_in(model: nn.Module) -> PreTrainedModel:
    """The Transformers model itself, inside any wrappers such as PEFT's, DDP or an engine."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    for module in modules:
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"Expected a Transformers model, not {type(model).__name__}.")


def is_classifier(model: PreTrainedModel) -> bool:
    """Whether the model has a head, and one that is no language model's."""
    return model.base_model is not model and not model.can_generate()


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """The stack of text layers, without a head or a vision tower."""
    decoder = model.get_decoder()
    if not isinstance(decoder, PreTrainedModel):  # ModernBERT calls its head `decoder`.
        return model.base_model
    return getattr(decoder, "model", decoder) if decoder.can_generate() else decoder  # as Llama 4 needs


def output_layer_of(model: PreTrainedModel) -> Any:
    """The layer that makes the logits. It may belong to a language model inside a multimodal one."""
    found = (x.get_output_embeddings() for x in model.modules() if isinstance(x, PreTrainedModel))
    return next((layer for layer in found if layer is not None), None)


def layers(model: nn.Module) -> list[nn.Module]:
    """The model's decoder layers, first to last: the units to give FSDP2's `fully_shard`."""
    decoder = decoder_of(transformer_in(model))
    return [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]


def without_balancing(model: nn.Module) -> dict[str, bool]:
    """The arguments that leave out the experts' balancing loss, which is no sum over tokens."""
    config = transformer_in(model).config.get_text_config()
    return {"output_router_logits": False} if getattr(config, "output_router_logits", False) else {}


def unshare_config(model: PreTrainedModel) -> None:
    """Give the model a config of its own. Attention is set there, and other models may hold the same."""
    copies: dict[int, Any] = {}
    originals = {module: module.config for module in model.modules() if "config" in vars(module)}
    for module, config in originals.items():
        module.config = copy.deepcopy(config, copies)


class _Override(partial):
    """Unlike a closure, a partial follows its module through `copy.deepcopy` and pickling."""


def override(module: nn.Module, method: str, function: Callable[..., Any]) -> None:
    """Make `module.method(...)` call `function(module, stock_method, ...)`.

    Hooks, parameters and the signature stay as they are, so engines and Trainer notice nothing.
    """
    stock = getattr(module, method)
    if _hides_arguments(stock):  # such as a wrapper's (*args, **kwargs), which `by_name` cannot read
        inherited = (vars(kind)[method] for kind in type(module).__mro__ if method in vars(kind))
        described = next((x.__get__(module) for x in inherited if not _hides_arguments(x)), stock)
        stock = update_wrapper(partial(stock), described, (), ())
    names = ("__module__", "__name__", "__qualname__", "__doc__")  # Annotations may not be picklable.
    setattr(module, method, update_wrapper(_Override(function, module, stock), stock, names, updated=()))
    if method == "forward":
        vars(module).setdefault("ringflash_forwards", []).append(function)


def override_again(module: nn.Module) -> None:
    """Override a module's `forward` as before, after another library has replaced it."""
    for function in vars(module).pop("ringflash_forwards", ()):
        override(module, "forward", function)


def is_overridden(module: nn.Module, method: str) -> bool:
    return isinstance(vars(module).get(method), _Override)


def _hides_arguments(function: Callable[..., Any]) -> bool:
    return any(x.kind is x.VAR_POSITIONAL for x in inspect.signature(function).parameters.values())


def by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of a call's arguments as keywords."""
    if not args:
        return kwargs
    return dict(**dict(zip(inspect.signature(function).parameters, args, strict=False)), **kwargs)


def remove_overrides(model: nn.Module, only: str | None = None) -> None:
    for module in model.modules():
        vars(module).pop("ringflash_forwards", None)
        for method, value in list(vars(module).items()):
            while isinstance(value, _Override) and only in (None, method):
                value = vars(module)[method] = value.args[-1]


def globals_of(module: nn.Module) -> dict[str, Any]:
    """The names that the module's own `forward` sees. FSDP2 gives a module a subclass from elsewhere."""
    defining = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return vars(sys.modules[defining.__module__])


def intercept(namespace: dict[str, Any], name: str, function: Callable[..., Any]) -> None:
    """Make a modelling module's `name(...)` call `function(stock_function, ...)`.

    This is done at the call, since a model may have been enabled in another process.
    """
    if (stock := namespace.get(name)) is None or getattr(stock, "__module__", None) == __name__:
        return
    namespace[name] = lambda *args, **kwargs: function(
        stock, *args, **kwargs
    )  # which torch.compile can trace


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Run `forward` between the module's hooks, which is where engines gather its weights."""
    return replaced_method(module, "forward", forward)


@contextmanager
def replaced_method(module: nn.Module, method: str, function: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get(method)
    setattr(module, method, function)
    try:
        yield
    finally:
        delattr(module, method)
        if earlier is not None:
            setattr(module, method, earlier)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
