"""A progress bar on a terminal, and plain lines in a log."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich import progress
from rich.console import Console
from rich.table import Column

from ringflash.monitor.metrics import Row
from ringflash.monitor.sinks import Sink

_SECONDS_BETWEEN_LINES = 5.0
_SHOWN = {
    "loss": "loss {:.4f}".format,
    "aux_loss": "aux_loss {:.3g}".format,
    "lr": "lr {:.3g}".format,
    "grad_norm": "grad_norm {:.3g}".format,
    "tokens_per_second": "{:,.0f} tokens/s".format,
    "tflops": "{:.3g} TFLOP/s".format,
    "mfu": "MFU {:.0%}".format,
    "tiles_kept": "{:.0%} of tiles".format,
    "peak_memory_bytes": lambda size: f"peak {size / 2**30:.1f} GiB",
    "first_token_seconds": "first token after {:.2f} s".format,
    "prefill_tokens_per_second": "prefill {:,.0f} tokens/s".format,
    "decode_tokens_per_second": "decode {:,.1f} tokens/s".format,
}


@contextmanager
def console(done: int, steps: int | None) -> Iterator[Sink]:
    screen = Console(stderr=True, markup=False, emoji=False, highlight=False)
    with _bar(screen, done, steps) if screen.is_terminal else _lines(screen, steps) as sink:
        yield sink


@contextmanager
def _bar(screen: Console, done: int, steps: int | None) -> Iterator[Sink]:
    columns = (
        progress.MofNCompleteColumn(table_column=Column(no_wrap=True)),
        progress.BarColumn(bar_width=10),
        progress.TextColumn("{task.description}", markup=False, table_column=Column(ratio=1)),  # It wraps.
    )
    options: dict[str, Any] = {"expand": True, "redirect_stdout": False}
    with progress.Progress(*columns, console=screen, refresh_per_second=2, **options) as bar:
        task, clock = bar.add_task("", total=steps, completed=done), _Clock(steps)
        yield lambda row: bar.update(task, completed=row.get("step"), description=clock.summary(row))


@contextmanager
def _lines(screen: Console, steps: int | None) -> Iterator[Sink]:
    last, clock = -math.inf, _Clock(steps)

    def write(row: Row) -> None:
        nonlocal last
        summary = clock.summary(row)
        if "step" not in row:
            screen.print(summary, soft_wrap=True)
        elif row["step"] == steps or time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            screen.print(f"step {row['step']}{f'/{steps}' if steps else ''}  {summary}", soft_wrap=True)
            last = time.monotonic()

    yield write


class _Clock:
    """Measures the pace from the end of the first step, which compiles. Evaluations and saves count."""

    def __init__(self, steps: int | None) -> None:
        self._steps = steps
        self._first: tuple[int, float] | None = None  # that step's number, and when it ended

    def summary(self, row: Row) -> str:
        """The row's metrics, and the time left if there are steps left."""
        if self._steps is None or row.get("step", self._steps) >= self._steps:
            return _summary(row)
        step, now = row["step"], time.monotonic()
        first, began = self._first = self._first or (step, now)
        pace = (now - began) / (step - first) if step > first else row["step_seconds"]
        return f"{_summary(row)}  {timedelta(seconds=round(pace * (self._steps - step)))} left"


def _summary(row: Row) -> str:
    shown: dict[str, Any] = {name: show for name, show in _SHOWN.items() if name in row}
    return "  ".join(show(math.nan if row[name] is None else row[name]) for name, show in shown.items())
