"""Prefill and decode rates, from the moments at which tokens reach the host."""

import time
from collections.abc import Callable
from itertools import pairwise

from torch import Tensor


class Stopwatch:
    """A streamer for Transformers' `generate`: `put` the prompt, then each step's tokens, then `end`."""

    def __init__(self, report: Callable[[dict[str, float]], object]) -> None:
        self._report = report
        self._times: list[float] = []
        self._counts: list[int] = []

    def put(self, tokens: Tensor) -> None:
        self._counts.append(tokens.cpu().numel())  # The copy waits until they have been computed.
        self._times.append(time.perf_counter())

    def end(self) -> None:
        seconds = [later - earlier for earlier, later in pairwise(self._times)]
        counts, self._times, self._counts = self._counts, [], []
        if seconds:
            self._report(_prefill(counts, seconds[0]) | _decode(counts[2:], sorted(seconds[1:])))


def _prefill(counts: list[int], seconds: float) -> dict[str, float]:
    return {
        "prompt_tokens": counts[0],
        "new_tokens": sum(counts[1:]),
        "first_token_seconds": seconds,
        "prefill_tokens_per_second": counts[0] / seconds,
    }


def _decode(counts: list[int], seconds: list[float]) -> dict[str, float]:
    if not seconds:
        return {}
    return {
        "decode_tokens_per_second": sum(counts) / sum(seconds),
        "token_seconds_median": seconds[len(seconds) // 2],
        "token_seconds_p99": seconds[len(seconds) * 99 // 100],
    }
