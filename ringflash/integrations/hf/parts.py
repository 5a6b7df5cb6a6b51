"""`ModelParts`: which of a model's modules is what. Every guess about a module by its name is made here."""

import inspect
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.configs import is_multimodal


class ModelParts:
    """The parts of a Transformers model, which may be inside wrappers such as PEFT's, DDP or an engine.

    PEFT may replace the head, a linear layer, the experts or a tower at any time, so those are looked up at
    each use.

    Attributes:
        model: the Transformers model itself.
        backbone: the model without its head. It takes `input_ids` and any images, and returns hidden states.
        decoder: the stack of text layers. In a text model, it is the backbone.
        mixers: the recurrent and convolutional layers. Each has a convolution, and most a recurrence too.
        mlps: the feed-forward modules without a router, such as a dense layer's or a shared expert.
        moe_blocks: the modules that hold a router and, as `experts`, all its experts in one module.
        keywords: the arguments that the model, its backbone or its decoder names.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = transformer_in(model)
        self.decoder = decoder_of(self.model)
        base = self.model.base_model
        self.backbone = base if is_multimodal(base.config) and not base.can_generate() else self.decoder

        inside = list(self.decoder.modules())
        self.layers = [x for x in inside if isinstance(x, GradientCheckpointingLayer)]
        self.attentions = [x for x in inside if "is_causal" in vars(x)]
        self.mixers = [x for x in inside if convolutions_of(x)]
        self.indexers = [x for x in inside if "Indexer" in type(x).__name__]
        self.rotaries = [x for x in inside if type(x).__name__.endswith("RotaryEmbedding")]
        self.norms = [x for x in inside if type(x).__name__.endswith("RMSNorm")]
        self.gated_norms = [x for x in inside if type(x).__name__.endswith("RMSNormGated")]
        feed_forwards = [x for layer in self.layers for x in _feed_forwards(layer)]
        self.mlps = [x for x in feed_forwards if not _has_experts(x)]
        self.moe_blocks: list[Any] = [x for x in feed_forwards if _has_experts(x)]

        forwards = (type(x).forward for x in (self.model, self.backbone, self.decoder))
        self.keywords = {name for forward in forwards for name in inspect.signature(forward).parameters}
        models = (x for x in self.model.modules() if isinstance(x, PreTrainedModel))
        self._language_model = next((x for x in models if x.get_output_embeddings() is not None), None)

    @property
    def head(self) -> Any:
        """The layer that makes a language model's logits, or None."""
        return None if self._language_model is None else self._language_model.get_output_embeddings()

    @property
    def linear_layers(self) -> list[nn.Module]:
        """The linear layers in `layers`, or the adapted ones that have taken their places."""
        return [getattr(parent, name) for parent, name in self._linear_places]

    @property
    def head_modules(self) -> list[nn.Module]:
        """All that may run after the backbone: the head, its siblings, and the modules inside them."""
        parent, towards_backbone = self._head_place
        siblings = [child for child in parent.children() if child not in towards_backbone]
        inside = [module for sibling in siblings for module in sibling.modules()]
        return inside if parent is self.model else [parent, *inside]

    @property
    def token_scorer(self) -> nn.Module | None:
        """The last layer of one of Transformers' own classifiers, which apply it to every token."""
        kind = type(self.model).forward.__qualname__.partition(".")[0]
        is_classifier = kind.endswith(("ForSequenceClassification", "ForTokenClassification"))
        if is_classifier and internals.is_transformers_own(self.model):
            return getattr(self.model, "score", getattr(self.model, "classifier", None))
        return None

    @property
    def towers(self) -> list[nn.Module]:
        """The parts of a multimodal model that text does not pass through, such as a vision tower."""
        return [self.model.get_submodule(name) for name in self._tower_names]

    def tensor_parallel_ranks(self) -> set[int]:
        """The ranks that compute each token together, by tensor or pipeline parallelism.

        Transformers' own parallelism names its mesh. torch's shows in attention's weights: FSDP2 shards
        those too, but never by their columns unless it is told to.
        """
        weights = [x for module in self.attentions[:1] for x in module.parameters() if isinstance(x, DTensor)]
        groups = [
            mesh.get_group(name)
            for mesh in {internals.mesh_of(self.model), *(x.device_mesh for x in weights)} - {None}
            for name in mesh.mesh_dim_names or ()
            if name in ("tp", "pp")
        ]
        if not any(isinstance(x, FSDPModule) for x in (self.model, *self.layers[:1])):
            groups += [x.device_mesh.get_group() for x in weights if x.placements == (Shard(1),)]
        return {rank for group in groups for rank in dist.get_process_group_ranks(group)}

    @cached_property
    def _head_place(self) -> tuple[nn.Module, list[nn.Module]]:
        """The head's parent, and those of its children that contain the backbone."""
        parent = next(x for x in self.model.modules() if self.head in x.children())
        return parent, [child for child in parent.children() if self.backbone in child.modules()]

    @cached_property
    def _linear_places(self) -> list[tuple[nn.Module, str]]:
        return [place for layer in self.layers for place in _linear_places(layer)]

    @cached_property
    def _tower_names(self) -> list[str]:
        if not is_multimodal(self.model.config):
            return []
        ends = [] if self.head is None else [self.model.get_input_embeddings(), self.head]
        return list(_names_beside(self.model, {self.decoder, *ends}))


def layers(model: nn.Module) -> list[nn.Module]:
    """The model's decoder layers, first to last: the units to give FSDP2's `fully_shard`."""
    return ModelParts(model).layers


def transformer_in(model: nn.Module) -> PreTrainedModel:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    for module in modules:
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"Expected a Transformers model, not {type(model).__name__}.")


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    decoder = model.get_decoder()
    if not isinstance(decoder, PreTrainedModel):  # ModernBERT calls its head `decoder`.
        return model.base_model
    # Llama 4 returns a whole language model.
    return getattr(decoder, "model", decoder) if decoder.can_generate() else decoder


def convolutions_of(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if isinstance(child, nn.Conv1d)]


def recurrence_of(mixer: nn.Module) -> nn.Module | None:
    """The module that holds a mixer's decay rates, or None if the mixer is a convolution alone."""
    return next((module for module in mixer.modules() if hasattr(module, "A_log")), None)


def number_of_experts(experts: nn.Module) -> int:
    """`experts` may be PEFT's wrapper around the module that has the number."""
    return next(vars(x)["num_experts"] for x in experts.modules() if type(x).__name__.endswith("Experts"))


def _feed_forwards(module: nn.Module, name: str = "") -> Iterator[nn.Module]:
    if _has_experts(module):
        yield module
    elif (name == "mlp" or type(module).__name__.upper().endswith("MLP")) and not _has_router(module):
        yield module
        return
    for child_name, child in module.named_children():
        if child_name != "experts" or not _has_experts(module):
            yield from _feed_forwards(child, child_name)


def _linear_places(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Each linear layer's parent, and its name there. PEFT's wrapper of the experts has `in_features` too."""
    for name, child in module.named_children():
        if not hasattr(child, "in_features"):
            yield from _linear_places(child)
        elif name != "experts":
            yield module, name


def _has_experts(module: nn.Module) -> bool:
    """Whether it keeps all its experts in one module. Experts in a list count as MLPs."""
    return hasattr(module, "experts") and not isinstance(module.experts, nn.ModuleList)


def _has_router(module: nn.Module) -> bool:
    parts = (f"{name} {type(x).__name__}".lower() for name, x in module.named_modules() if name)
    return any("router" in part or "experts" in part for part in parts)


def _names_beside(module: nn.Module, used: set[nn.Module], prefix: str = "") -> Iterator[str]:
    """The names of the largest modules that have weights and contain none of `used`."""
    for name, child in module.named_children():
        if child in used or next(child.parameters(), None) is None:
            continue
        if used.isdisjoint(child.modules()) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield prefix + name
        else:
            yield from _names_beside(child, used, f"{prefix}{name}.")
