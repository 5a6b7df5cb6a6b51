"""`ringflash bench plan`: how long a rank waits for a step's plan, or a tree's. It needs no GPU."""

import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

import torch

from ringflash.base.handles import lookup
from ringflash.base.masks.spec import MaskSpec
from ringflash.commands.bench.links import NullCommunicator
from ringflash.commands.bench.report import Figure, ReportOptions, report
from ringflash.commands.bench.timing import default_device
from ringflash.commands.limits import Count, Positive
from ringflash.commands.plan.documents import log_normal_documents
from ringflash.kernels.contract import AttentionParams
from ringflash.ring.batch.packing import Packed, pack
from ringflash.ring.batch.prefixes import Thresholds, find_prefixes
from ringflash.ring.batch.sharding import BatchLayout
from ringflash.ring.group import RingGroup
from ringflash.ring.partition import partition_tokens
from ringflash.ring.plan.buffers import most_rows
from ringflash.ring.plan.cache import PlanCache
from ringflash.ring.plan.ring_plan import RingPlan


@dataclass(frozen=True)
class Options(ReportOptions):
    tokens: Count = 1 << 20
    """The context length."""
    ring_size: Count = 512
    """The ranks of the ring, of which only one runs."""
    medians: tuple[Count, ...] = (2048, 65536)
    """For each case, the median length of its log-normal documents."""
    steps: Count = 5
    """The timed steps, each with documents of its own. The longest wait is reported."""
    seconds: Positive = 1.0
    """The length of a step, throughout which the main thread calls PyTorch."""
    leaves: tuple[Count, ...] = (512, 5120)
    """For each case, the leaves of a random prefix tree that has `tokens` tokens."""
    tree_ring_size: Count = 8
    """The ranks of the ring that shares a tree."""


def main(options: Options) -> None:
    report("Waiting for a plan", chain(_figures(options), _tree_figures(options)), options)


def _figures(options: Options) -> Iterator[Figure]:
    for median in options.medians:
        case = f"{options.tokens:,} tokens on {options.ring_size} ranks, median {median:,}"
        yield Figure(case, "made ahead", "longest wait, ms", 1000 * max(_waits(options, median, True)))
        yield Figure(case, "made in the step", "longest wait, ms", 1000 * max(_waits(options, median, False)))


def _waits(options: Options, median: int, ahead: bool) -> Iterator[float]:
    """A plan is made ahead if its layout exists when the step before it begins. Heads are Llama 3 8B's."""
    comm, device = NullCommunicator(options.ring_size, 0), default_device()

    def layout(seed: int) -> PlanCache:
        documents = log_normal_documents(options.tokens, seed, median)
        return PlanCache(comm, partition_tokens(options.tokens, comm.size, documents), {})

    following = layout(0)
    for step in range(options.steps + 1):
        plans = following if ahead else layout(step)
        following = layout(step + 1) if ahead else plans
        nothing = torch.zeros((), dtype=torch.bfloat16, device=device)
        q, k = (nothing.expand(1, len(plans.positions), heads, 128) for heads in (32, 8))
        start = time.perf_counter()
        plans.get(MaskSpec(causal=True), q, k, k, AttentionParams(1.0))
        if step:
            yield time.perf_counter() - start
        end = time.perf_counter() + (options.seconds if ahead else 0)
        while time.perf_counter() < end:
            nothing.add_(1)


def _tree_figures(options: Options) -> Iterator[Figure]:
    ring = RingGroup(NullCommunicator(options.tree_ring_size, 0), default_device())
    for leaves in options.leaves:
        times = [
            _time_tree(_random_tree(options.tokens, leaves, seed), ring) for seed in range(options.steps)
        ]
        case = f"a tree of {options.tokens:,} tokens and {leaves:,} leaves on {ring.size} ranks"
        for name in times[0]:
            yield Figure(case, name, "median, ms", 1000 * statistics.median(x[name] for x in times))


def _time_tree(packed: Packed, ring: RingGroup) -> dict[str, float]:
    moments = [time.perf_counter()]
    shared = find_prefixes(packed, Thresholds())
    moments.append(time.perf_counter())
    layout = BatchLayout(ring, packed, {}, shared)
    moments.append(time.perf_counter())
    RingPlan(lookup(layout.handle).partition, MaskSpec(causal=True), 0, ring.device, most_rows(8 * 256, 2))
    moments.append(time.perf_counter())
    steps = zip(("finding", "partitioning", "planning"), pairwise(moments), strict=True)
    return {"in all": moments[-1] - moments[0]} | {name: end - start for name, (start, end) in steps}


def _random_tree(tokens: int, leaves: int, seed: int) -> Packed:
    """Each row leaves a random earlier one, at a random token of that row's own. All add equally many."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    first, *others = torch.randint(1 << 17, (tokens,), generator=generator).tensor_split(leaves)
    rows = [first]
    for own in others:
        parent = draw.choice(rows)
        rows.append(torch.cat([parent[: len(parent) - draw.randrange(len(own) or 1)], own]))
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    return pack({"input_ids": torch.cat(rows), "position_ids": positions})
