"""PEFT's plain LoRA layers, in the activations' 16 bits and with few passes over them.

PEFT casts a layer's input to its adapter's fp32, and then scales, adds and casts the adapter's output, each
in a pass of its own. Here the adapter's small weights are cast and scaled instead, and a matmul adds.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ringflash.base.weights import is_sharded
from ringflash.integrations.hf.hooks import Hooked, Hooks, hooked
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patches.fused import conditions
from ringflash.integrations.hf.patches.fused.projection import Projection
from ringflash.integrations.hf.patching import Forward, Patches, is_class_method, stock_forward

_verdicts: dict[type, bool] = {}  # of the trials, by the layer's class


class LoraLayers:
    """Keeps a model's LoRA layers patched. PEFT may add or remove them at any time."""

    def __init__(self) -> None:
        self._layers: list[nn.Module] = []

    def follow(self, patches: Patches, parts: ModelParts) -> None:
        if torch.compiler.is_compiling():
            return
        layers = [x for x in parts.linear_layers if _is_pefts(x)]
        if layers != self._layers:
            patches.undo(set(self._layers), only="forward")
            self._layers = layers
            for layer in layers:
                patches.add(layer, "forward", _forward)


def projection_of(module: Any, x: Tensor) -> Projection | None:
    """The module's weights, if a call on a tensor like `x` is only their matmuls, with no hook or dropout."""
    if hooked([module]):
        return None
    if not _is_pefts(module):
        return Projection(module.weight) if _is_one_matmul(module, x) else None
    adapter = _adapter_of(module, x) if is_class_method(module, stock_forward(module)) else None
    if adapter is None or adapter.drops:
        return None
    base = module.base_layer
    return Projection(base.weight, *adapter.weights(x.dtype)) if _is_one_matmul(base, x) else None


class _Adapter(NamedTuple):
    a: nn.Linear
    b: nn.Linear
    dropout: nn.Module
    scale: float

    @property
    def drops(self) -> bool:
        return isinstance(self.dropout, nn.Dropout) and self.dropout.training and self.dropout.p > 0

    def weights(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.a.weight.to(dtype), (self.b.weight * self.scale).to(dtype)


def _forward(layer: Any, stock: Forward, *args: Any, **kwargs: Any) -> Tensor:
    """A plain base's matmul is joined with the adapter's. A quantized or sharded base is called."""
    if len(args) != 1 or kwargs or not conditions.takes(*args, projected=True):
        return stock(*args, **kwargs)
    x, base, hooks = args[0], layer.base_layer, hooked(layer.children())
    adapter = _adapter_of(layer, x) if is_class_method(layer, stock) else None
    if adapter is None or hooks is Hooked.USER:
        return stock(x)
    rows = x.reshape(-1, x.shape[-1]).to(conditions.matmul_dtype(x))
    if hooks is Hooked.NOBODY and _is_one_matmul(base, rows):
        out = Projection(base.weight, *adapter.weights(rows.dtype)).forward(rows, adapter.dropout(rows))
        return out.view(*x.shape[:-1], out.shape[1])
    result = base(x)

    def add_adapter(dropped: Tensor) -> Tensor:
        a, b = adapter.weights(rows.dtype)
        if result.dtype != rows.dtype:  # Under autocast, a quantized layer returns its input's float32.
            return result + (dropped @ a.T @ b.T).view_as(result)
        return torch.addmm(result.reshape(len(rows), len(b)), dropped @ a.T, b.T).view_as(result)

    return Hooks([adapter.a, adapter.b]).with_weights(add_adapter, adapter.dropout(rows))


def _is_pefts(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.tuners.lora.")


def _is_bare_linear(module: Any) -> bool:
    return type(module) is nn.Linear and "forward" not in vars(module) and module.bias is None


def _is_one_matmul(module: Any, x: Tensor) -> bool:
    """Whether a call is one matmul with the module's weight, and no cast or gather."""
    return (
        _is_bare_linear(module)
        and conditions.takes(x, module.weight)
        and x.dtype == module.weight.dtype == conditions.matmul_dtype(x)
        and not is_sharded(module.weight)
    )


def _adapter_of(layer: Any, x: Tensor) -> _Adapter | None:
    """The layer's one active adapter, if it is plain LoRA."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.disable_adapters or layer.merged or names[0] in layer.lora_variant:
        return None
    tables = layer.lora_A, layer.lora_B, layer.lora_dropout, layer.scaling
    a, b, dropout, _ = adapter = _Adapter(*(table[names[0]] for table in tables))
    if not (_is_bare_linear(a) and _is_bare_linear(b) and type(dropout) in (nn.Identity, nn.Dropout)):
        return None
    # float16 lacks the range of an fp32 adapter's gradients. Under autocast, PEFT uses it too.
    has_range = x.dtype in (torch.bfloat16, a.weight.dtype) or torch.is_autocast_enabled(x.device.type)
    if (
        "forward" in vars(dropout)
        or not has_range
        or not conditions.takes(x, a.weight, b.weight, projected=True)
    ):
        return None
    if type(layer) not in _verdicts:
        _verdicts[type(layer)] = bool(conditions.tried(_computes_lora, layer, names[0]))
    return adapter if _verdicts[type(layer)] else None


class _Matmul(NamedTuple):
    """Stands for a linear layer in a trial."""

    weight: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weight.T


def _computes_lora(layer: nn.Module, name: str) -> bool:
    x, kept, weight, a, b = (conditions.numbers(4, 4, seed=n).cos() for n in range(5))
    parts = {"lora_A": _Matmul(a), "lora_B": _Matmul(b), "lora_dropout": kept.mul, "scaling": 0.3}
    tables = {table: {name: part} for table, part in parts.items()}
    got = type(layer).forward(conditions.stand_in(layer, base_layer=_Matmul(weight), **tables), x.clone())
    return conditions.agree(got, x @ weight.T + 0.3 * (kept * x) @ a.T @ b.T, 1e-7)
