"""The prefix trees of TRL's `AsyncGRPOTrainer`, inside its `GRPOTrainer`, so that only the packing differs.

`AsyncGRPOTrainer` itself needs a vLLM server. It packs ahead of the step, so here the packing is not timed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import trl
from torch import Tensor
from trl.trainer import async_grpo_trainer as of_trl

from ringflash.commands.bench import flash_attention


class GRPOTrainer(trl.GRPOTrainer):
    """It takes batches without padding, and packs one again only if it has changed."""

    def __init__(self, model: Any, **kwargs: Any) -> None:
        of_trl.register_tree_attention()
        model.set_attn_implementation(of_trl.TREE_ATTENTION)
        of_trl.patch_tree_ops(model, "linear_attention")
        super().__init__(model, **kwargs)
        self._latest: tuple[Tensor, dict[str, Tensor]] | None = None  # a batch, and its packed row

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor, None]:
        if self._latest is None or not torch.equal(self._latest[0], input_ids):
            self._latest = input_ids, _packed(input_ids, logits_to_keep)
        row = self._latest[1]
        inputs = {name: row[name] for name in ("input_ids", "position_ids", "shift_labels")}
        with self.accelerator.autocast():
            outputs = model(**inputs, **of_trl.unpad_tree(row), fused_lm_head=True)
        targets = row["token_index"].view(len(input_ids), logits_to_keep)
        return outputs.log_probs[0][targets], outputs.entropy[0][targets], None


@cache
def kernel_name() -> str:
    return "fa3" if flash_attention.installed("fa3") else "flash"


@contextmanager
def local_kernel() -> Iterator[None]:
    """TRL would download FlashAttention 3. Give it the installed one, or else PyTorch's FlashAttention 2."""
    library = flash_attention.installed("fa3") or SimpleNamespace(flash_attn_varlen_func=_varlen)
    with patch.object(of_trl, "_flash_attn", lambda *_: library):
        yield


def _varlen(q: Tensor, k: Tensor, v: Tensor, *, softmax_scale: float, window_size: Any, **given: Any) -> Any:
    if window_size != (-1, -1) or "softcap" in given:
        raise ValueError("TRL's packing needs FlashAttention 3 for a window or a softcap. Install it.")
    sizes = (given[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"))
    return torch.ops.aten._flash_attention_forward(q, k, v, *sizes, 0.0, True, False, scale=softmax_scale)


def _packed(input_ids: Tensor, targets: int) -> dict[str, Tensor]:
    row, tokens = of_trl.TreeRow(), input_ids.shape[1]
    unused = {
        "group_id": 0,
        "advantage": 0.0,
        "old_log_probs": np.zeros(tokens),
        "sampling_mask": np.zeros(0, np.int64),
        "sampling_mask_counts": np.zeros(tokens, np.int64),
        "sampler_ids": np.zeros((tokens, 0), np.int64),
        "sampler_log_probs": np.zeros((tokens, 0)),
    }
    for ids in input_ids.cpu().numpy():
        row.add({"input_ids": ids, "completion_mask": np.arange(tokens) >= tokens - targets, **unused})
    return {name: x[None].to(input_ids.device) for name, x in row.pack().items()}
