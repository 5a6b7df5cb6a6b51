"""`ringflash plan`: which ring to use for a job, and what each rank would do in it."""

import math
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from ringflash.checks import prepare_plot
from ringflash.masks.spec import MaskSpec
from ringflash.planning.documents import log_normal_documents
from ringflash.planning.model import LLAMA_3_8B, Model, read_model
from ringflash.planning.projection import Machines, Projection, project
from ringflash.ring.partition import partition_tokens
from ringflash.ring.plan.ring_plan import RingPlan

# TFLOP/s on an H200, forward and backward, by whether documents are packed: see docs/performance.md.
_ATTENTION_RATES = {False: (715.0, 600.0), True: (657.0, 545.0)}
_GIB = 1 << 30
_MOST_ROWS = 16
_LIMITS = {"tokens": 1 << 24, "gpus": 2048, "samples": 100}


@dataclass(frozen=True)
class Options:
    model: str | None = None
    """A model's name or folder, of which only the config is read. Default: the shape of Llama 3 8B."""
    tokens: int = 262_144
    """The context length."""
    median: int | None = None
    """Pack documents whose lengths are log-normal, with this median. Default: one document."""
    sigma: float = 1.3
    """The spread of the lengths' logarithm."""
    window: int | None = None
    """A sliding window in every attention layer. Default: each layer's own."""
    gpus: int = 8
    """How many GPUs the job has."""
    gpus_per_node: int = 8
    """How many of them share the fast links."""
    gpu_memory: float = 80.0
    """GiB on each."""
    node_speed: float = 300.0
    """GB/s from a GPU to another of its node. `ringflash doctor` measures yours."""
    network_speed: float = 40.0
    """GB/s from a GPU to another node."""
    forward_tflops: float | None = None
    """Attention's rate, as from `bench kernels`. Default: an H200's."""
    backward_tflops: float | None = None
    """The same for backward."""
    dense_tflops: float = 540.0
    """The rate of the weight matrices."""
    recurrent_tflops: float = 50.0
    """The rate of a hybrid's recurrent kernels. In a ring, they do twice the work."""
    ring_size: int | None = None
    """Consider only this ring size."""
    head_parallel: int | None = None
    """Consider only Ulysses groups of this size."""
    strategy: Literal["balanced", "contiguous", "zigzag"] = "balanced"
    """How tokens are partitioned among the ranks."""
    samples: int = 3
    """How many sequences of packed documents to average over."""
    plot: str | None = None
    """Draw the recommended ring's ranks into this .png, .svg or .pdf file."""

    def __post_init__(self) -> None:
        prepare_plot(self.plot)
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not 0 < value <= (limit := _LIMITS.get(name, 10**9)):
                raise ValueError(
                    f"--{name.replace('_', '-')} must be above 0 and at most {limit:,}, not {value}."
                )


class Choice(NamedTuple):
    size: int
    head_parallel: int
    rate: float  # tokens/s of the whole job, with one sequence on each ring
    seconds: float
    attention_seconds: float
    imbalance: float
    memory_bytes: float
    first: Projection


def main(options: Options) -> None:
    model = _model(options)
    choices = list(choices_for(options, model))
    if not choices:
        raise ValueError(
            "No such ring: its size must divide --gpus, and head_parallel both that and the heads."
        )
    console = Console(width=None if sys.stdout.isatty() else 200, markup=False, highlight=False)
    console.print(f"Projected, not measured: {options.tokens:,} tokens on {options.gpus} GPUs.")
    console.print(model.summary())
    console.print(_choices_table(choices, options.gpu_memory))
    fitting = [choice for choice in choices if choice.memory_bytes <= options.gpu_memory * _GIB]
    # Of those within 1% of the fastest, the one that needs the least memory.
    fastest = max((choice.rate for choice in fitting), default=0)
    best = min(
        [c for c in fitting if c.rate >= 0.99 * fastest] or choices,
        key=lambda c: (c.memory_bytes, c.head_parallel),
    )
    advice = "Recommended" if fitting else "None fits without --offload or more GPUs. The smallest"
    flags = f"--ring-size {best.size} --head-parallel {best.head_parallel}"
    console.print(f"\n{advice}: {flags}. Its ranks, on one sequence:")
    console.print(_ranks_table(best.first))
    seconds = _planning_seconds(best, options, model.window)
    console.print(f"Planning that ring takes each rank {1000 * seconds:.0f} ms on this CPU.")
    if options.plot:
        _draw(best, options.plot)


def choices_for(options: Options, model: Model = LLAMA_3_8B) -> Iterator[Choice]:
    forward, backward = _ATTENTION_RATES[options.median is not None or model.window is not None]
    tflops = [options.forward_tflops or forward, options.backward_tflops or backward]
    tflops += [options.dense_tflops, options.recurrent_tflops]
    links = (options.node_speed * 1e9, options.network_speed * 1e9)
    machines = Machines(options.gpus, options.gpus_per_node, *links, *(rate * 1e12 for rate in tflops))
    sequences = _sequences(options)
    for size in _factors(options.gpus, options.ring_size):
        for head_parallel in _factors(
            math.gcd(size, *(x.heads for x in model.attention)), options.head_parallel
        ):
            if head_parallel > options.gpus_per_node and options.head_parallel is None:
                continue
            found = [
                project(model, machines, lengths, size, head_parallel, options.strategy)
                for lengths in sequences
            ]
            seconds = statistics.fmean(p.seconds for p in found)
            yield Choice(
                size,
                head_parallel,
                options.tokens * (options.gpus // size) / seconds,
                seconds,
                statistics.fmean(p.attention_seconds for p in found),
                statistics.fmean(float(p.work.max()) for p in found),
                max(float(p.memory_bytes.max()) for p in found),
                found[0],
            )


def _sequences(options: Options) -> list[list[int]]:
    if options.median is None:
        return [[options.tokens]]
    return [
        log_normal_documents(options.tokens, seed, options.median, options.sigma)
        for seed in range(options.samples)
    ]


def _planning_seconds(choice: Choice, options: Options, window: int | None) -> float:
    """Measured: from the documents' lengths to rank 0's steps, once for all layers."""
    seconds = []
    for lengths in _sequences(options):
        start = time.perf_counter()
        partition = partition_tokens(
            options.tokens, choice.size, lengths, options.strategy, True, window, choice.head_parallel
        )
        RingPlan(partition, MaskSpec(True, window), 0, torch.device("cpu"))
        seconds.append(time.perf_counter() - start)
    return statistics.fmean(seconds)


def _factors(number: int, only: int | None) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0 and only in (None, n)]


def _model(options: Options) -> Model:
    model = LLAMA_3_8B if options.model is None else read_model(options.model)
    return model if options.window is None else model.with_window(options.window)


def _table(*headings: str) -> Table:
    table = Table(box=None)
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def _choices_table(choices: list[Choice], gib: float) -> Table:
    table = _table(
        "ring", "head_parallel", "step, s", "in attention, s", "tokens/s", "busiest/mean", "GiB", ""
    )
    for size, head_parallel, rate, seconds, attention, imbalance, memory, _ in choices:
        cells = f"{seconds:.2f} {attention:.2f} {rate:,.0f} {imbalance:.3f} {memory / _GIB:.1f}"
        table.add_row(
            str(size), str(head_parallel), *cells.split(), "too large" if memory > gib * _GIB else ""
        )
    return table


def _by_rank(projection: Projection) -> dict[str, list[float]]:
    return {
        "work/mean": projection.work.tolist(),
        "MiB sent a layer": (projection.sent_bytes / 2**20).tolist(),
        "GiB held": (projection.memory_bytes / _GIB).tolist(),
    }


def _ranks_table(projection: Projection) -> Table:
    columns = _by_rank(projection)
    table = _table("rank", "tokens", *columns)
    ranks = sorted(projection.work.argsort(descending=True, stable=True)[:_MOST_ROWS].tolist())
    for rank in ranks:
        table.add_row(
            str(rank), f"{int(projection.tokens[rank]):,}", *(f"{x[rank]:,.2f}" for x in columns.values())
        )
    table.caption = (
        f"The {len(ranks)} busiest. --plot shows all." if len(ranks) < len(projection.work) else None
    )
    return table


def _draw(choice: Choice, path: str) -> None:
    from matplotlib.figure import Figure

    canvas, columns = Figure((8, 6), layout="constrained"), _by_rank(choice.first)
    for panel, (name, values) in zip(
        canvas.subplots(len(columns), sharex=True), columns.items(), strict=True
    ):
        panel.bar(range(len(values)), values)
        panel.set_ylabel(name)
    canvas.supxlabel("rank")
    canvas.suptitle(
        f"Projection: ring {choice.size}, head_parallel {choice.head_parallel}, {choice.seconds:.3g} s a step"
    )
    canvas.savefig(path, dpi=120)
