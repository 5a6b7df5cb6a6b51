"""Move what a layer keeps for backward to pinned host memory and back, while others compute."""

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


class Parked:
    """A tensor with a copy on the host, and at times on its device.

    Device memory is allocated on the compute stream, and freed only once that stream has been told
    to wait for the copy. So the host never waits, and memory is reused in a fixed order.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._device = tensor.device
        self._streams = torch.get_device_module(tensor.device)
        self._compute = self._streams.current_stream(tensor.device)
        self._copied: Any = None
        self._resident: Tensor | None = tensor.detach()
        self._host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        self._copy(self._host, self._resident)

    def release(self) -> None:
        """Give up the device's copy."""
        self._wait()
        self._resident = None

    def prefetch(self) -> None:
        """Start bringing the tensor back."""
        if self._resident is None:
            self._resident = torch.empty_like(self._host, device=self._device)
            self._copy(self._resident, self._host)

    def take(self) -> Tensor:
        """The tensor on its device, which from now on only the caller holds."""
        self.prefetch()
        tensor = self._resident
        assert tensor is not None
        self.release()
        return tensor

    def _copy(self, target: Tensor, source: Tensor) -> None:
        stream = _copy_stream(self._device)
        stream.wait_stream(self._compute)
        with self._streams.stream(stream):
            target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()

    def _wait(self) -> None:
        if self._copied is not None:
            self._compute.wait_event(self._copied)
            self._copied = None

    __del__ = _wait


class Shelf:
    """What one call of one layer has parked. It knows the call before it, which is needed next."""

    def __init__(self, previous: "Shelf | None") -> None:
        self._previous = weakref.ref(previous) if previous else lambda: None
        self._parked: weakref.WeakSet[Parked] = weakref.WeakSet()

    def park(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start moving a tensor to the host. The result brings it back."""
        parked = Parked(tensor)
        self._parked.add(parked)
        return partial(self._take, parked)

    def release_previous(self) -> None:
        """Call once the layer is launched: the one before has had that long to leave."""
        if previous := self._previous():
            for parked in previous._parked:
                parked.release()

    def _take(self, parked: Parked) -> Tensor:
        """Return a tensor, and fetch the previous layer's while this one runs backward."""
        tensor = parked.take()
        if previous := self._previous():
            for other in previous._parked:
                other.prefetch()
        return tensor
