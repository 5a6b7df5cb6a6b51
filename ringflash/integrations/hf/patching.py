"""The ways in which the adapter steers stock code, and when each is allowed. The first is the best.

1. One of Transformers' registries, wherever there is one, as for attention and its mask.
2. `Patches.add` wraps a method of one module until the next `enable`. Hooks, weights and a model's
   signature stay as they are, so engines and trainers notice nothing.
3. A torch hook that is removed after one call, to change what goes into or comes out of a module.
4. `replaced_method`, `replaced_call` and `run_until` run a part of a `forward` that does several things.
   They last for one call.
5. `redirected` replaces a function that a layer calls by its global name, while that layer runs.

None of them changes a class, or leaves anything behind in Transformers' modules.
"""

import functools
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, NamedTuple, NoReturn

from torch import nn
from transformers import PreTrainedModel

from ringflash.integrations.hf import internals

Forward = Callable[..., Any]
Arguments = dict[str, Any]  # a stock function's arguments, by name


class _Wrapper(partial):
    """Unlike a closure, a partial follows its module through `copy.deepcopy` and pickling."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """torch.compile would compile each layer anew for its partials, but tells methods apart by code."""
        return self(*args, **kwargs)


def _unbound(function: Any) -> Any:
    """The wrapper whose `forward` this is, or else the function itself."""
    is_ours = isinstance(function, MethodType) and function.__func__ is _Wrapper.forward
    return function.__self__ if is_ours else function


class _Patch(NamedTuple):
    module: nn.Module
    method: str
    function: Forward
    wrapper: _Wrapper


class Patches:
    """The methods that have been wrapped in one model."""

    def __init__(self) -> None:
        self._patches: list[_Patch] = []

    def add(self, module: nn.Module, method: str, function: Forward) -> None:
        """Make `module.method(...)` call `function(module, stock_method, ...)`."""
        stock = _stock_method(module, method)
        names = ("__module__", "__name__", "__qualname__", "__doc__")  # Annotations may not be picklable.
        wrapper = _Wrapper(function, module, stock)
        update_wrapper(wrapper, stock, names, updated=())
        is_inner = method == "forward" and not isinstance(module, PreTrainedModel)
        setattr(module, method, wrapper.forward if is_inner else wrapper)
        self._patches.append(_Patch(module, method, function, wrapper))

    def undo(self, modules: Container[nn.Module], only: str | None = None) -> None:
        """Remove these modules' wrappers, or `only` those of one method."""
        for patch in reversed(self._patches):
            module, method, _, wrapper = patch
            if module in modules and only in (None, method):
                stock = wrapper.args[-1]
                if _unbound(vars(module).get(method)) is wrapper:
                    vars(module)[method] = stock
                # Someone may have wrapped the wrapper. From now on it only passes their calls on.
                wrapper.__setstate__((stock, (), {}, vars(wrapper)))  # type: ignore[attr-defined]
                self._patches.remove(patch)

    def is_lost(self, module: nn.Module) -> bool:
        """Whether Liger or a Hub kernel has replaced the module's forward, and so dropped its wrappers."""
        forward = _unbound(vars(module).get("forward"))
        if not isinstance(forward, MethodType):
            return forward is None
        if internals.is_ligers(
            type(module).forward
        ):  # Then a wrapper, such as TRL's, looks like Liger's too.
            return is_class_method(module, forward)
        return internals.has_hub_kernel(module) or internals.is_ligers(forward)

    def reapply_lost(self) -> None:
        """Put the dropped wrappers back, on top of the other library's forwards."""
        lost = [patch for patch in self._patches if patch.method == "forward" and self.is_lost(patch.module)]
        for patch in lost:
            self._patches.remove(patch)
            self.add(patch.module, "forward", patch.function)


def is_wrapped(module: nn.Module) -> bool:
    """Whether the module's outermost forward is one of ours."""
    return isinstance(_unbound(vars(module).get("forward")), _Wrapper)


def stock_forward(module: nn.Module) -> Forward:
    """The module's forward, or the one inside it if that is a wrapper of ours."""
    forward = _unbound(module.forward)
    return forward.args[-1] if isinstance(forward, _Wrapper) and forward.args else forward


def is_class_method(module: nn.Module, stock: Forward, method: str = "forward") -> bool:
    """Whether `stock` is the class's own method, and not another library's kernel or a user's wrapper."""
    while type(stock) is partial:
        stock = stock.func
    return getattr(stock, "__func__", stock) is getattr(type(module), method)


def by_name(function: Forward, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """All of a call's arguments as keywords."""
    if not args:
        return kwargs
    return dict(**dict(zip(inspect.signature(function).parameters, args, strict=False)), **kwargs)


def _stock_method(module: nn.Module, method: str) -> Forward:
    stock = _unbound(getattr(module, method))
    if _hides_arguments(stock):  # `by_name` needs the names, so take them from the class.
        inherited = (vars(kind)[method] for kind in type(module).__mro__ if method in vars(kind))
        described = next((x.__get__(module) for x in inherited if not _hides_arguments(x)), stock)
        return update_wrapper(partial(stock), described, (), ())
    if isinstance(stock, MethodType) and stock.__name__ != method:  # pickle finds a method by its name.
        return partial(stock.__func__, stock.__self__)
    return stock


def _hides_arguments(function: Forward) -> bool:
    return any(x.kind is x.VAR_POSITIONAL for x in inspect.signature(function).parameters.values())


@contextmanager
def replaced_method(module: nn.Module, method: str, function: Forward) -> Iterator[None]:
    """Replace a method for a while. A `forward` still runs between the module's hooks."""
    earlier = vars(module).get(method)
    setattr(module, method, function)
    try:
        yield
    finally:
        delattr(module, method)
        if earlier is not None:
            setattr(module, method, earlier)


def replaced_call(module: nn.Module, function: Forward) -> AbstractContextManager[None]:
    """Make `module(...)` call `function` for a while, and none of the module's hooks."""
    return replaced_method(module, "_compiled_call_impl", function)


class EarlyExit(Exception):
    """Ends a stock `forward` as soon as it has made the value that is needed, which is `args[0]`."""


def run_until(module: nn.Module, forward: Forward, /, **arguments: Any) -> Any:
    """Run `forward(**arguments)` only until it has called `module`, and return what that call returned."""

    def stop(_: nn.Module, __: Any, outputs: Any) -> NoReturn:
        raise EarlyExit(outputs)

    with module.register_forward_hook(stop):
        try:
            forward(**arguments)
        except EarlyExit as early:
            return early.args[0]
    raise ValueError(
        f"The model's forward never calls its {type(module).__name__}, so it cannot be split. If you have "
        "replaced that module, call hf.enable(model) again."
    )


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Turn off these modules' dropout for a while."""
    modes = {module: module.training for module in modules}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


_redirections: ContextVar[Mapping[Forward, Forward]] = ContextVar("redirections")  # by stock function
_redirecting = threading.Lock()
_users: Counter[tuple[str, str]] = Counter()  # of each redirected name, over all threads


def globals_of(module: nn.Module) -> dict[str, Any]:
    """The names that the module's own `forward` sees. FSDP2 gives a module a subclass from elsewhere."""
    defining = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return vars(sys.modules[defining.__module__])


@contextmanager
def redirected(module: nn.Module, functions: Mapping[str, Forward]) -> Iterator[None]:
    """Make the module's code call `functions[name](stock_function, ...)` where it calls `name(...)`.

    Other threads may run a model of the same family meanwhile, and they still get the stock functions.
    """
    namespace, ours = globals_of(module), dict(_redirections.get({}))
    with ExitStack() as stack:
        for name in functions.keys() & namespace.keys():
            ours[stack.enter_context(_dispatching(namespace, name))] = functions[name]
        stack.callback(_redirections.reset, _redirections.set(ours))
        yield


@contextmanager
def _dispatching(namespace: dict[str, Any], name: str) -> Iterator[Forward]:
    """Keep a dispatcher in a global function's place while any thread needs it. Yields the function."""
    key = namespace["__name__"], name
    with _redirecting:
        if not _users[key]:
            namespace[name] = _dispatcher_for(namespace[name])
        _users[key] += 1
        stock = namespace[name].stock
    try:
        yield stock
    finally:
        with _redirecting:
            _users[key] -= 1
            if not _users[key]:
                namespace[name] = stock


@functools.cache  # torch.compile would compile again for each new function.
def _dispatcher_for(stock: Forward) -> Forward:
    def dispatcher(*args: Any, **kwargs: Any) -> Any:
        ours = _redirections.get({}).get(stock)
        return stock(*args, **kwargs) if ours is None else ours(stock, *args, **kwargs)

    vars(dispatcher)["stock"] = stock
    return dispatcher
