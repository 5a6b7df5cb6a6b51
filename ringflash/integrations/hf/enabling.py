"""`enable`: it checks a model and its options, and then applies every patch, in one order."""

from functools import partial
from typing import Any, Literal, TypeVar

from torch import nn

from ringflash.integrations.hf import families, internals, spine
from ringflash.integrations.hf.generation import cuda_graph, generate
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.patches import attention, rope, temperature, tiling
from ringflash.integrations.hf.patches.fused import experts, gated_norms, gates, latent, norms, rotation
from ringflash.integrations.hf.patches.mixers import Mixers
from ringflash.integrations.hf.patching import Forward, Patches
from ringflash.integrations.hf.record import ATTRIBUTE, Options, Record
from ringflash.ops.memory.activation_checkpoint import ActivationCheckpoint
from ringflash.ops.memory.auto_checkpoint import AutoCheckpoint
from ringflash.ops.memory.tiles import TileSwitch
from ringflash.ring import Ring

Model = TypeVar("Model", bound=nn.Module)


def enable(
    model: Model,
    *,
    ring: Ring | None = None,
    strategy: str = "balanced",
    tiled_loss: bool = True,
    tiled_mlp: bool = False,
    checkpointing: bool | Literal["auto"] = False,
    offload: bool = False,
    backend: str | None = None,
    precision: str | None = None,
    sampled_backward: bool | float = False,
    allow_untested: bool = False,
) -> Model:
    """Make a Transformers model use ringflash, in place, and accept whole batches or shards.

    Call it before an engine wraps the model. No weight changes, and only `precision` and `sampled_backward`
    change a gradient. A second call replaces the options of the first.

    Args:
        model: a language or vision-language model, its base model or a classifier, with or without PEFT.
        ring: split every batch over this ring. All its ranks pass the same batch and get the same results.
        strategy: how those batches are partitioned, as for `Ring.layout`.
        tiled_loss: given labels, return the loss and no logits, never holding them all.
        tiled_mlp: compute MLPs a tile of tokens at a time, and again in backward.
        checkpointing: keep only each layer's input and its attention's output for backward. With
            "auto", only in the layers that do not fit on the GPU, and with tiles and offload if need be.
        offload: keep those in pinned host memory. It needs `checkpointing`.
        backend: "hopper", "cudnn", "portable" or "eager". The default is the fastest that fits.
        precision: "fp8" for attention's forward pass, as for `ringflash.attention`. Decoding keeps 16 bits.
        sampled_backward: True or a tolerance, as for `ringflash.attention`. The loss stays exact.
        allow_untested: accept a model that is known neither to be exact nor to be wrong.
    """
    options = Options(
        ring,
        strategy,
        tiled_loss,
        tiled_mlp,
        checkpointing,
        offload,
        backend,
        precision,
        sampled_backward,
        allow_untested,
    )
    parts = ModelParts(model)
    _check_model(parts, options)
    earlier = {vars(x)[ATTRIBUTE] for x in (parts.model, parts.decoder) if ATTRIBUTE in vars(x)}
    ropes = [rope.ExactRope(rotary, parts.decoder.config, is_new=not earlier) for rotary in parts.rotaries]

    # Nothing is refused after this point, so a model that is refused stays as it was.
    for record in earlier:
        record.patches.undo(set(parts.model.modules()))
    record = Record(parts, options, ropes, Mixers(backend), TileSwitch(always=tiled_mlp))
    _patch_layers(record)
    _set_checkpointing(record)
    _patch_model(record)
    record.attach()
    return model


def _check_model(parts: ModelParts, options: Options) -> None:
    families.check(parts, options.allow_untested)
    if options.ring is not None:
        families.check_parallelism(parts, options.ring)
    if options.tiled_mlp and not (parts.mlps or parts.moe_blocks):
        raise ValueError(
            "tiled_mlp=True needs MLPs or experts that are modules of their own, and "
            f"{type(parts.decoder).__name__} has none. Leave the option off."
        )
    if options.checkpointing is True and not _can_checkpoint(parts):
        raise ValueError(f"{type(parts.model).__name__} has no layers that Transformers can checkpoint.")


def _patch_layers(record: Record) -> None:
    """A later patch wraps an earlier one on the same module."""
    parts, options, patches = record.parts, record.options, record.patches

    # First whatever mixes tokens or depends on their positions. Without these, a shard would be wrong.
    attention.install(
        parts, options.backend, options.precision, options.sampled_backward, record.callers_keywords
    )
    for exact, rotary in zip(record.ropes, parts.rotaries, strict=True):
        exact.install(patches, rotary)
    temperature.install(patches, parts)
    for mixer in parts.mixers:
        patches.add(mixer, "forward", record.mixers.forward)

    # Then the fused kernels. Each replaces only the class's own forward, so it must wrap that directly.
    unfused_norms = norms.install(patches, parts, use_kernel=options.backend != "eager")
    experts.install(parts, use_kernels=options.backend != "eager")
    if options.backend != "eager":
        gates.install(patches, parts)
        gated_norms.install(patches, parts)
        latent.install(patches, parts)
        rotation.install(patches, parts)

    # Tiles come last, so that the fused kernels run on each tile. Experts get theirs at each call.
    if options.tiled_mlp or options.checkpointing == "auto":
        tiling.install(patches, record.tiles, parts, unfused_norms)


def _set_checkpointing(record: Record) -> None:
    """With "auto", a model that cannot be checkpointed simply is not."""
    parts, options = record.parts, record.options
    function = ActivationCheckpoint(options.offload)
    if options.checkpointing == "auto":
        function = record.auto_checkpoint = AutoCheckpoint(
            parts.model,
            record.shape,
            record.tiles,
            options.offload,
            options.tiled_loss,
            bool(options.sampled_backward),
        )
    if options.checkpointing and _can_checkpoint(parts):
        internals.set_checkpointing(parts.backbone, function)
    elif is_checkpointed(parts):
        internals.set_checkpointing(parts.backbone, None)
    if options.checkpointing and parts.model is not parts.backbone:
        checkpointed = [x for x in parts.model.modules() if internals.checkpointing_of(x) is not None]
        record.patches.add(parts.model, internals.SET_CHECKPOINTING, partial(_toggle, checkpointed))


def _patch_model(record: Record) -> None:
    """The wrappers that a call passes first. `spine.py` shows what they do."""
    parts, patches, model = record.parts, record.patches, record.parts.model
    for module in dict.fromkeys([parts.decoder, parts.backbone]):
        patches.add(module, "forward", partial(spine.backbone_forward, record))
    if model.can_generate() or model is not model.base_model:
        patches.add(model, "forward", partial(spine.model_forward, record))
    if model.can_generate():
        patches.add(model, "generate", partial(generate.generate, record))
        patches.add(model, "get_compiled_call", partial(cuda_graph.decoding_call, parts))
    for method in internals.KERNELIZING:
        if hasattr(model, method):
            patches.add(model, method, partial(_kernelize, patches))


def is_checkpointed(parts: ModelParts) -> bool:
    """Whether `enable` has set up checkpointing, as opposed to Transformers or nobody."""
    return any(isinstance(internals.checkpointing_of(x), ActivationCheckpoint) for x in parts.layers)


def _can_checkpoint(parts: ModelParts) -> bool:
    return bool(parts.layers) and internals.can_checkpoint(parts.backbone)


def _toggle(modules: list[Any], model: nn.Module, stock: Forward, enable: bool = True, **_: Any) -> None:
    """TRL turns checkpointing off and on in each step. That must bring back ours, and not Transformers'."""
    for module in modules:
        module.gradient_checkpointing = enable


def _kernelize(patches: Patches, model: nn.Module, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """Transformers replaces the layers' forwards when it applies Hub kernels or removes them."""
    result = stock(*args, **kwargs)
    patches.reapply_lost()
    return result
