"""Which back end runs a call."""

from torch import Tensor

from ringflash.kernels import eager
from ringflash.kernels.contract import Backend

BACKENDS = ("eager",)


def choose_backend(q: Tensor, v: Tensor, name: str | None = None) -> Backend:
    """The back end called `name`, or the fastest that takes these inputs."""
    return eager
