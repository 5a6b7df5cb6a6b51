"""Models with random weights, for the benchmarks of whole models."""

import copy
import gc
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import transformers

from ringflash.commands.bench.report import ReportOptions
from ringflash.commands.bench.timing import default_device
from ringflash.commands.limits import Count
from ringflash.commands.loading import load_config

Result = TypeVar("Result")

GIB = 1 << 30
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
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
}
_QWEN3 = {"vocab_size": 151_936, "num_attention_heads": 32, "head_dim": 128}
# The shapes of published models, as a model type and what differs from Transformers' defaults for it.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "8b": ("llama", LLAMA_8B),
    "qwen3-4b": (
        "qwen3",
        _QWEN3
        | {
            "hidden_size": 2560,
            "intermediate_size": 9728,
            "num_hidden_layers": 36,
            "num_key_value_heads": 8,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3-30b-a3b": ("qwen3_moe", _QWEN3 | {"num_hidden_layers": 48, "norm_topk_prob": True}),
    "qwen3.5-9b": ("qwen3_5_text", {}),
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", {}),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "gemma3-4b": (
        "gemma3_text",
        {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34, "sliding_window": 1024},
    ),
    "moonlight-16b-a3b": (  # DeepSeek V3's layers, at a width of 2,048
        "deepseek_v3",
        {"vocab_size": 163_840, "hidden_size": 2048, "intermediate_size": 11_264, "num_hidden_layers": 27}
        | {
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "q_lora_rank": None,
            "first_k_dense_replace": 1,
        }
        | {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
        | {"n_shared_experts": 2, "n_group": 1, "topk_group": 1},
    ),
}


@dataclass(frozen=True)
class ModelOptions(ReportOptions):
    model: str | None = None
    """A model's name or folder, of which only the config is read, or a built-in shape: `8b` for Llama 3 8B,
    `qwen3-4b`, `qwen3-30b-a3b`, `qwen3.5-9b`, `qwen3.5-35b-a3b`, `gpt-oss-20b`, `gemma3-4b` or
    `moonlight-16b-a3b`. By default a Llama: of 1B weights for training, and of 7B with one key head for
    generation."""
    layers: Count | None = None
    """Use this many layers instead of the model's own."""


def config_of(shape: dict[str, Any], name: str | None) -> Any:
    """The config of a Llama of this `shape`, or of the built-in shape or the model with this `name`."""
    if name is not None and name not in SHAPES:
        return load_config(name)
    family, shape = ("llama", shape) if name is None else SHAPES[name]
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(shape))


def takes_sdpa(config: Any) -> bool:
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._supports_sdpa


def random_model(
    shape: dict[str, Any],
    name: str | None,
    layers: int | None,
    attention: str | None = None,
    vocabulary: int | None = None,
) -> Any:
    """The model of `config_of(shape, name)`. It is bfloat16 on a GPU."""
    config = config_of(shape, name)
    if vocabulary is not None:
        config.get_text_config().update({"vocab_size": vocabulary, "pad_token_id": None})
    if layers is not None:
        config.num_hidden_layers = layers
        if kinds := getattr(config, "layer_types", None):
            config.layer_types = (kinds * layers)[:layers]
    dtype = torch.bfloat16 if default_device().type == "cuda" else torch.float32
    torch.manual_seed(0)
    with default_device():
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention
        )


def random_tokens(model: Any, batch: int, tokens: int) -> torch.Tensor:
    vocabulary, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, (batch, tokens), generator=generator).to(default_device())


def within_memory(run: Callable[[], Result], who: str) -> tuple[Result, float] | None:
    """The result and the GPU's peak GiB, weights included. If the memory runs out, say so and return None."""
    gc.collect()
    if default_device().type == "cpu":
        return run(), 0.0
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        return run(), torch.cuda.max_memory_allocated() / GIB
    except torch.OutOfMemoryError:
        print(f"{who} ran out of memory.", file=sys.stderr)
        return None


def check_first_steps(case: str, steps: dict[str, dict[str, float]], tolerance: float) -> None:
    """Raise unless the last entrant's metrics are positive, finite and close to the first entrant's."""
    first, last = next(iter(steps)), next(reversed(steps))
    for name, a in steps[first].items():
        b = steps[last][name]
        if not (0 < b < math.inf and math.isclose(a, b, rel_tol=tolerance)):
            raise FloatingPointError(
                f"{case}: the first step's {name} is {a:.4g} with {first} and {b:.4g} with {last}."
            )


def step(model: Any, optimizer: Any, batch: dict[str, Any]) -> tuple[float, dict[str, float]]:
    """Take a step, and return its seconds, and its loss and gradient norm."""
    start = time.perf_counter()
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    norms = [
        torch.linalg.vector_norm(x.grad, dtype=torch.float32)
        for x in model.parameters()
        if x.grad is not None
    ]
    optimizer.step()
    optimizer.zero_grad()
    metrics = {"loss": loss.item(), "gradient_norm": torch.stack(norms).norm().item()}  # waits for the GPU
    return time.perf_counter() - start, metrics
