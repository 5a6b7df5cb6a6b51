"""The forms of gate that stand between an MLP's or an expert's matmuls, in plain PyTorch."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor
from torch.nn.functional import gelu

Order = Literal["gate first", "up first", "interleaved"]


class Gating(NamedTuple):
    """activation(gate) * (up + shift), after `gate` is clamped from above and `up` from both sides.

    The activation is gate * sigmoid(slope * gate), which by default is SiLU, or the tanh form of GELU.
    """

    order: Order = "gate first"
    gelu: bool = False
    limit: float | None = None
    slope: float = 1.0
    shift: float = 0.0

    def gate_and_up(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """`parts` are the results of two projections, or of one that makes both."""
        if self.order == "interleaved":
            (both,) = parts
            return both[..., ::2], both[..., 1::2]
        return (parts if len(parts) == 2 else parts[0].chunk(2, -1))[:: -1 if self.order == "up first" else 1]

    def formula(self, parts: Sequence[Tensor]) -> Tensor:
        gate, up = self.gate_and_up(parts)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        activation = gelu(gate, approximate="tanh") if self.gelu else gate * (self.slope * gate).sigmoid()
        return activation * (up + self.shift)
