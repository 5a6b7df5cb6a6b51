"""`ringflash bench train`: a training step, beside stock Transformers with SDPA."""

import math
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch.nn.attention import sdpa_kernel

from ringflash.bench import models
from ringflash.bench.baselines import SDPA_KERNELS
from ringflash.bench.report import Figure, ReportOptions, report
from ringflash.bench.timing import default_device
from ringflash.integrations import hf
from ringflash.monitor.flops import linear_flops_per_token, peak_flops
from ringflash.monitor.model_shape import attention_shapes

LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 1 << 20,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
    "tie_word_embeddings": True,
}
_AGREEMENT = 0.02  # of the first step's loss and gradient norm


@dataclass(frozen=True)
class Options(ReportOptions):
    tokens: tuple[int, ...] = (32768,)
    """The lengths of the one document that a step reads."""
    model: str | None = None
    """A model's name or folder, of which only the config is read. By default a Llama of 1B weights."""
    layers: int | None = None
    """Use this many layers instead of the model's own."""
    steps: int = 3
    """The timed steps. They follow one that is not, unless this is 1."""
    peers: tuple[Literal["cudnn", "flash", "none"], ...] = ("cudnn", "flash")
    """The SDPA kernels that stock Transformers runs on."""
    tiled_mlp: bool = False
    """Compute ringflash's MLPs in tiles."""
    offload: bool = False
    """Keep ringflash's checkpoints in host memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        models.check_counts(self, "tokens", "layers", "steps")


class Measurement(NamedTuple):
    seconds: float
    flops: float
    loss: float
    gradient_norm: float


def main(options: Options) -> None:
    report("Training step", figures(options), options)


def figures(options: Options) -> Iterator[Figure]:
    """Entrants take turns, each with the GPU's memory to itself, from the same weights and tokens."""
    on_gpu = default_device().type == "cuda"
    baselines = [name for name in options.peers if name == "flash" or (name == "cudnn" and on_gpu)]
    for tokens in options.tokens:
        case, runs = f"{tokens:,} tokens", {}
        for entrant in ("ringflash", *baselines):
            outcome = models.within_memory(partial(_train, options, entrant, tokens))
            if outcome is None:
                print(f"{case}: {entrant} ran out of memory.", file=sys.stderr)
                continue
            runs[entrant], gib = outcome
            _check(runs, case)
            name = entrant if entrant == "ringflash" else f"stock, {entrant}"
            yield Figure(case, name, "tokens/s", tokens / runs[entrant].seconds)
            if peak := peak_flops(default_device()):
                yield Figure(case, name, "MFU %", 100 * runs[entrant].flops / runs[entrant].seconds / peak)
            if on_gpu:
                yield Figure(case, name, "peak GiB", gib)


def _train(options: Options, entrant: str, tokens: int) -> Measurement:
    model = models.random_model(LLAMA_1B, options.model, options.layers).train()
    if entrant == "ringflash":
        hf.enable(model, checkpointing=True, tiled_mlp=options.tiled_mlp, offload=options.offload)
    else:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    ids = models.random_tokens(model, 1, tokens)
    with sdpa_kernel(SDPA_KERNELS[entrant]) if entrant in SDPA_KERNELS else nullcontext():
        steps = [_step(model, optimizer, ids) for _ in range(options.steps + (options.steps > 1))]
    seconds = statistics.median(step[0] for step in steps[-options.steps :])
    return Measurement(seconds, _flops(model, tokens), *steps[0][1:])


def _step(model: Any, optimizer: torch.optim.Optimizer, ids: torch.Tensor) -> tuple[float, float, float]:
    """Its seconds, loss and gradient norm."""
    start = time.perf_counter()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    norms = [
        torch.linalg.vector_norm(x.grad, dtype=torch.float32)
        for x in model.parameters()
        if x.grad is not None
    ]
    optimizer.step()
    optimizer.zero_grad()
    results = loss.item(), torch.stack(norms).norm().item()  # This waits for the GPU.
    return time.perf_counter() - start, *results


def _flops(model: Any, tokens: int) -> float:
    """Forward and backward, over unmasked pairs, without recomputation."""
    attention = sum(6 * x.pairs(tokens) * x.heads * (x.dim + x.value_dim) for x in attention_shapes(model))
    return tokens * linear_flops_per_token(model) + attention


def _check(runs: dict[str, Measurement], case: str) -> None:
    """Raise unless the last entrant's first step was finite, and matches the first entrant's."""
    (first, ours), (last, theirs) = next(iter(runs.items())), next(reversed(runs.items()))
    for name in ("loss", "gradient_norm"):
        a, b = getattr(ours, name), getattr(theirs, name)
        if not (math.isfinite(b) and math.isclose(a, b, rel_tol=_AGREEMENT)):
            raise FloatingPointError(
                f"{case}: the first step's {name} is {a:.4g} with {first} and {b:.4g} with {last}."
            )
