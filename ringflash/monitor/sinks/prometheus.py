"""The newest metrics, for Prometheus to scrape."""

import logging
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ringflash.monitor.metrics import JOB_METRICS, RANK_METRICS, Row
from ringflash.monitor.sinks import Sink

log = logging.getLogger(__name__)


@contextmanager
def prometheus(address: int | str, run: str, model: str) -> Iterator[Sink]:
    """Serve at PORT on 127.0.0.1, or at HOST:PORT."""
    host, port = _split(address)
    latest, registry = _Latest(run, model), CollectorRegistry()
    registry.register(latest)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise OSError(
            f"cannot serve metrics at {host}, port {port}: {error.strerror}. Choose another address."
        ) from None
    log.info("Metrics: http://%s:%d/metrics", f"[{host}]" if ":" in host else host, server.server_port)
    try:
        yield latest.take
    finally:
        server.shutdown()
        server.server_close()


def _split(address: int | str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[?([^][]+)\]?:)?([0-9]{1,5})", str(address))
    if not match or int(match[2]) > 65535:
        raise ValueError(f"prometheus is {address!r}, and must be a port such as 9464, or HOST:PORT.")
    return match[1] or "127.0.0.1", int(match[2])


class _Latest(Collector):
    """Holds the newest metrics. A step only stores its row, and the server's thread formats it."""

    def __init__(self, run: str, model: str) -> None:
        labels = {"run": run, "model": model}  # A path may hold bytes that are not UTF-8.
        self._labels = {name: text.encode(errors="replace").decode() for name, text in labels.items()}
        self._row: Row = {}
        self._time = time.time()
        self._tokens = self._nonfinite = 0

    def take(self, row: Row) -> None:
        self._row, self._time = self._row | row, time.time()
        self._tokens += row.get("tokens", 0)
        self._nonfinite += row.get("nonfinite", 0)

    def collect(self) -> Iterator[Metric]:
        row = self._row
        yield self._one("last_report_timestamp_seconds", "When the last step ended.", self._time)
        yield self._one("trained_tokens", "Tokens since the start.", self._tokens, CounterMetricFamily)
        yield self._one("nonfinite_steps", "Bad steps since the start.", self._nonfinite, CounterMetricFamily)
        for name, value in row.items():
            if name != "ranks":
                meaning = JOB_METRICS.get(name, "A number that the loop reports.")
                yield self._one(name, meaning, math.nan if value is None else value)
        for name, values in row.get("ranks", {}).items():
            gauge = GaugeMetricFamily(
                f"ringflash_rank_{name}", RANK_METRICS[name], labels=[*self._labels, "rank"]
            )
            for rank, value in enumerate(values):
                gauge.add_metric([*self._labels.values(), str(rank)], value)
            yield gauge

    def _one(self, name: str, meaning: str, value: float, kind: type = GaugeMetricFamily) -> Metric:
        metric = kind(
            "ringflash_" + re.sub(r"\W", "_", name, flags=re.ASCII), meaning, labels=list(self._labels)
        )
        metric.add_metric(list(self._labels.values()), value)
        return metric
