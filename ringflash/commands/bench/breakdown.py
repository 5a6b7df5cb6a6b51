"""Where a step's time goes, from torch's profiler. It counts a GPU's kernels, or a CPU's operations."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.profiler import ProfilerActivity, profile

from ringflash.base import timing
from ringflash.commands.bench.timing import default_device

REST = "the rest"
# A kind is told by the names of a kernel and of the operation that launched it. The first match counts.
_KINDS = [
    (REST, r"triton_(poi|red|per)_"),  # torch.compile names its glue after the operations beside it.
    ("attention", r"attentionfunction|flash_?att|flash::|scaled_dot_product|cudnn_attention|flex_?attention"),
    ("recurrences", r"\bchunk\w+function|causal_?conv1d"),
    ("matmuls", r"aten::\w*mm_?\b|gemm|fused_(up|down)_proj|moe_bwd"),  # The last are Liger's experts.
    ("the optimizer", r"aten::linalg_vector_norm"),  # for the gradient's norm
]
# The profiler's notes, such as "Command Buffer Full", get the kernels of an operation with the same number.
_OVERHEAD = r"[A-Z][a-z]+( [A-Z][a-z]+)+|cu(da)?[A-Z]\w+"
_RANGES = {timing.FORWARD: "attention", timing.BACKWARD: "attention", "Optimizer.step": "the optimizer"}
KINDS = ("matmuls", "attention", "recurrences", "the optimizer", REST)


class Breakdown(NamedTuple):
    kinds: Counter[str]  # microseconds
    rest: Counter[str]  # the same, by operation and kernel


@contextmanager
def profiling(**options: Any) -> Iterator[Any]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log each start and stop.
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
    with profile(activities=activities[: 2 if default_device().type == "cuda" else 1], **options) as profiler:
        yield profiler


def breakdown(run: Callable[[], object]) -> Breakdown:
    with profiling() as profiler:
        run()
    found, on_gpu = Breakdown(Counter(), Counter()), default_device().type == "cuda"
    for event in (x for x in profiler.events() if not re.fullmatch(_OVERHEAD, x.name)):
        kernels = [(x.name, x.duration) for x in event.kernels if x.name != event.name]
        for kernel, microseconds in kernels if on_gpu else [("", event.self_cpu_time_total)]:
            name = f"{event.name} {kernel}".strip()
            kind = _range_of(event) or next((kind for kind, x in _KINDS if re.search(x, name, re.I)), REST)
            found.kinds[kind] += microseconds
            if kind == REST:
                found.rest[name] += microseconds
    return found


def _range_of(event: Any) -> str | None:
    """The kind of the named range that an operation runs in, if any."""
    if event is None:
        return None
    return _RANGES.get(event.name.partition("#")[0]) or _range_of(event.cpu_parent)
