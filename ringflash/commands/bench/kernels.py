"""`ringflash bench kernels`: attention's two passes on one GPU, beside FlashAttention's and PyTorch's."""

import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from ringflash.base.checks import checked_tolerance
from ringflash.commands.bench import baselines
from ringflash.commands.bench.baselines import Attend
from ringflash.commands.bench.cases import Case
from ringflash.commands.bench.report import Figure, ReportOptions, report
from ringflash.commands.bench.timing import Run, Seconds, default_device, peak_bytes, race
from ringflash.commands.limits import Count
from ringflash.ops.attention import attention

Baseline = Literal["fa3", "fa4", "cudnn", "cudnn_flex", "flash", "efficient", "flex", "unfused", "none"]

CASES = ("4K", "32K", "128K", "32K,documents", "32K,window=4K")
OURS = "ringflash"
BOTH = "forward and backward TFLOP/s"

_UNUSUAL = ("precision", "deterministic", "sampled_backward")
_SAMPLED_ROWS = 16
_TOLERANCE, _FP8_TOLERANCE = 0.02, 0.15  # relative L2


@dataclass(frozen=True)
class Options(ReportOptions):
    cases: tuple[str, ...] = CASES
    """Each is TOKENS or BATCHxTOKENS, then after commas any of heads=32:8, dim=128, window=4K, full,
    documents[=SEED], median=2048 (of the documents' lengths), alibi, softcap, dropout, deterministic, fp8,
    sampled (for its cost: random inputs skip nothing), float16, float32 and a back end's name."""
    peers: tuple[Baseline, ...] = ("fa3", "fa4", "cudnn", "flash", "flex", "unfused")
    """What to compare with, wherever it is installed and can express the case."""
    rounds: Count = 5
    """How many times the entrants take turns."""
    seconds: Seconds = 0.1
    """The least length of a turn."""


def main(options: Options) -> None:
    device, cases = default_device(), [Case.parse(text) for text in options.cases]
    if device.type == "cpu" and options.cases == CASES:
        raise ValueError("There is no GPU. To time the CPU, give a small case: --cases 1K,heads=4:2")
    report("Attention", _all_figures(cases, options, device), options)


def _all_figures(cases: list[Case], options: Options, device: torch.device) -> Iterator[Figure]:
    for case in cases:
        peers = [name for name in options.peers if name != "none"]
        others = {baselines.NAMES[name]: baselines.baseline(name, case, device) for name in peers}
        entrants = ours(case, device) | {name: attend for name, attend in others.items() if attend}
        try:
            yield from figures(case, entrants, device, options.rounds, options.seconds)
        except torch.OutOfMemoryError:
            print(f"Left out {case.text}: it does not fit in this GPU's memory.", file=sys.stderr)


def ours(case: Case, device: torch.device) -> dict[str, Attend]:
    """The public call and, if the case asks for FP8, determinism or sampling, the same call without them."""
    options = case.options(device)
    usual = {name: value for name, value in options.items() if name not in _UNUSUAL}
    calls = {OURS: options} | ({f"{OURS}, usual": usual} if len(usual) < len(options) else {})
    return {name: partial(attention, **chosen) for name, chosen in calls.items()}


def figures(
    case: Case, entrants: Mapping[str, Attend], device: torch.device, rounds: int, seconds: float
) -> Iterator[Figure]:
    *inputs, dout = case.inputs(device)
    inputs = [x.requires_grad_() for x in inputs]
    check = Check(case, inputs, dout)
    entrants = {name: attend for name, attend in entrants.items() if check.passes(name, attend)}
    forward = race({name: partial(attend, *inputs) for name, attend in entrants.items()}, rounds, seconds)
    trainable = {name: attend for name, attend in entrants.items() if attend(*inputs).requires_grad}
    back = race({name: backward(attend, inputs, dout) for name, attend in trainable.items()}, rounds, seconds)
    for name, attend in entrants.items():
        yield from rates(case, name, forward[name], back.get(name))
        if device.type == "cuda" and name in trainable:
            yield Figure(case.text, name, "peak MiB", peak_bytes(partial(both, attend, inputs, dout)) / 2**20)


def rates(case: Case, name: str, forward_seconds: float, backward_seconds: float | None) -> Iterator[Figure]:
    flops = case.flops
    yield Figure(case.text, name, "forward TFLOP/s", flops["forward"] / forward_seconds / 1e12)
    if backward_seconds is None:
        return
    yield Figure(case.text, name, "backward TFLOP/s", flops["backward"] / backward_seconds / 1e12)
    yield Figure(case.text, name, BOTH, sum(flops.values()) / (forward_seconds + backward_seconds) / 1e12)


def backward(attend: Attend, inputs: Sequence[Tensor], dout: Tensor) -> Run:
    return partial(torch.autograd.grad, attend(*inputs), inputs, dout, retain_graph=True)


def both(attend: Attend, inputs: Sequence[Tensor], dout: Tensor) -> list[Tensor]:
    out = attend(*inputs)
    return [out.detach(), *(torch.autograd.grad(out, inputs, dout) if out.requires_grad else ())]


class Check:
    """Compares some rows' outputs, and all gradients of those outputs, with unfused attention in fp32."""

    def __init__(self, case: Case, inputs: Sequence[Tensor], dout: Tensor) -> None:
        self._case, self._inputs = case, inputs
        spread = torch.linspace(case.tokens // 64, case.tokens - 1, _SAMPLED_ROWS)
        self._rows = rows = spread.long().unique().to(dout.device)
        self._dout = torch.zeros_like(dout).index_copy_(1, rows, dout[:, rows])
        exact = [x.detach().float().requires_grad_() for x in (inputs[0][:, rows], *inputs[1:])]
        attend = partial(baselines.unfused, case, case.options(dout.device), rows)
        self._exact = both(attend, exact, dout[:, rows].float())

    def passes(self, name: str, attend: Attend) -> bool:
        """False for a baseline that has no kernel for the case. A wrong result raises."""
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                results = both(attend, self._inputs, self._dout)
        except (RuntimeError, AssertionError) as refusal:
            if name not in baselines.NAMES.values():
                raise
            reason = str(refusal).splitlines()[0][:200]
            print(f"{self._case.text}: left out {name}: {reason}", file=sys.stderr)
            return False
        in_fp8 = "fp8" in self._case.switches and (name == OURS or len(results) == 1)
        tolerance = _FP8_TOLERANCE if in_fp8 else _TOLERANCE
        if "sampled" in self._case.switches and name == OURS:
            tolerance += 2 * checked_tolerance(True)
        results[:2] = [x[:, self._rows] for x in results[:2]]
        for what, result, exact in zip(("out", "dq", "dk", "dv"), results, self._exact, strict=False):
            error = float((result - exact).norm() / exact.norm().clamp(min=1e-30))
            if "dropout" in self._case.switches:  # Each entrant drops other weights, so only sizes compare.
                error = abs(float(result.float().norm() / exact.norm()) - 1) / 10
            if not error <= tolerance:
                raise FloatingPointError(
                    f"{self._case.text}: {name}'s {what} is off by {error:.1%}, so it was not timed."
                )
        return True
