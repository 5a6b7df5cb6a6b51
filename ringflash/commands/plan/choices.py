"""The rings that a job could use, each with its projected time and memory."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from ringflash.base.model_shape import ModelShape
from ringflash.commands.plan.documents import log_normal_documents
from ringflash.commands.plan.engines import engine_of, zero_buffers
from ringflash.commands.plan.gpus import GPUS
from ringflash.commands.plan.job import Job, Machines
from ringflash.commands.plan.memory import GIB, Memory
from ringflash.commands.plan.options import Options
from ringflash.commands.plan.projection import Projection, project
from ringflash.ops.memory.budget import HEADROOM


class Choice(NamedTuple):
    job: Job
    batch: int
    seconds: float  # of a step
    attention_seconds: float
    imbalance: float
    memory: Memory  # on the sequence that takes the most
    first: Projection
    fits: bool

    @property
    def rate(self) -> float:
        """Tokens a second, of the whole job."""
        return self.batch * int(self.first.tokens.sum()) / self.seconds


def choices_for(options: Options, model: ModelShape) -> Iterator[Choice]:
    machines, engine, usable = machines_of(options, model), engine_of(options), usable_gib(options) * GIB
    switches = options.tiled_mlp, options.offload, options.median is not None, bool(options.sampled_backward)
    for size in _factors(options.gpus, options.ring_size):
        rings = options.gpus // size
        batch = options.batch or rings
        count = math.ceil(batch / rings)
        for split in _factors(math.gcd(size, *(x.heads for x in model.attention)), options.head_parallel):
            if split > options.gpus_per_node and options.head_parallel is None:
                continue
            job = Job(size, split, options.strategy, count, engine, zero_buffers(options, model), *switches)
            found = [project(model, machines, job, lengths) for lengths in sequences_of(options)]
            memory = max((p.memory for p in found), key=lambda x: x.most)
            yield Choice(
                job,
                batch,
                count * statistics.fmean(p.seconds for p in found),
                count * statistics.fmean(p.attention_seconds for p in found),
                statistics.fmean(float(p.work.max()) for p in found),
                memory,
                found[0],
                memory.most <= usable,
            )


def best_of(choices: list[Choice]) -> Choice:
    """Of those that fit and are within 1% of the fastest, the smallest. If none fits, the smallest of all."""
    fitting = [choice for choice in choices if choice.fits]
    fastest = max((choice.rate for choice in fitting), default=0)
    quick = [choice for choice in fitting if choice.rate >= 0.99 * fastest]
    return min(quick or choices, key=lambda x: (x.memory.most, x.job.head_parallel))


def card_gib(options: Options) -> float:
    return options.gpu_memory or GPUS[options.gpu].gib


def usable_gib(options: Options) -> float:
    return (1 - HEADROOM) * card_gib(options)


def machines_of(options: Options, model: ModelShape) -> Machines:
    gpu = GPUS[options.gpu]
    forward, backward = gpu.attention if options.median is None and not model.window else gpu.packed_attention
    return Machines(
        options.gpus,
        options.gpus_per_node,
        1e9 * (options.node_speed or gpu.node_speed),
        1e9 * (options.network_speed or gpu.network_speed),
        options.network_channels,
        1e12 * (options.forward_tflops or forward),
        1e12 * (options.backward_tflops or backward),
        1e12 * (options.dense_tflops or gpu.dense),
        1e12 * (options.recurrent_tflops or gpu.recurrent),
    )


def sequences_of(options: Options) -> list[list[int]]:
    """The lengths of each sequence's documents."""
    if options.median is None:
        return [[options.tokens]]
    return [
        log_normal_documents(options.tokens, seed, options.median, options.sigma)
        for seed in range(options.samples)
    ]


def _factors(number: int, only: int | None) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0 and only in (None, n)]
