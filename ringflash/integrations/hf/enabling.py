"""`enable`: it checks a model and its options, and applies the patches."""

from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from ringflash.checks import flag
from ringflash.integrations.hf import families, internals
from ringflash.integrations.hf.generation import cuda_graph, generate
from ringflash.integrations.hf.modules import (
    decoder_of,
    layers,
    override,
    remove_overrides,
    transformer_in,
    unshare_config,
)
from ringflash.integrations.hf.patches import (
    attention,
    backbone,
    other_kernels,
    recurrent,
    rope,
    temperature,
    tokenwise,
)
from ringflash.integrations.hf.patches.decoder import decoder_forward
from ringflash.integrations.hf.patches.head import forward
from ringflash.kernels.choice import checked_backend, is_fp8
from ringflash.memory.activation_checkpoint import ActivationCheckpoint
from ringflash.ring import Ring
from ringflash.ring.partition import STRATEGIES

Model = TypeVar("Model", bound=nn.Module)


def enable(
    model: Model,
    *,
    ring: Ring | None = None,
    strategy: str = "balanced",
    tiled_loss: bool = True,
    tiled_mlp: bool = False,
    checkpointing: bool = False,
    offload: bool = False,
    backend: str | None = None,
    precision: str | None = None,
    allow_untested: bool = False,
) -> Model:
    """Make a Transformers model use ringflash, in place, and accept whole batches or shards.

    Call it before an engine wraps the model. No weight changes, and only `precision` changes a gradient.
    A second call replaces the options of the first.

    Args:
        model: a language or vision-language model, its base model or a classifier, with or without PEFT.
        ring: split every batch over this ring. All its ranks pass the same batch and get the same results.
        strategy: how those batches are partitioned, as for `Ring.layout`.
        tiled_loss: given labels, return the loss and no logits, never holding them all.
        tiled_mlp: compute MLPs a tile of tokens at a time, and again in backward.
        checkpointing: keep only each layer's input and its attention's output for backward.
        offload: keep those in pinned host memory. It needs `checkpointing`.
        backend: "hopper", "portable" or "eager". The default is the fastest that fits.
        precision: "fp8" for attention's forward pass, as for `ringflash.attention`. Decoding keeps 16 bits.
        allow_untested: accept a model that is known neither to be exact nor to be wrong.
    """
    options = {name: value for name, value in locals().items() if name != "model"}
    core = transformer_in(model)
    _check_options(checkpointing, offload, backend, precision)
    _check_ring(ring, strategy)
    families.check(core, flag("allow_untested", allow_untested))
    decoder = decoder_of(core)
    mlps = tokenwise.feed_forwards(decoder) if flag("tiled_mlp", tiled_mlp) else []
    rotaries = rope.exact_frequencies(decoder)
    flag("tiled_loss", tiled_loss)
    _set_checkpointing(core, checkpointing, offload)  # The last step that can refuse.

    remove_overrides(core)
    unshare_config(core)
    attention.use(core, attention.NAMES[None if precision else backend, precision])
    rope.install(rotaries)
    unfused = [norm for norm in tokenwise.norms(decoder) if not tokenwise.fuse(norm)]
    if tiled_mlp:
        tokenwise.tile(decoder, mlps + unfused)
    temperature.install(decoder)
    recurrent.install(decoder, backend)
    override(decoder, "forward", decoder_forward)
    backbone.install(core, ring, strategy, recomputes=tiled_mlp or bool(checkpointing))
    if core.can_generate():
        forward.install(core, tiled_loss)
        override(core, "generate", generate.generate)
        override(core, "get_compiled_call", cuda_graph.decoding_call)
    other_kernels.install(core)
    if checkpointing and core is not backbone.backbone_of(core):
        internals.keep_checkpointing(core)
    vars(core)["ringflash_options"] = options
    return model


def options_of(model: nn.Module) -> dict[str, Any] | None:
    """The options that `enable` last got for this model, or None if it never did."""
    return vars(transformer_in(model)).get("ringflash_options")


def _check_options(checkpointing: bool, offload: bool, backend: str | None, precision: str | None) -> None:
    if flag("offload", offload) > flag("checkpointing", checkpointing):
        raise ValueError("offload=True moves checkpoints to the host, so it needs checkpointing=True too.")
    checked_backend(backend)
    if is_fp8(precision) and backend not in (None, "hopper"):
        raise ValueError(f"precision='fp8' runs on the hopper back end alone, and backend is {backend!r}.")


def _check_ring(ring: Ring | None, strategy: str) -> None:
    if not isinstance(ring, Ring | None):
        raise TypeError(f"ring must be a ringflash.Ring, not {type(ring).__name__}.")
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy is {strategy!r}, but must be one of {', '.join(STRATEGIES)}.")


def _set_checkpointing(model: PreTrainedModel, checkpointing: bool, offload: bool) -> None:
    if checkpointing and not layers(model):
        raise ValueError(f"{type(model).__name__} has no layers that Transformers can checkpoint.")
    if checkpointing:
        internals.set_checkpointing(backbone.backbone_of(model), ActivationCheckpoint(offload))
    elif is_checkpointed(model):
        internals.set_checkpointing(backbone.backbone_of(model), None)


def is_checkpointed(model: nn.Module) -> bool:
    """Whether `enable` has set up checkpointing, as opposed to Transformers or nobody."""
    return any(isinstance(internals.checkpointing_of(layer), ActivationCheckpoint) for layer in layers(model))
