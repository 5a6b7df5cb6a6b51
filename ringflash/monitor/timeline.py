"""Times what this rank's device does, without synchronising with it.

Each timed range records a mark (a CUDA event) on the stream where it starts and ends. The time between
two marks belongs to the activity that the first one began, and is read once the device has passed both.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from ringflash.base import timing
from ringflash.distributed.diagnostics.stream_markers import StreamMarker
from ringflash.kernels.contract import Attention, Backend
from ringflash.kernels.local import is_capturing
from ringflash.ops.autograd import Call

_MOST_MARKS = 4096
_RANGES = (timing.FORWARD, timing.BACKWARD, timing.SAMPLE, timing.WAIT)


@dataclass(frozen=True, eq=False)
class Pass:
    """One forward or backward pass of attention."""

    backward: bool
    number: int  # among those of its direction in this step
    flops: int  # if it computes every tile
    model_flops: int  # of those, the ones that MFU counts
    kernels: tuple[str, torch.dtype]  # the back end and the dtype, which decide its speed


class Activity(NamedTuple):
    attention: Pass | None = None
    waiting: bool = False  # for another rank
    paused: bool = False  # left out of the step


@dataclass
class Totals:
    """One rank's times and counts for one step."""

    seconds: float = 0.0
    attention_seconds: float = 0.0
    wait_seconds: float = 0.0
    busy_seconds: float = 0.0  # up to the end of the last pass, without the waits
    pairs: int = 0  # of the forward passes, over all heads
    attention_flops: float = 0  # Like the next, it leaves out the tiles that were skipped.
    model_flops: float = 0  # for MFU: a backward pass counts two forward passes, and the one that it follows
    sampled_flops: float = 0  # of all tiles, in the backward passes that were allowed to skip some
    skipped_flops: float = 0


class _HostMark:
    """A mark for the CPU, which computes synchronously."""

    def __init__(self, activity: Activity) -> None:
        self.activity, self._time = activity, time.perf_counter()

    def is_passed(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def seconds_until(self, later: Self) -> float:
        return later._time - self._time


class _StreamMark:
    def __init__(self, activity: Activity, device: torch.device) -> None:
        self.activity, self._event = activity, torch.cuda.Event(enable_timing=True)
        self._event.record(torch.cuda.current_stream(device))
        self.is_passed = StreamMarker(device).is_passed
        self.wait = torch.cuda.current_stream(device).synchronize

    def seconds_until(self, later: Self) -> float:
        return self._event.elapsed_time(later._event) / 1000


class Timeline:
    def __init__(self, device: torch.device, layers: Sequence[int] = ()) -> None:
        """`layers` holds the layer of each attention call in a forward pass, if that is known."""
        self._device, self._layers = device, layers
        self._lock = threading.Lock()
        self._marks: deque[Any] = deque()
        self._mark(Activity())
        self._rates: dict[tuple[str, torch.dtype], float] = {}
        self._numbers: list[int]
        self._start_step()

    def range(self, name: str, subject: Any) -> timing.Range:
        """Time a range of attention or of waiting. Pass this method to `timing.listening`."""
        if name not in _RANGES or is_capturing(self._device):
            return nullcontext()
        if name == timing.SAMPLE:
            if self._latest.attention and not self._latest.paused:
                self._samples.append((self._latest.attention, subject))
            return nullcontext()
        if name == timing.WAIT:
            return self._doing(waiting=True)
        call, run, backend = subject
        return self._doing(attention=self._count(call, run, backend, backward=name == timing.BACKWARD))

    @contextmanager
    def paused(self) -> Iterator[None]:
        numbers, self._numbers = self._numbers, [0, 0]
        try:
            with self._doing(paused=True):
                yield
        finally:
            self._numbers = numbers

    def end_step(self) -> Totals:
        """Wait for the device, and return the totals since the last call."""
        self._mark(self._latest)
        self._marks[-1].wait()
        self._add_up()
        self._subtract_skipped_tiles()
        totals = self._totals
        self._rates |= {key: self._flops[key] / took for key, took in self._seconds.items() if took}
        self._start_step()
        return totals

    def now(self) -> Activity:
        """What the device is doing. Any thread may ask: no call goes to the driver."""
        with self._lock:
            marks = list(self._marks)
        return next((mark for mark in reversed(marks) if mark.is_passed()), marks[0]).activity

    def predicted_seconds(self, attention: Pass) -> float:
        """Predict a pass's time from its kernels' last rate or, at first, a rate that any device beats."""
        slowest = 1e12 if self._device.type == "cuda" else 1e9
        return attention.flops / (self._rates.get(attention.kernels) or slowest)

    def name_of(self, backward: bool, number: int) -> str:
        direction = "backward" if backward else "forward"
        if not self._layers:
            return f"the step's {direction} pass number {number}"
        layer = self._layers[(-1 - number if backward else number) % len(self._layers)]
        return f"layer {layer}'s {direction} pass"

    def last_pass(self) -> str:
        """The name of the forward pass that began last."""
        return self.name_of(False, self._numbers[0] - 1)

    def forget_last_pass(self) -> None:
        """Give the next forward pass the number of the last one, which it repeats."""
        self._numbers[0] -= 1

    def _start_step(self) -> None:
        self._totals = Totals()
        self._numbers = [0, 0]  # of the forward and the backward passes
        self._samples: list[tuple[Pass, torch.Tensor]] = []  # with the share of its tiles that each kept
        self._flops: dict[tuple[str, torch.dtype], float] = defaultdict(float)
        self._seconds: dict[tuple[str, torch.dtype], float] = {}

    def _count(self, call: Call, run: Attention, backend: Backend, backward: bool) -> Pass:
        pairs, dim, value_dim = run.pair_count(call.q), call.q.shape[3], call.v.shape[3]
        flops = 2 * pairs * (3 * dim + 2 * value_dim if backward else dim + value_dim)
        model_flops = 2 * pairs * (dim + value_dim) * (2 if backward else 1)
        attention = Pass(backward, self._numbers[backward], flops, model_flops, (backend.NAME, call.q.dtype))
        self._numbers[backward] += 1
        if not self._latest.paused:
            self._flops[attention.kernels] += flops
            self._totals.attention_flops += flops
            self._totals.pairs += 0 if backward else pairs
            self._totals.model_flops += 1.5 * model_flops if backward else 0
            self._totals.sampled_flops += flops if backward and call.tolerance else 0
        return attention

    def _subtract_skipped_tiles(self) -> None:
        shares = torch.stack([kept for _, kept in self._samples]).tolist() if self._samples else []
        for (attention, _), kept in zip(self._samples, shares, strict=True):
            skipped = (1 - kept) * attention.flops
            self._flops[attention.kernels] -= skipped
            self._totals.attention_flops -= skipped
            self._totals.skipped_flops += skipped
            self._totals.model_flops -= (1 - kept) * attention.model_flops

    def _add_up(self) -> None:
        while len(self._marks) > 1 and self._marks[1].is_passed():
            with self._lock:
                start = self._marks.popleft()
            self._add(start.activity, start.seconds_until(self._marks[0]))

    def _add(self, activity: Activity, seconds: float) -> None:
        if activity.paused:
            return
        totals = self._totals
        totals.seconds += seconds
        if activity.waiting:
            totals.wait_seconds += seconds
        if activity.attention:
            totals.attention_seconds += seconds
            totals.busy_seconds = totals.seconds - totals.wait_seconds
        if activity.attention and not activity.waiting:
            kernels = activity.attention.kernels
            self._seconds[kernels] = self._seconds.get(kernels, 0.0) + seconds

    @property
    def _latest(self) -> Activity:
        return self._marks[-1].activity

    @contextmanager
    def _doing(self, **changes: Any) -> Iterator[None]:
        before = self._latest
        self._mark(before._replace(**changes))
        try:
            yield
        finally:
            self._mark(before)

    def _mark(self, activity: Activity) -> None:
        if len(self._marks) > _MOST_MARKS:
            self._add_up()
        mark = _StreamMark(activity, self._device) if self._device.type == "cuda" else _HostMark(activity)
        with self._lock:
            self._marks.append(mark)
