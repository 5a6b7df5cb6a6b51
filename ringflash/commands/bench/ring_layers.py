"""Whole layers on one rank of a ring. Their other kernels hide the host's time in attention."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ringflash.commands.bench import models
from ringflash.commands.bench.cases import Case
from ringflash.commands.bench.timing import Run
from ringflash.distributed.transport import Communicator
from ringflash.integrations import hf
from ringflash.ring.batch.sharding import shard_counted
from ringflash.ring.group import RingGroup


def runs(case: Case, layers: int, rings: Mapping[str, RingGroup], strategy: str) -> dict[str, Run]:
    """For each of these ranks, both passes of a Llama with the case's heads and a tiny vocabulary."""
    (heads, kv_heads), width = case.heads, case.heads[0] * case.dims[0]
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": width}
    shape = models.LLAMA_8B | sizes | {"intermediate_size": 7 * width // 2}
    model = hf.enable(models.random_model(shape, None, layers, vocabulary=256).to(case.dtype).train())
    [lengths] = case.mask.documents or [(case.tokens,)]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    batch = {"input_ids": models.random_tokens(model, 1, case.tokens).cpu(), "position_ids": positions}
    alone = Communicator((0,), 0)
    return {
        name: partial(_both_passes, model, *shard_counted(ring, alone, [batch], {"strategy": strategy}))
        for name, ring in rings.items()
    }


def _both_passes(model: Any, shard: Mapping[str, Any]) -> None:
    model(**shard).loss.backward()
    model.zero_grad()
