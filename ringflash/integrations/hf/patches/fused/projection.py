"""A linear layer's matmuls, with or without a LoRA adapter."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Projection(NamedTuple):
    """It computes `rows @ (weight + b @ a).T`. All have one dtype, and `b` includes the adapter's scale.

    The adapter is never merged into the weight, which in 16 bits would round its small updates away.
    """

    weight: Tensor
    a: Tensor | None = None
    b: Tensor | None = None

    def forward(self, rows: Tensor, dropped: Tensor | None = None) -> Tensor:
        """The adapter reads `dropped`, if its dropout has made that of `rows`.

        Its product is written first. The large matmul then adds to it, which takes no pass of its own.
        """
        if self.a is None or self.b is None:
            return rows @ self.weight.T
        low = (rows if dropped is None else dropped) @ self.a.T
        return _add_product(None, low, self.b.T).addmm_(rows, self.weight.T)

    def input_gradient(self, dout: Tensor, dlow: Tensor | None, total: Tensor | None = None) -> Tensor:
        """Add the gradient of the rows to `total`, in place. `dlow` is from `low_gradient`."""
        if dlow is not None and self.a is not None:
            total = _add_product(total, dlow, self.a)
        return _add_product(total, dout, self.weight)

    def low_gradient(self, dout: Tensor) -> Tensor | None:
        """The gradient of `rows @ a.T`."""
        return None if self.b is None else dout @ self.b

    def weight_gradients(
        self, rows: Tensor, dout: Tensor, dlow: Tensor | None, needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients of `weight`, `a` and `b`, where they are `needed`."""
        dweight = dout.T @ rows if needed[0] else None
        if dlow is None or self.a is None:
            return [dweight, None, None]
        return [
            dweight,
            dlow.T @ rows if needed[1] else None,
            dout.T @ (rows @ self.a.T) if needed[2] else None,
        ]


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is None:  # A selective checkpoint may keep the result of `@`, so that must not be changed.
        return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0)
    return total.addmm_(left, right)
