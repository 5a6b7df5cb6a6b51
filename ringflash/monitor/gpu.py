"""A device's memory, and a GPU's sensors."""

import logging
import math
import resource
import statistics
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ringflash.base.background import Poller

SAMPLE_SECONDS = 1.0

SENSORS: dict[str, Callable[[Any, Any], float]] = {
    "gpu_utilization": lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    "gpu_memory_traffic": lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).memory / 100,
    "gpu_power_watts": lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "gpu_temperature_celsius": lambda nvml, gpu: nvml.nvmlDeviceGetTemperature(gpu, 0),
}

log = logging.getLogger(__name__)


def peak_memory(device: torch.device) -> int:
    """The peak bytes of all tensors on a GPU. On CPU, the peak of the whole process."""
    if device.type == "cuda":
        return torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["peak"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def uuid_of(device: torch.device) -> str | None:
    """The GPU's UUID, which unlike its index does not depend on CUDA_VISIBLE_DEVICES."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


class Sensors:
    """Reads NVML in a thread, since one reading can take milliseconds."""

    def __init__(self, uuid: str | None, resources: ExitStack) -> None:
        self._samples: deque[list[float]] = deque(maxlen=3600)
        self._means = [math.nan] * len(SENSORS)
        if uuid is None:
            return
        try:
            import pynvml

            pynvml.nvmlInit()
            resources.callback(pynvml.nvmlShutdown)
            self._nvml, self._gpu = pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid)
        except Exception as error:  # NVML's errors cannot be named before it is imported.
            log.warning("The GPU's sensors cannot be read through nvidia-ml-py: %s", error)
            return
        self._sample()
        resources.callback(Poller(self._sample, SAMPLE_SECONDS).stop, seconds=5)

    def means(self) -> dict[str, float]:
        """Average the samples since the last call, or repeat it if there are none. NaN is no reading."""
        if samples := [self._samples.popleft() for _ in range(len(self._samples))]:
            self._means = [statistics.fmean(values) for values in zip(*samples, strict=True)]
        return dict(zip(SENSORS, self._means, strict=True))

    def _sample(self) -> None:
        self._samples.append([self._read(sensor) for sensor in SENSORS.values()])

    def _read(self, sensor: Callable[[Any, Any], float]) -> float:
        try:
            return sensor(self._nvml, self._gpu)
        except self._nvml.NVMLError:
            return math.nan
