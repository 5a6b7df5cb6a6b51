"""`ringflash bench ring`: attention over a ring, beside its compute alone and an all-gather."""

import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from ringflash.base.masks.spans import Spans
from ringflash.commands.bench import kernels
from ringflash.commands.bench.baselines import Attend
from ringflash.commands.bench.cases import Case
from ringflash.commands.bench.links import NullCommunicator, ThrottledCommunicator
from ringflash.commands.bench.report import Figure, ReportOptions, report
from ringflash.commands.bench.timing import Run, graphed, race
from ringflash.commands.limits import Count, Positive
from ringflash.distributed import job
from ringflash.distributed.transport import Communicator
from ringflash.ops.attention import attention
from ringflash.ring import Layout, Ring
from ringflash.ring.group import RingGroup
from ringflash.ring.partition import Partition, partition_tokens
from ringflash.ring.partition.cost import pairs_by_owner

CASES = ("256K", "256K,documents")


@dataclass(frozen=True)
class Options(ReportOptions):
    cases: tuple[str, ...] = CASES
    """Whole sequences, as for `bench kernels`, but without alibi, dropout and fp8."""
    ranks: int = field(default_factory=lambda: torch.cuda.device_count() or 2)
    """Processes to start on this machine. Default: one a GPU, or 2 on CPU."""
    head_parallel: Count = 1
    """Ranks that split the heads among them."""
    strategy: Literal["balanced", "contiguous", "zigzag", "striped"] = "balanced"
    """How tokens are partitioned among ranks."""
    one_of: Count | None = None
    """On one GPU, time the busiest rank of a ring of this size, without transfers, beside the whole case."""
    layers: Count | None = None
    """With `one_of`, also time both passes of this many Llama layers that have the case's heads."""
    graphs: bool = False
    """With `one_of`, also time both passes in a CUDA graph, which leaves out the host."""
    link_speed: Positive | None = None
    """Slow the ring's transfers to this many GB/s, to see how much of them compute hides."""
    rounds: Count = 3
    """How many times the entrants take turns."""
    seconds: Positive | None = None
    """With `one_of`, the least length of a turn. Default: 0.3."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.one_of and (self.link_speed or self.one_of % self.head_parallel):
            raise ValueError("--one-of takes no --link-speed, and --head-parallel must divide it.")
        if self.seconds and not self.one_of:
            raise ValueError("--seconds needs --one-of. On a real ring, a turn is one call.")
        if self.graphs and not (self.one_of and torch.cuda.is_available()):
            raise ValueError("--graphs needs --one-of and a GPU.")
        if self.layers and not self.one_of:
            raise ValueError("--layers needs --one-of. To time a model on a real ring, run ringflash train.")
        for case in map(Case.parse, self.cases):
            is_llamas = case.batch == len(case.dims) == 1 and case.switches <= {"float16", "float32"}
            if self.layers and (case.window or not is_llamas):
                raise ValueError(
                    f"--layers cannot run {case.text}. Give only heads, one dim, documents and a dtype."
                )
            if refused := case.switches & {"alibi", "dropout", "fp8"}:
                raise ValueError(
                    f"bench ring cannot compare {min(refused)} with its baselines. Leave it out."
                )


def main(options: Options) -> None:
    ring = Ring(head_parallel=1 if options.one_of else options.head_parallel)
    if (ring.size == 1) != (options.one_of is not None):
        raise ValueError(
            "Time a real ring with --ranks 2 or more, or one rank of a ring with --ranks 1 --one-of 8."
        )
    if ring.device.type == "cpu" and options.cases == CASES:
        raise ValueError("There is no GPU. To time the CPU, give a small case: --cases 4K,heads=4:2,float32")
    measure = _one_rank if options.one_of else _all_ranks
    figures = (figure for case in options.cases for figure in measure(Case.parse(case), ring, options))
    if ring.rank == 0:
        report("Ring", figures, options)
    else:
        list(figures)


def _partition(case: Case, size: int, options: Options) -> Partition:
    [documents] = case.mask.documents or [(case.tokens,)]
    return partition_tokens(
        case.tokens, size, documents, options.strategy, case.mask.causal, case.window, options.head_parallel
    )


def _over(comm: Communicator, ring: Ring, partition: Partition, case: Case) -> Attend:
    """The public call, on a ring with this communicator."""
    options = case.options(ring.device)
    options.update(documents=None, layout=Layout(RingGroup(comm, ring.device), partition))
    return partial(attention, **options)


def _shards(case: Case, tokens: int, device: torch.device, seed: int) -> list[Tensor]:
    return [x.requires_grad_() for x in replace(case, tokens=tokens).inputs(device, seed)]


def _one_rank(case: Case, ring: Ring, options: Options) -> Iterator[Figure]:
    """Time the busiest rank. Its rates count the average rank's pairs, so that imbalance lowers them."""
    size, device = options.one_of or 1, ring.device
    partition = _partition(case, size, options)
    work = pairs_by_owner(partition, case.mask)
    rank = work.index(max(work)) * options.head_parallel
    busiest = _over(NullCommunicator(size, rank), ring, partition, case)
    entrants: dict[str, tuple[Attend, int, int]] = {  # the call, its tokens, and the ranks that it stands for
        f"busiest of {size}": (busiest, partition.counts[rank], size),
        "one device": (partial(attention, **case.options(device)), case.tokens, 1),
    }
    runs: dict[str, dict[str, Run]] = {"forward": {}, "backward": {}, "both": {}}
    for name, (attend, tokens, _) in entrants.items():
        *inputs, dout = _shards(case, tokens, device, seed=0)
        runs["forward"][name] = partial(attend, *inputs)
        runs["backward"][name] = kernels.backward(attend, inputs, dout)
        runs["backward"][name]()
        runs["both"][name] = partial(_on_new_leaves, attend, inputs, dout)
    forward, backward = (
        race(runs[x], options.rounds, options.seconds or 0.3) for x in ("forward", "backward")
    )
    for name, (*_, share) in entrants.items():
        yield from kernels.rates(case, name, forward[name] * share, backward[name] * share)
    if options.graphs:
        replays = {name: graphed(run) for name, run in runs["both"].items()}
        for name, seconds in race(replays, options.rounds, options.seconds or 0.3).items():
            rate = sum(case.flops.values()) / seconds / entrants[name][2] / 1e12
            yield Figure(case.text, name, "TFLOP/s of both in a CUDA graph", rate)
    if options.layers:
        from ringflash.commands.bench import ring_layers  # It needs Transformers.

        groups = RingGroup(NullCommunicator(size, rank), device, options.head_parallel), ring
        steps = ring_layers.runs(
            case, options.layers, dict(zip(entrants, groups, strict=True)), options.strategy
        )
        for step in steps.values():
            step()
        for name, seconds in race(steps, options.rounds, options.seconds or 0.3).items():
            rate = case.tokens * options.layers / seconds / entrants[name][2]
            yield Figure(case.text, name, "tokens/s of a rank through one layer", rate)


def _on_new_leaves(attend: Attend, inputs: list[Tensor], dout: Tensor) -> None:
    """Both passes. A graph cannot capture the gradient of a leaf that another stream has used."""
    kernels.both(attend, [x.detach().requires_grad_() for x in inputs], dout)


def _all_ranks(case: Case, ring: Ring, options: Options) -> Iterator[Figure]:
    partition = _partition(case, ring.size, options)
    *inputs, dout = _shards(case, partition.counts[ring.rank], ring.device, seed=ring.rank)
    comm = ThrottledCommunicator(ring.comm, options.link_speed * 1e9) if options.link_speed else ring.comm
    entrants = {
        "ring": _over(comm, ring, partition, case),
        "compute alone": _over(
            NullCommunicator(ring.size, ring.rank, comm.has_fast_links), ring, partition, case
        ),
        "all-gather": _all_gather(case, ring, partition),
    }
    runs = {name: partial(kernels.both, attend, inputs, dout) for name, attend in entrants.items()}
    results = {name: run() for name, run in runs.items()}
    errors = [
        float((a - b).float().norm() / b.float().norm())
        for a, b in zip(results["ring"], results["all-gather"], strict=True)
    ]
    if not all(error < 0.02 for theirs in job.gather(errors) for error in theirs):
        raise FloatingPointError(f"{case.text}: the ring and the all-gather disagree, so neither was timed.")
    del results
    seconds = _race_together(runs, options.rounds, ring.device)
    for name, took in seconds.items():
        yield Figure(case.text, name, "ms for both passes", 1000 * took)
        yield Figure(case.text, name, "TFLOP/s a rank", sum(case.flops.values()) / ring.size / took / 1e12)
    if isinstance(comm, ThrottledCommunicator):
        alone = max(job.gather(comm.seconds)) / (options.rounds + 1)
        yield Figure(case.text, "transfers alone", "ms for both passes", 1000 * alone)
    yield Figure(case.text, "ring", "efficiency, %", 100 * seconds["compute alone"] / seconds["ring"])
    exposed = seconds["ring"] - seconds["compute alone"]
    yield Figure(case.text, "ring", "exposed transfers, ms", 1000 * exposed)


def _race_together(runs: Mapping[str, Run], rounds: int, device: torch.device) -> dict[str, float]:
    """For each run, the median over the rounds of the slowest rank's seconds. Every rank calls this."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            job.columns([0], device)
            start = time.perf_counter()
            run()
            torch.get_device_module(device).synchronize()
            times[name].append(max(job.columns([time.perf_counter() - start], device)[0]))
    return {name: statistics.median(seen) for name, seen in times.items()}


def _all_gather(case: Case, ring: Ring, partition: Partition) -> Attend:
    """Every rank fetches all keys and values, and then runs the same kernels on the same queries."""
    positions, longest = [partition.positions(rank) for rank in range(ring.size)], max(partition.counts)
    where = torch.empty(case.tokens, dtype=torch.int64)
    for rank, held in enumerate(positions):
        where[held] = rank * longest + torch.arange(len(held))
    where = where.to(ring.device)
    spans = Spans(*(x[positions[ring.rank]] for x in case.spans))
    options = case.options(ring.device)
    options.update(causal=False, window=None, documents=None, spans=spans)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        padded = (
            torch.nn.functional.pad(x.transpose(0, 1), (0,) * 7 + (longest - x.shape[1],)) for x in (k, v)
        )
        k, v = (_Gather.apply(x).index_select(0, where).transpose(0, 1) for x in padded)
        return attention(q, k, v, **options)

    return attend


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        whole = x.new_empty(dist.get_world_size() * len(x), *x.shape[1:])
        dist.all_gather(list(whole.split(len(x))), x.contiguous())
        return whole

    @staticmethod
    def backward(ctx: Any, whole: Tensor) -> Tensor:
        parts = list(whole.contiguous().chunk(dist.get_world_size()))
        ours = torch.empty_like(parts[0])
        dist.reduce_scatter(ours, parts)
        return ours
