"""`Record`: all that ringflash keeps on an enabled model."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal
from unittest.mock import patch

from torch import nn

from ringflash.base.checks import checked_tolerance, flag, instance_of
from ringflash.base.model_shape import ModelShape
from ringflash.integrations.hf.parts import ModelParts, transformer_in
from ringflash.integrations.hf.patches.fused.lora import LoraLayers
from ringflash.integrations.hf.patches.mixers import Mixers
from ringflash.integrations.hf.patches.rope import ExactRope
from ringflash.integrations.hf.patching import Patches, is_wrapped
from ringflash.integrations.hf.shapes import shape_of
from ringflash.kernels.choice import checked_backend, is_fp8
from ringflash.ops.memory.auto_checkpoint import AutoCheckpoint
from ringflash.ops.memory.tiles import TileSwitch
from ringflash.ring import Ring
from ringflash.ring.partition import STRATEGIES

ATTRIBUTE = "ringflash"  # of the model, and of its decoder, which a second model may share


@dataclass(frozen=True)
class Options:
    """The options of `enable`, which describes them."""

    ring: Ring | None
    strategy: str
    tiled_loss: bool
    tiled_mlp: bool
    checkpointing: bool | Literal["auto"]
    offload: bool
    backend: str | None
    precision: str | None
    sampled_backward: bool | float
    allow_untested: bool

    def __post_init__(self) -> None:
        for name in ("tiled_loss", "tiled_mlp", "offload", "allow_untested"):
            flag(name, getattr(self, name))
        if self.checkpointing != "auto" and not isinstance(self.checkpointing, bool):
            raise TypeError(f"checkpointing must be True or False, or 'auto', not {self.checkpointing!r}.")
        if self.offload and not self.checkpointing:
            raise ValueError(
                "offload=True moves checkpoints to the host, so it needs checkpointing=True too."
            )
        checked_backend(self.backend)
        checked_tolerance(self.sampled_backward)
        if is_fp8(self.precision) and self.backend not in (None, "hopper"):
            raise ValueError(
                f"precision='fp8' runs on the hopper back end alone, and backend is {self.backend!r}."
            )
        if self.ring is not None:
            instance_of("ring", self.ring, Ring)
        if self.strategy not in STRATEGIES:
            raise ValueError(f"strategy is {self.strategy!r}, but must be one of {', '.join(STRATEGIES)}.")


@dataclass(eq=False)
class Record:
    """An enabled model's options, its patches, and the state that the patches keep between calls.

    Attributes:
        callers_keywords: the names of all arguments that the decoder has got, and passed down to attention.
        head_verdicts: the results of the head's trials, which `ModelHead` keeps here.
    """

    parts: ModelParts
    options: Options
    ropes: list[ExactRope]
    mixers: Mixers
    tiles: TileSwitch
    auto_checkpoint: AutoCheckpoint | None = None
    patches: Patches = field(default_factory=Patches)
    lora_layers: LoraLayers = field(default_factory=LoraLayers)
    head_verdicts: dict[str, Any] = field(default_factory=dict)
    callers_keywords: set[str] = field(default_factory=set)
    _ring: Ring | None = None
    _watched: list[nn.Module] = field(default_factory=list)

    @cached_property
    def shape(self) -> ModelShape:
        return shape_of(self.parts)

    @property
    def recomputed_modules(self) -> list[nn.Module]:
        """The modules of the decoder that may run again in backward."""
        if self.options.checkpointing:
            return self.parts.layers
        return [*self.parts.mlps, *self.parts.moe_blocks] if self.options.tiled_mlp else []

    @property
    def ring(self) -> Ring | None:
        """What whole batches are split over now. Models that share a decoder follow its latest record."""
        return vars(self.parts.decoder)[ATTRIBUTE]._ring

    def using_ring(self, ring: Ring | None) -> AbstractContextManager[object]:
        """Split whole batches over `ring` for a while or, with None, keep them on this rank."""
        return patch.object(vars(self.parts.decoder)[ATTRIBUTE], "_ring", ring)

    def attach(self) -> None:
        """Put the record on its model, once all patches are in place."""
        vars(self.parts.model)[ATTRIBUTE] = vars(self.parts.decoder)[ATTRIBUTE] = self
        self._ring = self.options.ring
        first_layer = [module for layer in self.parts.layers[:1] for module in layer.modules()]
        self._watched = [module for module in (self.parts.model, *first_layer) if is_wrapped(module)]

    def reapply_lost_patches(self) -> None:
        """Liger replaces forwards without notice. It treats all layers alike, so the first one tells."""
        if any(map(self.patches.is_lost, self._watched)):
            self.patches.reapply_lost()


def record_of(model: nn.Module) -> Record | None:
    """The record of a model inside any wrappers, or None if `enable` was not called on that model."""
    core = transformer_in(model)
    record = vars(core).get(ATTRIBUTE)
    return record if record and record.parts.model is core else None


def required_record(model: nn.Module, user: str) -> Record:
    record = record_of(model)
    if record is None:
        raise ValueError(f"{user} needs an enabled model. Call hf.enable(model) first.")
    return record
