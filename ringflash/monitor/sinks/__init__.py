"""Where rows of metrics go. Each sink is a context manager that gives a function taking a row."""

from collections.abc import Callable

from ringflash.monitor.metrics import Row

Sink = Callable[[Row], None]
