"""`verify`: evidence from its outputs that an enabled model is exact when it is sharded."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ringflash.base.checks import whole_number
from ringflash.integrations.hf import internals
from ringflash.integrations.hf.head.router_loss import without_router_loss
from ringflash.integrations.hf.head.totals import ring_total
from ringflash.integrations.hf.parts import transformer_in
from ringflash.integrations.hf.patches import attention, mixers
from ringflash.integrations.hf.patching import evaluating
from ringflash.integrations.hf.record import required_record
from ringflash.ring import Ring
from ringflash.ring.batch.sharding import shard_uncounted

TOLERANCES = {torch.bfloat16: 0.08, torch.float16: 0.01, torch.float32: 1e-4}


@torch.no_grad()
def verify(model: nn.Module, ring: Ring, *, tokens: int = 256) -> float:
    """Compare an enabled model, sharded over `ring`, with Transformers' eager attention on one device.

    The input is two documents of random tokens, striped over the ranks so that no rank has a
    token's neighbours, or in zigzag for a hybrid. Every rank calls it. It returns the larger of the
    outputs' mean relative error and the loss's, and raises a ValueError if rounding cannot explain that.
    """
    record = required_record(model, "hf.verify")
    core = record.parts.model
    if not core.can_generate() and core.base_model is not core:  # A classifier takes no shards.
        model = core.base_model
    tokens = whole_number("tokens", tokens, least=4)
    vocabulary = core.config.get_text_config().vocab_size
    ids = torch.randint(vocabulary, (tokens,), generator=torch.Generator().manual_seed(0), device="cpu")
    documents = ids.tensor_split([tokens // 4])
    positions = torch.cat([torch.arange(len(document), device="cpu") for document in documents])
    strategy = "zigzag" if record.parts.mixers else "striped"
    shard = shard_uncounted(ring, {"input_ids": ids, "position_ids": positions}, strategy=strategy)
    inputs = {name: shard[name] for name in ("input_ids", "position_ids", "layout")}
    with evaluating(model.modules()), record.using_ring(None):
        sharded = shard["layout"].restore(model(**inputs, **without_router_loss(core))[0])[0]
        with _eager(core), mixers.without_kernels(record.parts):
            whole = _one_by_one(model, documents, ring.device)
        norms = whole.norm(dim=-1).clamp(min=1e-12)
        errors = {"outputs": ((sharded.float() - whole).norm(dim=-1) / norms).mean()}
        if core.can_generate():
            errors["loss"] = _loss_error(model, shard, whole)
    worst = max(errors, key=lambda name: float(errors[name].nan_to_num(math.inf)))
    error, tolerance = float(errors[worst]), _tolerance(sharded)
    if not error <= tolerance:
        raise ValueError(
            f"{type(core).__name__} is not exact over {ring.size} rank(s): against eager attention, the "
            f"error in its {worst} is {error:.2g}, and rounding explains {tolerance:.2g}. "
            "Do not train it on a ring."
        )
    return error


def _loss_error(model: nn.Module, shard: dict[str, Any], logits: Tensor) -> Tensor:
    """Compare the loss of a shard, which is computed in tiles, with that of the whole logits."""
    layout = shard["layout"]
    own = model(**shard, **without_router_loss(transformer_in(model))).loss
    ours = ring_total(own, layout.ring, "average the loss") / layout.ring.size
    theirs = nn.functional.cross_entropy(logits, layout.restore(shard["shift_labels"])[0])
    return (ours - theirs).abs() / theirs


def _one_by_one(model: nn.Module, documents: tuple[Tensor, ...], device: torch.device) -> Tensor:
    """Run each document in a row of its own. In one padded batch, dynamic RoPE sees the same length."""
    rows = nn.utils.rnn.pad_sequence(list(documents), batch_first=True).to(device)
    outputs = model(input_ids=rows, use_cache=False, **without_router_loss(transformer_in(model)))[0].float()
    return torch.cat([row[: len(document)] for row, document in zip(outputs, documents, strict=True)])


def _tolerance(outputs: Tensor) -> float:
    rounds_products = outputs.dtype == torch.float32 and outputs.is_cuda
    if rounds_products and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return TOLERANCES[torch.float16]
    return TOLERANCES[outputs.dtype]


@contextmanager
def _eager(model: PreTrainedModel) -> Iterator[None]:
    ours = internals.attention_name(model)
    attention.use(model, "eager")
    try:
        yield
    finally:
        attention.use(model, ours)
