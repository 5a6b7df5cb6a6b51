"""`verify`: evidence that a model is exact when it is sharded."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ringflash.checks import whole_number
from ringflash.integrations.hf import internals
from ringflash.integrations.hf.modules import evaluating, transformer_in
from ringflash.integrations.hf.patches import attention
from ringflash.ring import Ring
from ringflash.ring.batch.sharding import shard_uncounted

_TOLERANCES = {torch.bfloat16: 0.08, torch.float16: 0.01, torch.float32: 1e-4}


@torch.no_grad()
def verify(model: nn.Module, ring: Ring, *, tokens: int = 256) -> float:
    """Compare an enabled model, sharded over `ring`, with Transformers' eager attention on one device.

    The input is two documents of random tokens, striped over the ranks so that no rank has a
    token's neighbours. Every rank calls it. It returns the outputs' mean relative error, and raises
    a ValueError if rounding cannot explain that.
    """
    core = transformer_in(model)
    if not attention.is_enabled(core):
        raise ValueError("hf.verify needs an enabled model. Call hf.enable(model) first.")
    tokens = whole_number("tokens", tokens, least=4)
    vocabulary = core.config.get_text_config().vocab_size
    ids = torch.randint(vocabulary, (tokens,), generator=torch.Generator().manual_seed(0), device="cpu")
    documents = ids.tensor_split([tokens // 4])
    positions = torch.cat([torch.arange(len(document), device="cpu") for document in documents])
    shard = shard_uncounted(ring, {"input_ids": ids, "position_ids": positions}, strategy="striped")
    inputs = {name: shard[name] for name in ("input_ids", "position_ids", "layout")}
    with evaluating(model):
        sharded = shard["layout"].restore(model(**inputs)[0])[0]
        with _eager(core):
            whole = _one_by_one(model, documents, ring.device)
    error = float(((sharded.float() - whole).norm(dim=-1) / whole.norm(dim=-1).clamp(min=1e-12)).mean())
    if not error <= (tolerance := _tolerance(sharded)):
        raise ValueError(
            f"{type(core).__name__} is not exact over {ring.size} rank(s): its outputs differ from eager "
            f"attention's by {error:.2g}, and rounding explains {tolerance:.2g}. Do not train it on a ring."
        )
    return error


def _one_by_one(model: nn.Module, documents: tuple[Tensor, ...], device: torch.device) -> Tensor:
    """Each document by itself. They go as one padded batch, so that dynamic RoPE sees the same length."""
    rows = nn.utils.rnn.pad_sequence(list(documents), batch_first=True).to(device)
    outputs = model(input_ids=rows, use_cache=False)[0].float()
    return torch.cat([row[: len(document)] for row, document in zip(outputs, documents, strict=True)])


def _tolerance(outputs: Tensor) -> float:
    rounds_products = outputs.dtype == torch.float32 and outputs.is_cuda
    if rounds_products and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return _TOLERANCES[torch.float16]
    return _TOLERANCES[outputs.dtype]


@contextmanager
def _eager(model: PreTrainedModel) -> Iterator[None]:
    ours = internals.attention_name(model)
    attention.use(model, "eager")
    try:
        yield
    finally:
        attention.use(model, ours)
