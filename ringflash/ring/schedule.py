"""The ring's two loops. In each step, one block is computed while the next ones travel."""

from typing import NamedTuple

from torch import Tensor

from ringflash.kernels.contract import AttentionParams, Backend, Result
from ringflash.kernels.passes import Backward, Forward, pack
from ringflash.ring.courier import Homebound, Line, Outbound
from ringflash.ring.route import Route
from ringflash.timing import timed


class Upstream(NamedTuple):
    """What a forward pass gave, and the gradients of that."""

    result: Result
    dout: Tensor
    dlse: Tensor | None


class Grads(NamedTuple):
    """`dk` and `dv` may still be fp32."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dsinks: Tensor | None


class Schedule(NamedTuple):
    route: Route
    line: Line

    def forward(self, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, backend: Backend) -> Result:
        """Fold every rank's keys into the result."""
        route, keys = self.route, Outbound(self.route, pack(k, v, params))
        forward = Forward(backend, q, v.shape[3], params, route.steps[0].positions, route.early)
        for n, step in enumerate(route.steps):
            purpose = f"finish step {n} of the forward pass"
            with self.line.overlapping(purpose, keys.mail(n + 1)), timed("ringflash.ring.kernel"):
                block_k, block_v = keys.block(n)
                forward.fold(block_k, block_v, step.masks, step.positions, last=n == route.last_block)
        return forward.result()

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, upstream: Upstream, params: AttentionParams, backend: Backend
    ) -> Grads:
        """Visit the same blocks, and send each one's gradients straight home."""
        route, keys, home = (
            self.route,
            Outbound(self.route, pack(k, v, params)),
            Homebound(self.route, (k, v)),
        )
        backward = Backward(backend, q, *upstream, params, route.steps[0].positions)
        for n, step in enumerate(route.backward_steps):
            purpose = f"finish step {n} of the backward pass"
            with (
                self.line.overlapping(purpose, keys.mail(n + 1), home.mail(n - 1)),
                timed("ringflash.ring.kernel"),
            ):
                block_k, block_v = keys.block(n)
                backward.add(block_k, block_v, step.masks, step.positions, *home.sums(n))
            home.collect(n - 1)
        (dq, dsinks), (dk, dv) = backward.result(), home.totals
        return Grads(dq, dk, dv, dsinks)
