"""The peers' ways of computing a benchmark's case. Each takes and gives (batch, tokens, heads, dim)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ringflash.commands.bench import flash_attention
from ringflash.commands.bench.cases import Case

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

NAMES = {
    "fa3": "FlashAttention 3",
    "fa4": "FlashAttention 4",
    "cudnn": "cuDNN",
    "cudnn_flex": "cudnn.flex_attention",
    "flash": "FlashAttention 2",
    "efficient": "memory-efficient",
    "flex": "FlexAttention",
    "unfused": "unfused",
}
SDPA_KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_MOST_UNFUSED_SCORES = 2**31
_MOST_EFFICIENT_ELEMENTS = 2**31  # in one sequence. With more, the kernel reads out of bounds and crashes


def baseline(name: str, case: Case, device: torch.device) -> Attend | None:
    """The baseline's attention function, or None if it cannot express the case."""
    if name in flash_attention.MODULES:
        return flash_attention.attention(name, case, device)
    options = case.options(device)
    if name == "unfused":
        fits = case.batch * case.heads[0] * case.tokens**2 <= _MOST_UNFUSED_SCORES
        return partial(unfused, case, options, torch.arange(case.tokens, device=device)) if fits else None
    if name == "flex":
        return None if "dropout" in options or device.type != "cuda" else _flex(case, options, device)
    if name == "cudnn_flex":
        return None if options.keys() & {"alibi_slopes", "softcap", "dropout"} else _cudnn_flex(case, device)
    if case.window or options.keys() & {"documents", "alibi_slopes", "softcap"}:
        return None
    return partial(sdpa, SDPA_KERNELS[name], options.get("dropout", 0.0), case.mask.causal)


def unfused(case: Case, options: dict[str, Any], rows: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Two matmuls and a softmax, for the queries at the positions `rows`."""
    keys = torch.arange(case.tokens, device=q.device)
    lo, hi = (bound.to(q.device)[rows, None] for bound in case.spans)
    scores = torch.einsum("bqngd,bknd->bngqk", q.unflatten(2, (k.shape[2], -1)) * q.shape[3] ** -0.5, k)
    head = torch.arange(q.shape[2], device=q.device).view(k.shape[2], -1, 1, 1)
    scores = _score_mod(options, scores, 0, head, rows[:, None], keys)
    weights = scores.masked_fill((keys < lo) | (keys >= hi), -math.inf).softmax(4).to(v.dtype)
    weights = torch.nn.functional.dropout(weights, options.get("dropout", 0.0))
    return torch.einsum("bngqk,bknd->bqngd", weights, v).flatten(2, 3)


def _score_mod(options: dict[str, Any], score: Tensor, _: Any, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
    if "softcap" in options:
        score = options["softcap"] * torch.tanh(score / options["softcap"])
    if "alibi_slopes" in options:
        score = score - options["alibi_slopes"][head] * (i - j).abs()
    return score


def sdpa(kernel: SDPBackend, dropout: float, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(kernel):
        if kernel == SDPBackend.EFFICIENT_ATTENTION:  # It takes no grouped heads.
            if k.shape[1] * q.shape[2] * q.shape[3] > _MOST_EFFICIENT_ELEMENTS:
                raise RuntimeError("Its 32-bit offsets cannot reach all of this sequence's keys.")
            k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, None, dropout, causal, enable_gqa=True).transpose(1, 2)


def _cudnn_flex(case: Case, device: torch.device) -> Attend | None:
    """The kernels of the `cudnn` back end, through their library's own call."""
    from ringflash.kernels import cudnn
    from ringflash.kernels.contract import AttentionParams

    q, k, v, _ = case.inputs(device)
    if cudnn.refusal(q, v, AttentionParams(scale=1.0)):
        return None
    plan = cudnn.library.mask_plan(torch.stack(case.spans)[None].to(device, torch.int32), q, k, v)
    is_deterministic = "deterministic" in case.switches
    return partial(cudnn.library.load().flex_attn_func, mask_plan=plan, deterministic=is_deterministic)


def _flex(case: Case, options: dict[str, Any], device: torch.device) -> Attend:
    from torch._functorch import config as functorch_config
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    lo, hi = (bound.to(device, torch.int32) for bound in case.spans)

    def sees(row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if not case.mask.causal:
            return (j >= lo[i]) & (j < hi[i])
        if "documents" in options:
            return (j <= i) & (j >= lo[i])
        return (j <= i) & (i - j < case.window) if case.window else j <= i

    def score_mod(score: Tensor, row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return _score_mod(options, score, row, head, i, j)

    # The blocks follow from the spans. create_block_mask would look at every pair.
    first = torch.arange(0, case.tokens, 128, device=device)
    last = (first + 127).clamp(max=case.tokens - 1)
    whole = (first >= lo[last, None]) & (first + 128 <= hi[first, None])
    partly = (first + 128 > lo[first, None]) & (first < hi[last, None]) & ~whole
    blocks = BlockMask.from_kv_blocks(
        *_listed(partly), *_listed(whole), mask_mod=sees, seq_lengths=(case.tokens, case.tokens)
    )
    functorch_config.donated_buffer = False  # so that one backward pass can be run many times
    torch.compiler.reset()  # Each case compiles anew, and the ninth would be left uncompiled.
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return lambda *qkv: compiled(
        *(x.transpose(1, 2) for x in qkv), score_mod, blocks, enable_gqa=True
    ).transpose(1, 2)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of blocks, how many are chosen, and their numbers."""
    numbers = blocks.int().argsort(descending=True, stable=True)
    return blocks.sum(1).int()[None, None], numbers.int()[None, None]
