"""The sizes of a model that its time and memory depend on."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

from ringflash.monitor import model_shape
from ringflash.monitor.flops import dense_flops_per_token
from ringflash.monitor.model_shape import AttentionShape, Recurrence


class Model(NamedTuple):
    layers: int
    width: int
    weights: int  # all that are trained, with every expert
    active_weights: int  # those that a token is multiplied with
    largest_unit: int  # the weights of the largest layer, or of the head: ZeRO 3 gathers them at once
    attention: Counter[AttentionShape]  # how many layers have each shape
    recurrences: tuple[Recurrence, ...] = ()
    frozen_weights: int = 0  # of a vision tower

    @property
    def window(self) -> int | None:
        """The window that every attention layer has, which `balanced` counts the work for."""
        windows = {shape.window for shape in self.attention}
        return windows.pop() if len(windows) == 1 else None

    def with_window(self, window: int) -> "Model":
        shapes = (shape._replace(window=window) for shape in self.attention.elements())
        return self._replace(attention=Counter(shapes))

    def summary(self) -> str:
        return (
            f"{self.weights / 1e9:,.2f}B weights, of which a token is multiplied with "
            f"{self.active_weights / 1e9:,.2f}B. Of {self.layers} layers, {self.attention.total()} have "
            f"attention and {len(self.recurrences)} a recurrence."
        )


LLAMA_3_8B = Model(
    layers=32,
    width=4096,
    weights=8_030_261_248,
    active_weights=7_504_658_432,
    largest_unit=128_256 * 4096,
    attention=Counter({AttentionShape(32, 8, 128, 128): 32}),
)


def read_model(name: str) -> Model:
    """Build the model without memory for its weights, and count its modules."""
    import transformers

    from ringflash.integrations.hf.configs import load_config

    config = load_config(name)
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(config, trust_remote_code=False).requires_grad_()
    text, modules = config.get_text_config(), model_shape.text_modules(model)
    trained = sum(x.numel() for x in {x for module in modules for x in module.parameters(recurse=False)})
    layers = [layer for module in modules if isinstance(module, nn.ModuleList) for layer in module]
    return Model(
        text.num_hidden_layers,
        text.hidden_size,
        trained,
        round(dense_flops_per_token(model) / 6),
        max(_weights(unit) for unit in [*layers, model.get_output_embeddings()]),
        Counter(model_shape.attention_shapes(model)),
        tuple(model_shape.recurrences(model)),
        _weights(model) - trained,
    )


def _weights(module: nn.Module) -> int:
    return sum(x.numel() for x in module.parameters())
