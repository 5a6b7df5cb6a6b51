"""The forms of gate that the kernels compute, each with its formula in plain PyTorch."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor
from torch.nn.functional import gelu, rms_norm, silu

Order = Literal["gate first", "up first", "interleaved"]


class Gating(NamedTuple):
    """The step between an MLP's or an expert's matmuls: activation(gate) * (up + shift).

    The activation is gate * sigmoid(slope * gate), which by default is SiLU, or the tanh form of GELU.
    A `limit` first clamps `gate` from above, and `up` from both sides.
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


class GatedNorm(NamedTuple):
    """An RMSNorm over each `group` of columns. The gate's SiLU multiplies its result, or first its input."""

    group: int
    gate_is_first: bool = False
    sigmoid: bool = False  # in place of SiLU

    def formula(self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        gate = gate.sigmoid() if self.sigmoid else silu(gate)
        groups = (x * gate if self.gate_is_first else x).unflatten(-1, (-1, self.group))
        out = rms_norm(groups, [self.group], eps=epsilon).flatten(-2) * weight
        return out if self.gate_is_first else out * gate
