"""The path of a call through an enabled model. Start reading here.

The model has one wrapper, and its backbone has one. In a multimodal model, the text decoder inside the
backbone gets the backbone's wrapper too. The outermost wrapper of a call checks it, splits it, runs it and
gathers the results. The inner ones find a `ShardMask`, so they see a shard that is checked already.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from ringflash.integrations.hf import adapters, families
from ringflash.integrations.hf.call import ModelCall
from ringflash.integrations.hf.head import loss
from ringflash.integrations.hf.head.model_head import ModelHead
from ringflash.integrations.hf.masks import shard_mask_in
from ringflash.integrations.hf.patches import attention, rope, tiling
from ringflash.integrations.hf.patching import Arguments, Forward, by_name, run_until
from ringflash.integrations.hf.record import Record
from ringflash.integrations.hf.vision import features
from ringflash.ops.memory.activation_checkpoint import allowing_side_effects


def model_forward(record: Record, model: PreTrainedModel, stock: Forward, *args: Any, **kwargs: Any) -> Any:
    """The forward of a language model or a classifier."""
    call = ModelCall(record, stock, by_name(stock, args, kwargs))

    if not call.has_tiled_head:
        # The stock forward runs to its end. It sees a whole batch, and its backbone this rank's tokens.
        arguments = loss.stock_arguments(call)
        with call.split_hook(), call.gather_hook():
            return stock(**arguments)

    # Only the backbone runs. The head then takes this rank's hidden states, a tile at a time.
    head, backbone, inputs = ModelHead(record, stock, call), record.parts.backbone, call.backbone_inputs()
    if head.is_stock and backbone is model.base_model:  # The forward does nothing before its backbone.
        with call.split_hook():
            outputs = backbone(**inputs)
    elif head.is_stock and call.is_whole and families.is_tested(record.parts):
        # The forward may embed the tokens itself, and shared prefixes are found from the ids. So split first.
        outputs = run_until(backbone, stock, **call.shard_inputs(backbone, inputs))
    else:
        with call.split_hook():
            outputs = run_until(backbone, stock, **inputs)
    if call.score_request:
        return call.split.targets.restore(head.scores(outputs, call.score_request))
    return loss.tiled_output(call, head, outputs)


def backbone_forward(
    record: Record, module: PreTrainedModel, stock: Forward, *args: Any, **kwargs: Any
) -> Any:
    """The forward of the backbone, and of the text decoder if that is another module.

    From `model_forward` it never gets a whole batch. It splits one only when it is called directly.
    """
    call = ModelCall(record, stock, by_name(stock, args, kwargs))
    _recover_from_liger(record, call)
    features.check_has_tower(module, call.arguments)
    if not attention.is_enabled(module):  # The user has chosen another attention since `enable`.
        return stock(**call.arguments)

    inputs = (
        call.shard_inputs(module, call.arguments)
        if call.is_whole
        else attention.with_documents(call.arguments)
    )
    if module is record.parts.decoder:
        with _running_layers(record, inputs) as inputs:
            outputs = stock(**inputs)
        adapters.refuse_change_before_backward(record.parts, record.recomputed_modules, outputs[0])
    else:
        with features.encoded(record.parts, inputs):
            outputs = stock(**inputs)
    return call.as_asked(call.split.whole_outputs(outputs)) if call.is_whole else outputs


@contextmanager
def _running_layers(record: Record, inputs: Arguments) -> Iterator[Arguments]:
    """Tell each kind of layer about this call, and yield the decoder's arguments."""
    parts = record.parts
    record.callers_keywords.update(inputs)
    with ExitStack() as stack:
        inputs = attention.decoder_arguments(parts.decoder, inputs)
        if parts.mixers:
            inputs = stack.enter_context(record.mixers.running(parts.decoder, inputs))
        if shard := shard_mask_in(inputs["attention_mask"]):
            families.check_position(parts.decoder.config, shard.largest_position)
            stack.enter_context(rope.with_largest_position(record.ropes, shard.largest_position))
        if record.options.backend != "eager":
            record.lora_layers.follow(record.patches, parts)
        if record.options.tiled_mlp or record.auto_checkpoint:
            tiling.follow_experts(record.patches, record.tiles, parts)
        if record.options.checkpointing:
            stack.enter_context(allowing_side_effects())
        if record.auto_checkpoint:
            stack.enter_context(record.auto_checkpoint.forward_pass())
        yield inputs


def _recover_from_liger(record: Record, call: ModelCall) -> None:
    """Reapply the wrappers that Liger replaced. Raise if this call is already inside Liger's own loss."""
    if torch.compiler.is_compiling() and not call.needs_our_loss:
        return
    model = record.parts.model
    is_missed = call.needs_our_loss and model.can_generate() and record.patches.is_lost(model)
    record.reapply_lost_patches()
    if is_missed:
        raise ValueError(
            "Liger has replaced the model's forward since hf.enable, and its loss knows nothing of the ring. "
            "Apply Liger before hf.enable, or call hf.enable again after it."
        )
