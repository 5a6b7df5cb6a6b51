"""A progress bar on a terminal, and plain lines in a log."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress
from rich.console import Console

from ringflash.monitor.metrics import Row
from ringflash.monitor.sinks import Sink

_SECONDS_BETWEEN_LINES = 5.0
_SHOWN = {
    "loss": "loss {:.4f}".format,
    "tokens_per_second": "{:,.0f} tokens/s".format,
    "tflops": "{:.3g} TFLOP/s".format,
    "mfu": "MFU {:.0%}".format,
    "peak_memory_bytes": lambda size: f"peak {size / 2**30:.1f} GiB",
    "first_token_seconds": "first token after {:.2f} s".format,
    "prefill_tokens_per_second": "prefill {:,.0f} tokens/s".format,
    "decode_tokens_per_second": "decode {:,.1f} tokens/s".format,
}


@contextmanager
def console(done: int, steps: int | None) -> Iterator[Sink]:
    screen = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with _bar(screen, done, steps) if screen.is_terminal else _lines(screen, steps) as sink:
        yield sink


@contextmanager
def _bar(screen: Console, done: int, steps: int | None) -> Iterator[Sink]:
    columns = (
        progress.MofNCompleteColumn(),
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
    )
    options: dict[str, Any] = {"speed_estimate_period": 3600, "redirect_stdout": False}
    with progress.Progress(*columns, console=screen, refresh_per_second=2, **options) as bar:
        task = bar.add_task("", total=steps, completed=done)
        yield lambda row: bar.update(task, completed=row.get("step"), description=_summary(row))


@contextmanager
def _lines(screen: Console, steps: int | None) -> Iterator[Sink]:
    last = -math.inf

    def write(row: Row) -> None:
        nonlocal last
        if "step" not in row:
            screen.print(_summary(row))
        elif row["step"] == steps or time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            screen.print(f"step {row['step']}{f'/{steps}' if steps else ''}  {_summary(row)}")
            last = time.monotonic()

    yield write


def _summary(row: Row) -> str:
    shown: dict[str, Any] = {name: show for name, show in _SHOWN.items() if name in row}
    return "  ".join(show(math.nan if row[name] is None else row[name]) for name, show in shown.items())
