"""Whose hooks a module has, and running it many times while its engine sees one call.

ZeRO 3 and FSDP2 gather weights in a module's hooks, with all ranks. Ranks differ in their numbers of
tiles, so those hooks must run once, around all tiles. A user's hooks must run on each tile instead.
This module uses private names of `nn.Module`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from ringflash.integrations.hf.patching import replaced_method

_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_ENGINES = ("deepspeed.", "torch.distributed.fsdp.")

Table = dict[int, Callable[..., Any]]
Result = TypeVar("Result")


class Hooked(IntEnum):
    """Who has hooks on some modules. A larger value rules out more fast paths."""

    NOBODY = 0
    ENGINE = 1
    USER = 2


_in_forward: WeakKeyDictionary[nn.Module, Hooked] = WeakKeyDictionary()  # by the last pass with gradients


def hooked(modules: Iterable[nn.Module]) -> Hooked:
    """Who has hooks on these modules, or inside them. In backward, a hook that forward met still counts.

    A checkpoint must recompute on the path that forward took, even if that hook has gone since.
    """
    return max(map(_hooked, modules), default=Hooked.NOBODY)


def _hooked(module: nn.Module) -> Hooked:
    tables = list(filter(None, _tables_of(module.modules())))
    now = Hooked(bool(tables) + any(_select(table, of_engine=False) for table in tables))
    before = _in_forward.get(module, Hooked.NOBODY)
    if now == before or not torch.is_grad_enabled():
        return now
    if ModuleTracker().is_bw:
        return max(now, before)
    _in_forward[module] = now
    return now


class Hooks:
    """The hooks that some modules have now, and the global ones, sorted into an engine's and a user's."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._tables = _tables_of(modules)
        self._of_engine = [_select(table, of_engine=True) for table in self._tables]
        self._of_user = [_select(table, of_engine=False) for table in self._tables]
        self._managed = [m for m in modules if _select(getattr(m, _TABLES[0]), of_engine=True)]

    @property
    def user_has_any(self) -> bool:
        return any(self._of_user)

    def of_user_alone(self) -> AbstractContextManager[None]:
        return self._only(self._of_user)

    def with_weights(self, function: Callable[[Tensor], Result], x: Tensor) -> Result:
        """Run `function(x)` as if it were the forward of all the modules, so the engine gathers them."""
        with self._only(self._of_engine):
            return _as_forward_of(self._managed, function, x)

    @contextmanager
    def _only(self, contents: list[Table]) -> Iterator[None]:
        earlier = [dict(table) for table in self._tables]
        self._fill(contents)
        try:
            yield
        finally:
            self._fill(earlier)

    def _fill(self, contents: list[Table]) -> None:
        for table, content in zip(self._tables, contents, strict=True):
            table.clear()
            table.update(content)


def _tables_of(modules: Iterable[nn.Module]) -> list[Table]:
    tables = [getattr(module, name) for module in modules for name in _TABLES]
    return tables + [getattr(nn.modules.module, f"_global{name}") for name in _TABLES]


def _select(table: Table, of_engine: bool) -> Table:
    return {
        key: hook
        for key, hook in table.items()
        if str(getattr(hook, "__module__", "")).startswith(_ENGINES) == of_engine
    }


def _as_forward_of(modules: Sequence[nn.Module], function: Callable[[Tensor], Result], x: Tensor) -> Result:
    if not modules:
        return function(x)
    first, own = modules[0], modules[0].forward

    def forward(x: Tensor) -> Result:
        with replaced_method(first, "forward", own):
            return _as_forward_of(modules[1:], function, x)

    with replaced_method(first, "forward", forward):
        return nn.Module.__call__(first, x)  # A ParameterDict refuses to be called.
