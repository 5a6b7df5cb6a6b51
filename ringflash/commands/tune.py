"""`ringflash tune`: the best tiles on this GPU, for the portable and the decoding kernels."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from triton.runtime.errors import OutOfResources

from ringflash.commands.bench import baselines, decode, kernels
from ringflash.commands.bench.cases import Case
from ringflash.commands.bench.report import Figure, ReportOptions, report
from ringflash.commands.bench.timing import Run, Seconds, default_device, race
from ringflash.kernels import BACKENDS, refusal, tuning
from ringflash.kernels.common.target import interpreting
from ringflash.kernels.decode import portable as decoding
from ringflash.kernels.portable import tiles as portable
from ringflash.ops.attention import attention

LEAST_GAIN = 1.5  # over unfused attention, below which a shape is flagged

_FINALISTS = 4
_MARGIN = 1.02  # by which another choice must beat the built-in one
_MOST_SUMS = 200  # fp32 accumulators in a thread. Tiles that need more would spill registers.


@dataclass(frozen=True)
class Options(ReportOptions):
    cases: tuple[str, ...] = ("8K,heads=16:4,dim=64", "8K,heads=16:4")
    """Training shapes, as for `bench kernels`, or "none". If two share a head size, the last decides."""
    shapes: tuple[str, ...] = ("4x16384x32x8x128",)
    """Decoding shapes, as for `bench decode`, or "none"."""
    sizes: tuple[int, ...] = (32, 64, 128)
    """The tile sizes to try."""
    warps: tuple[int, ...] = (4, 8)
    """The numbers of warps to try."""
    stages: tuple[int, ...] = (2, 3, 4)
    """The pipeline depths to try."""
    seconds: Seconds = 0.03
    """How long each candidate runs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        choices = {"sizes": tuning.SIZES[:-1], "warps": tuning.WARPS, "stages": tuning.STAGES}
        for name, allowed in choices.items():
            if not set(getattr(self, name)) <= set(allowed):
                raise ValueError(f"--{name} takes any of {allowed}, not {getattr(self, name)}.")
        for case in self.training():
            if chosen := case.switches & {"fp8", *BACKENDS}:
                raise ValueError(
                    f"tune tries every back end, so the case {case.text!r} cannot have {min(chosen)}."
                )
        self.decoding()

    def training(self) -> list[Case]:
        return [Case.parse(text) for text in self.cases if text != "none"]

    def decoding(self) -> list[decode.Shape]:
        return [decode.Shape.parse(text) for text in self.shapes if text != "none"]


def main(options: Options) -> None:
    if not (torch.cuda.is_available() or interpreting()):
        raise ValueError("There is no GPU to tune for.")
    report("Tuning", _figures(options), options)
    print(f"The choices are in {tuning.path(default_device())}.", file=sys.stderr)


def _figures(options: Options) -> Iterator[Figure]:
    for case in options.training():
        _tune_training(case, options)
        yield from _choose_backend(case, options)
    for shape in options.decoding():
        _tune_decoding(shape, options)
        yield from decode.figures(shape, default_device(), options.seconds)


def _tune_training(case: Case, options: Options) -> None:
    attend = _attention(case, "portable")
    *inputs, dout = (x.requires_grad_() for x in case.inputs(default_device()))
    check = kernels.Check(case, inputs, dout.detach())
    check.passes(kernels.OURS, attend)

    def prepare(kernel: str) -> Run:
        check.passes(kernels.OURS, attend)
        return partial(attend, *inputs) if kernel == "forward" else kernels.backward(attend, inputs, dout)

    for kernel, sums in portable.ACCUMULATORS.items():
        grid = product(options.sizes, options.sizes, options.warps, options.stages)
        candidates = [
            tiles
            for tiles in map(portable.Tiles._make, grid)
            if tiles.resident * sums * (max(case.dims) + tiles.streamed)
            <= _MOST_SUMS * 32 * tiles.warps + 8192 * sums
            and tiles == portable.fitting(kernel, tiles, *inputs[::2])
        ]
        key, built_in = portable.key_of(kernel, *inputs[::2]), portable.built_in(kernel, *inputs[::2])
        _search(key, [built_in, *candidates], partial(_run_small, case), partial(prepare, kernel), options)


def _tune_decoding(shape: decode.Shape, options: Options) -> None:
    q, layers = decode.inputs(shape, default_device())
    exact, entrant = decode.exact_output(q, layers[0]), decode.entrants(shape, default_device())["ringflash"]
    entrant = entrant._replace(attend=partial(entrant.attend, backend="portable"))

    def prepare() -> Run:
        decode.checked_error("ringflash", entrant, q, layers[0], exact)
        return decode.layer_loop(entrant.attend, q, layers)

    grid = product(options.sizes, options.warps, options.stages, (1, 2, 4) if q.is_cuda else (1,))
    key, built_in = decoding.key_of(q, *layers[0][:2]), decoding.built_in(q, *layers[0][:2])
    _search(key, [built_in, *grid], partial(_decode_small, shape), prepare, options)


def _search(key: str, candidates: list[Any], warm: Run, prepare: Callable[[], Run], options: Options) -> None:
    """Store the fastest of the candidates, of which the first is the built-in one.

    `prepare` checks the result, and returns what is to be timed.
    """
    candidates = list(dict.fromkeys(candidates))
    _compile_all(key, candidates, warm)
    runs: dict[Any, Run] = {}
    seconds = {}
    for tiles in track(candidates, f"Timing {key}", console=Console(stderr=True), transient=True):
        try:
            with tuning.trying({key: tiles}), suppress(OutOfResources):
                runs[tiles] = partial(_with, {key: tiles}, prepare())
                seconds[tiles] = race({key: runs[tiles]}, 1, options.seconds)[key]
        except FloatingPointError as error:
            print(f"{key}: left out {tuple(tiles)}. {error}", file=sys.stderr)
        finalists = sorted(seconds, key=seconds.__getitem__)[:_FINALISTS] + candidates[:1]
        runs = {tiles: runs[tiles] for tiles in finalists if tiles in runs}
    if not runs:
        raise FloatingPointError(f"No tiles give a right result for {key}.")
    tuning.store({key: tuple(_winner(race(runs, seconds=options.seconds), candidates[0]))}, default_device())


def _winner(seconds: Mapping[Any, float], built_in: Any) -> Any:
    return min(seconds, key=lambda choice: seconds[choice] / (_MARGIN if choice == built_in else 1))


def _choose_backend(case: Case, options: Options) -> Iterator[Figure]:
    q, _, v, _ = case.inputs(default_device())
    entrants = {name: _attention(case, name) for name in BACKENDS if refusal(name, q, v) is None}
    unfused = baselines.baseline("unfused", case, default_device())
    peers = {"unfused": unfused} if unfused else {}
    figures = list(kernels.figures(case, entrants | peers, default_device(), 3, options.seconds))
    rates = {figure.entrant: figure.value for figure in figures if figure.metric == kernels.BOTH}
    fused = next(iter(entrants))
    best = _winner({name: 1 / rates[name] for name in entrants}, fused)
    tuning.store({tuning.backend_key(q, v): best}, default_device())
    yield from figures
    if best != fused:
        print(f"{case.text}: {best} is faster than {fused}, and will run this shape.", file=sys.stderr)
    if "unfused" in rates:
        yield from (
            Figure(case.text, name, "gain over unfused", rates[name] / rates["unfused"]) for name in entrants
        )
        gain = rates[fused] / rates["unfused"]
        if gain < LEAST_GAIN:
            speed = f"{gain:.2g} times as fast as unfused attention"
            print(f"{case.text}: {fused} is only {speed}.", file=sys.stderr)


def _attention(case: Case, backend: str) -> baselines.Attend:
    return partial(attention, **case.options(default_device()), backend=backend)


def _compile_all(key: str, candidates: list[Any], warm: Run) -> None:
    """Fill Triton's cache from several processes. Whatever fails here fails again when it is timed."""
    if not interpreting():
        workers, context = min(os.cpu_count() or 1, 12), multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(workers, context) as pool:
            for tiles in candidates:
                pool.submit(_with, {key: tiles}, warm)


def _with(choices: Mapping[str, tuning.Setting], run: Run) -> None:
    with tuning.trying(choices):
        run()


def _run_small(case: Case) -> None:
    case = replace(case, tokens=256)
    *inputs, dout = (x.requires_grad_() for x in case.inputs(default_device()))
    _attention(case, "portable")(*inputs).backward(dout)


def _decode_small(shape: decode.Shape) -> None:
    shape = shape._replace(batch=1, tokens=min(shape.tokens, 1024))
    q, layers = decode.inputs(shape, default_device(), layers=1)
    decode.entrants(shape, default_device())["ringflash"].attend(q, layers[0])
