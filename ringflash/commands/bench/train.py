"""`ringflash bench train`: a training step, beside Liger's kernels, torch.compile and stock Transformers."""

import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any, Literal, NamedTuple

import torch
from torch.nn.attention import sdpa_kernel

from ringflash.commands.bench import flash_attention, liger, models
from ringflash.commands.bench.baselines import SDPA_KERNELS
from ringflash.commands.bench.breakdown import KINDS, Breakdown, breakdown
from ringflash.commands.bench.report import Figure, report
from ringflash.commands.bench.timing import default_device
from ringflash.commands.limits import Count, Natural
from ringflash.commands.plan.documents import log_normal_documents
from ringflash.commands.train import lora
from ringflash.integrations import hf
from ringflash.integrations.hf.parts import ModelParts
from ringflash.integrations.hf.shapes import shape_of
from ringflash.monitor.flops import peak_flops

_IN_TRANSFORMERS = (
    flash_attention.IN_TRANSFORMERS | {"flex": "flex_attention"} | dict.fromkeys(SDPA_KERNELS, "sdpa")
)
_AGREEMENT = 0.02  # of the first step's loss and gradient norm
_FLOAT8_AGREEMENT = 0.1
_LIGERS_LAYERS = ("rope", "rms_norm", "swiglu", "geglu")


@dataclass(frozen=True)
class Options(models.ModelOptions):
    tokens: tuple[Count, ...] = (32768,)
    """The tokens of a step."""
    medians: tuple[Natural, ...] = (0,)
    """The median lengths of the log-normal documents that they pack. 0 is one document."""
    seeds: tuple[Natural, ...] = (0,)
    """Each draws other lengths for those documents."""
    steps: Count = 3
    """The timed steps. They follow one that is not, unless this is 1."""
    peers: tuple[Literal["liger", "compiled", "cudnn", "flash", "none"], ...] = ("liger", "cudnn", "flash")
    """Liger on the fastest attention that is installed; each layer under torch.compile, on that attention and
    with Liger's loss; and the SDPA kernels of stock Transformers."""
    checkpointing: Literal["all", "auto", "none"] = "all"
    """The layers that are recomputed. With `auto`, the peers recompute all."""
    tiled_mlp: bool = False
    """Compute ringflash's MLPs in tiles."""
    offload: bool = False
    """Keep ringflash's checkpoints in host memory."""
    vocabulary: Count | None = None
    """Use this many token ids instead of the model's own, so that the head does not outweigh a few layers."""
    lora_rank: Count | None = None
    """Train adapters of this rank on the layers that `ringflash train` would adapt."""
    lora_dtype: Literal["float32", "model"] = "float32"
    """The adapters' dtype. PEFT's default is float32."""
    variants: tuple[Literal["float8", "compiled", "plain"], ...] = ("plain",)
    """How ringflash's layers run: compiled with torchao's float8 matmuls, compiled, or as they are."""
    breakdown: bool = False
    """Profile one more step, and report where the GPU's time goes."""


class Entrant(NamedTuple):
    library: str
    attention: str | None = None
    variant: str | None = None


class Measurement(NamedTuple):
    seconds: float
    flops: float
    first_step: dict[str, float]
    breakdown: Breakdown | None


def main(options: Options) -> None:
    report("Training step", figures(options), options)


def figures(options: Options) -> Iterator[Figure]:
    """Entrants take turns, each with the GPU's memory to itself, from the same weights and tokens."""
    for case, lengths in _cases(options).items():
        tokens, first_steps = sum(lengths), {}
        for entrant in _entrants(options, packed=len(lengths) > 1):
            name = ", ".join(filter(None, entrant))
            outcome = models.within_memory(partial(measure, options, entrant, lengths), f"{case}: {name}")
            if outcome is None:
                continue
            run, gib = outcome
            first_steps[name] = run.first_step
            models.check_first_steps(
                case, first_steps, _FLOAT8_AGREEMENT if "float8" in options.variants else _AGREEMENT
            )
            yield Figure(case, name, "tokens/s", tokens / run.seconds)
            if peak := peak_flops(default_device()):
                yield Figure(case, name, "MFU %", 100 * run.flops / run.seconds / peak)
            if gib:
                yield Figure(case, name, "peak GiB", gib)
            if run.breakdown:
                yield from _shares(case, name, run.breakdown)


def _cases(options: Options) -> dict[str, tuple[int, ...]]:
    """The lengths of each case's documents."""
    cases: dict[str, tuple[int, ...]] = {}
    for tokens, median, seed in product(options.tokens, options.medians, options.seeds):
        if median:
            name = f"{tokens:,} tokens, documents of {median:,}" + (f", seed {seed}" if seed else "")
            cases[name] = tuple(log_normal_documents(tokens, seed, median))
        else:
            cases[f"{tokens:,} tokens"] = (tokens,)
    return cases


def _shares(case: str, entrant: str, found: Breakdown) -> Iterator[Figure]:
    """Each kind's share of the time. The longest parts of the rest are printed too."""
    total = found.kinds.total()
    for kind in filter(found.kinds.get, KINDS):
        yield Figure(case, entrant, f"% of the time in {kind}", 100 * found.kinds[kind] / total)
    print(f"{case}, {entrant}: the longest of the rest, in a step of {total / 1000:,.0f} ms", file=sys.stderr)
    for name, microseconds in found.rest.most_common(12):
        print(f"{microseconds / 1000:8.1f} ms  {name[:98]}", file=sys.stderr)


def _entrants(options: Options, packed: bool) -> Iterator[Entrant]:
    on_gpu, config = default_device().type == "cuda", models.config_of(models.LLAMA_1B, options.model)
    for variant in options.variants:
        yield Entrant("ringflash", variant=None if variant == "plain" else variant)
    for peer, library in {"liger": "Liger", "compiled": "compiled"}.items():
        if peer not in options.peers:
            continue
        if not liger.can_run():
            print(f"Left out {library}: it needs a GPU, and pip install liger-kernel.", file=sys.stderr)
        elif library == "Liger" and not liger.knows(config):
            print(f"Left out Liger: it has no kernels for {config.model_type}.", file=sys.stderr)
        else:
            fastest = next(filter(flash_attention.installed, flash_attention.MODULES), None)
            yield Entrant(
                library, fastest or ("flex" if packed or not models.takes_sdpa(config) else "cudnn")
            )
    for kernel, runs in {"cudnn": on_gpu, "flash": not (on_gpu and packed)}.items():
        if kernel in options.peers and runs and models.takes_sdpa(config):
            yield Entrant("stock", kernel)
        elif kernel in options.peers:
            print(f"Left out {kernel}: it cannot run this case here.", file=sys.stderr)


def measure(options: Options, entrant: Entrant, lengths: tuple[int, ...]) -> Measurement:
    attention = _IN_TRANSFORMERS[entrant.attention] if entrant.attention else None
    model = models.random_model(models.LLAMA_1B, options.model, options.layers, attention, options.vocabulary)
    batch = _batch(model, lengths, varlen=entrant.attention in flash_attention.MODULES)
    with ExitStack() as stack:
        _prepare(model, options, entrant, stack)
        optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-5, fused=True)
        step = partial(models.step, model.train(), optimizer, batch)
        steps = [step() for _ in range(options.steps + (options.steps > 1))]
        shares = breakdown(step) if options.breakdown else None
    seconds = statistics.median(step[0] for step in steps[-options.steps :])
    return Measurement(seconds, _flops(model, lengths), steps[0][1], shares)


def _prepare(model: Any, options: Options, entrant: Entrant, stack: ExitStack) -> None:
    """Give the model the entrant's kernels. `stack` undoes whatever would reach the next entrant."""
    if entrant.library == "ringflash":
        checkpointing: Any = {"all": True, "auto": "auto", "none": False}[options.checkpointing]
        hf.enable(model, checkpointing=checkpointing, tiled_mlp=options.tiled_mlp, offload=options.offload)
    elif options.checkpointing != "none":
        model.gradient_checkpointing_enable()
    if entrant.library in ("Liger", "compiled"):
        left_out = _LIGERS_LAYERS if entrant.library == "compiled" else ()
        stack.enter_context(liger.applied(model, **dict.fromkeys(left_out, False)))
    if entrant.attention in SDPA_KERNELS:
        stack.enter_context(sdpa_kernel(SDPA_KERNELS[entrant.attention]))
    if options.lora_rank:
        import peft

        config = peft.LoraConfig(r=options.lora_rank, target_modules=lora.layers_to_adapt(model))
        peft.get_peft_model(model, config, autocast_adapter_dtype=options.lora_dtype == "float32")
    if entrant.variant or entrant.library == "compiled":
        stack.callback(torch.compiler.reset)
        for layer in hf.layers(model):
            if entrant.variant == "float8":
                _use_float8(layer)
            layer.compile()


def _use_float8(layer: Any) -> None:
    if not find_spec("torchao"):
        raise ValueError("--variants float8 runs on torchao's matmuls. Install it with pip install torchao.")
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(layer, config=Float8LinearConfig(pad_inner_dim=True))


def _batch(model: Any, lengths: tuple[int, ...], varlen: bool) -> dict[str, Any]:
    """A packed batch, as Transformers' flattening collator makes it."""
    ids = models.random_tokens(model, 1, sum(lengths))
    if len(lengths) == 1:
        return {"input_ids": ids, "labels": ids}
    positions = torch.cat([torch.arange(length, device=ids.device) for length in lengths])[None]
    batch: dict[str, Any] = {"input_ids": ids, "labels": ids.where(positions > 0, -100)}
    for side in "qk" if varlen else "":
        batch[f"cu_seq_lens_{side}"] = flash_attention.boundaries(lengths, ids.device)
        batch[f"max_length_{side}"] = max(lengths)
    return batch | {"position_ids": positions}


def _flops(model: Any, lengths: tuple[int, ...]) -> float:
    """The FLOPs of forward and backward, counting unmasked pairs only, and no recomputation."""
    sizes = shape_of(ModelParts(model))
    layers = product(sizes.attention.elements(), lengths)
    attention = sum(6 * x.pairs(length) * x.heads * (x.dim + x.value_dim) for x, length in layers)
    return sum(lengths) * sizes.linear_flops + attention
