"""`ringflash bench memory`: a rank's memory in a step on a whole batch, on a ring and on one rank."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from ringflash.commands.bench import models
from ringflash.commands.bench.breakdown import profiling
from ringflash.commands.bench.report import Figure, report
from ringflash.commands.bench.timing import peak_bytes
from ringflash.commands.limits import Count
from ringflash.distributed import job
from ringflash.integrations import hf
from ringflash.ring import Ring

_SMALL_LLAMA = models.LLAMA_1B | {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 512}
_SMALL_LLAMA |= {"num_hidden_layers": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
_METRIC = "peak MiB beyond the weights and their gradients"


@dataclass(frozen=True)
class Options(models.ModelOptions):
    tokens: tuple[Count, ...] = field(
        default_factory=lambda: (131072 if torch.cuda.is_available() else 4096,)
    )
    """The lengths of the one document that a step reads. Default: 131,072, or 4,096 on CPU."""
    ranks: int = 4
    """Processes to start on this machine. They share its GPUs if there are too few."""


def main(options: Options) -> None:
    ring = Ring()
    measured = list(figures(options, ring))
    if ring.rank == 0:
        report("Memory of a rank", measured, options)


def figures(options: Options, ring: Ring) -> Iterator[Figure]:
    """The fullest rank of the ring, beside one rank on the whole batch and one on a rank's share of it."""
    shape = _SMALL_LLAMA if ring.device.type == "cpu" else models.LLAMA_1B
    model = models.random_model(shape, options.model, options.layers).train()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    alone = Ring(1)

    def step(on: Ring, tokens: int) -> float:
        hf.enable(model, ring=on, checkpointing=True)
        ids = models.random_tokens(model, 1, tokens)
        return _peak_bytes(lambda: model(input_ids=ids, labels=ids).loss.backward(), ring.device) / 2**20

    step(ring, 16 * ring.size)  # The first step also allocates what stays, such as cuBLAS's workspaces.
    for tokens in options.tokens:
        case, share = f"{tokens:,} tokens", -(-tokens // ring.size)
        fullest = max(job.gather(step(ring, tokens)))
        whole, part = job.gather([step(alone, x) for x in (tokens, share) if ring.rank == 0])[0]
        yield Figure(case, f"ring of {ring.size}", _METRIC, fullest)
        yield Figure(case, "one rank", _METRIC, whole)
        yield Figure(case, f"one rank, 1/{ring.size} of the tokens", _METRIC, part)


def _peak_bytes(run: Callable[[], None], device: torch.device) -> int:
    """The most that torch's allocator holds during `run`, beyond what it held before."""
    if device.type == "cuda":
        return peak_bytes(run)
    with profiling(profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
