"""The sampled backward pass on the tensors of a real model's layers: its errors, and its time."""

import statistics
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringflash.commands.bench import flash_attention, kernels
from ringflash.commands.bench.cases import Case
from ringflash.commands.bench.links import ReplayCommunicator
from ringflash.commands.bench.report import Figure
from ringflash.commands.bench.timing import Run, race
from ringflash.ops.attention import attention
from ringflash.ring import Layout
from ringflash.ring.group import RingGroup
from ringflash.ring.partition import partition_tokens

EXACT = "exact"


class Layer(NamedTuple):
    """The arguments of a causal call, and the gradient of its output."""

    inputs: Sequence[Tensor]
    dout: Tensor
    scale: float

    def both_passes(self, tolerance: float, **options: Any) -> Run:
        attend = partial(attention, causal=True, scale=self.scale, sampled_backward=tolerance, **options)
        return partial(kernels.both, attend, [x.detach().requires_grad_() for x in self.inputs], self.dout)


def errors(case: str, layers: Sequence[Layer], entrants: dict[str, float]) -> Iterator[Figure]:
    """The errors of dQ, dK and dV in the median layer and in the worst."""
    found: dict[tuple[str, str], list[float]] = {}
    for layer in layers:
        exact: Any = layer.both_passes(0.0)()
        for name, tolerance in entrants.items():
            sampled: Any = layer.both_passes(tolerance)()
            for what, x, y in zip(("dQ", "dK", "dV"), sampled[1:], exact[1:], strict=True):
                found.setdefault((name, what), []).append(100 * _error(x, y))
    for (name, what), by_layer in found.items():
        yield Figure(case, name, f"% error of {what}, median layer", statistics.median(by_layer))
        yield Figure(case, name, f"% error of {what}, worst layer", max(by_layer))


def side_by_side(layers: Sequence[Layer]) -> Layer:
    """Four evenly spaced layers as the heads of one, padded to 128: the shape of a large model's call."""
    some = [layers[len(layers) * n // 8] for n in (1, 3, 5, 7)]
    tensors = ((*x.inputs, x.dout / x.dout.float().square().mean().sqrt()) for x in some)
    joined = (torch.cat(parts, 2) for parts in zip(*tensors, strict=True))
    *inputs, dout = (pad(x, (0, -x.shape[3] % 128)) for x in joined)
    return Layer(inputs, dout, some[0].scale)


def times(case: str, layer: Layer, entrants: dict[str, float], rounds: int) -> Iterator[Figure]:
    runs = {name: layer.both_passes(tolerance) for name, tolerance in (entrants | {EXACT: 0.0}).items()}
    for name in filter(flash_attention.installed, flash_attention.MODULES if layer.dout.is_cuda else ()):
        attend = flash_attention.causal(name, layer.scale)
        runs[name] = partial(
            kernels.both, attend, [x.detach().requires_grad_() for x in layer.inputs], layer.dout
        )
    exact = runs[EXACT]()
    for name, run in runs.items():
        _check(f"{case}: {name}", run(), exact, entrants.get(name, 0.0))
    del exact
    _, tokens, heads, dim = layer.dout.shape
    flops = sum(Case(case, 1, tokens, (heads, heads), (dim,)).flops.values())
    for name, seconds in race(runs, rounds, 0.3).items():
        yield Figure(case, name, "TFLOP/s of both passes, as if exact", flops / seconds / 1e12)


def ring_times(
    case: str, layer: Layer, entrants: dict[str, float], rounds: int, size: int
) -> Iterator[Figure]:
    """The time of one device, and that of the slowest rank of a ring, which takes each in turn."""
    tokens, device = layer.dout.shape[1], layer.dout.device
    partition = partition_tokens(tokens, size)
    for name, tolerance in (entrants | {EXACT: 0.0}).items():
        sent: dict[Hashable, Tensor] = {}
        comms = [ReplayCommunicator(size, rank, sent) for rank in range(size)]
        layouts = [Layout(RingGroup(comm, device), partition) for comm in comms]
        shards = [Layer([*map(x.shard, layer.inputs)], x.shard(layer.dout), layer.scale) for x in layouts]
        ranks = [shard.both_passes(tolerance, layout=x) for shard, x in zip(shards, layouts, strict=True)]
        whole = layer.both_passes(tolerance)
        # The keys arrive in the first round, and with sampling, the norms and the histograms in two more.
        for run in ranks * (3 if tolerance else 1):
            run()
        for comm in comms:
            comm.is_sending = False
        expected: Any = whole()
        found: Any = ranks[-1]()
        _check(f"{case}: {name}", found[:2], [layouts[-1].shard(x) for x in expected[:2]], 4 * tolerance)
        del expected, found
        seconds = race({"whole": whole} | {str(rank): run for rank, run in enumerate(ranks)}, rounds, 0.3)
        yield Figure(case, name, "calls/s of one device", 1 / seconds.pop("whole"))
        yield Figure(case, name, f"calls/s of the slowest of {size} ranks", 1 / max(seconds.values()))
        yield Figure(case, name, f"calls/s of the fastest of {size} ranks", 1 / min(seconds.values()))


def _check(who: str, results: Any, exact: Any, tolerance: float) -> None:
    error = max(map(_error, results, exact))
    if not error <= 0.02 + 2 * tolerance:
        raise FloatingPointError(f"{who} is off by {error:.1%}, so it was not timed.")


def _error(x: Tensor, exact: Tensor) -> float:
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    return float(norm(x - exact) / norm(exact))
