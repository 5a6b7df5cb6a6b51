"""The gate of an MLP or of experts, as `Gating` describes it. Backward recomputes the activation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringflash.kernels.common.launcher import Launcher
from ringflash.kernels.gating import Gating
from ringflash.kernels.tokenwise.rows import load_rows

_ROWS, _COLUMNS = tl.constexpr(8), tl.constexpr(256)
# Whether `torch.clamp` gives no gradient to a number that equals its limit. In 16 bits, many do.
_STOPS_AT_LIMIT = tl.constexpr(torch.__version__ >= "2.14")


class ExpertRows(NamedTuple):
    """For rows that each belong to an expert: what comes before the gate, and what comes after."""

    weights: Tensor | None = None  # the router's, one for each row. They multiply the result.
    bias: Tensor | None = None  # (experts, both widths), contiguous. It is added first, and gets no gradient.
    experts: Tensor | None = None  # each row's, which chooses its bias


_DENSE = ExpertRows()


def gated(parts: Sequence[Tensor], gating: Gating, rows: ExpertRows = _DENSE) -> Tensor:
    """Compute `gating.formula(parts)`. Two parts have the same shape."""
    return _Gated.apply(gating, *rows, *(part.contiguous() for part in parts))


def gated_backward_(parts: Sequence[Tensor], gating: Gating, dout: Tensor) -> None:
    """Overwrite `parts` with their gradients, and `dout`, the result's gradient, with the result.

    All must be contiguous.
    """
    _run(parts, gating, _DENSE, dout, parts, in_place=True)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gating: Gating, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        rows, parts = ExpertRows(*tensors[:3]), tensors[3:]
        ctx.gating, out = gating, parts[0].new_empty(gating.gate_and_up(parts)[0].shape)
        _run(parts, gating, rows, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        weights, bias, experts, *parts = ctx.saved_tensors
        dparts, shares = [torch.empty_like(part) for part in parts], None
        if ctx.needs_input_grad[1]:  # Each tile of columns has its own share, so no run differs from another.
            shares = dout.new_empty(
                len(weights), triton.cdiv(dout.shape[-1], _COLUMNS.value), dtype=torch.float32
            )
        _run(parts, ctx.gating, ExpertRows(weights, bias, experts), dout.contiguous(), dparts, shares)
        return None, None if shares is None else shares.sum(1), None, None, *dparts


def _run(
    parts: Sequence[Tensor],
    gating: Gating,
    rows: ExpertRows,
    out: Tensor,
    dparts: Sequence[Tensor] | None = None,
    shares: Tensor | None = None,
    in_place: bool = False,
) -> None:
    def pair(tensors: Sequence[Tensor] | None) -> Sequence[Tensor | None]:
        return (None, None) if tensors is None else gating.gate_and_up(tensors)

    count, width = out.shape[:-1].numel(), out.shape[-1]
    with torch.cuda.device_of(out):
        _launch(
            triton.cdiv(count, _ROWS.value) * triton.cdiv(width, _COLUMNS.value),
            *pair(parts),
            *pair(dparts),
            *pair(None if rows.bias is None else [rows.bias]),
            out,
            rows.experts,
            rows.weights,
            shares,
            count,
            width,
            parts[0].shape[-1],
            gating.order == "interleaved",
            gating.gelu,
            gating.limit,
            gating.slope,
            gating.shift,
            in_place,
        )


@triton.jit(do_not_specialize=["count"])
def gate_kernel(
    Gate: tl.tensor,
    Up: tl.tensor,
    DGate: tl.tensor,
    DUp: tl.tensor,
    GateBias: tl.tensor,
    UpBias: tl.tensor,
    Out: tl.tensor,
    Experts: tl.tensor,
    Weights: tl.tensor,
    Shares: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    INTERLEAVED: tl.constexpr,
    GELU: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    SHIFT: tl.constexpr,
    IN_PLACE: tl.constexpr,
) -> None:
    """In backward, `Out` holds the result's gradient. `stride` is that of the first six tensors' rows."""
    tiles = tl.cdiv(width, _COLUMNS)
    tile = tl.program_id(0) % tiles
    rows = (tl.program_id(0) // tiles).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    columns = tile * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    exists = (rows < count) & (columns < width)
    inputs, is_input = columns, exists
    if INTERLEAVED:
        inputs = 2 * tile * _COLUMNS + tl.arange(0, 2 * _COLUMNS)[None, :]
        is_input = (rows < count) & (inputs < 2 * width)

    x, up = _load_pair(Gate, Up, stride, rows, inputs, is_input, INTERLEAVED)
    if GateBias is not None:
        experts = tl.load(Experts + rows, rows < count, 0)
        x_bias, up_bias = _load_pair(GateBias, UpBias, stride, experts, inputs, is_input, INTERLEAVED)
        x, up = x + x_bias, up + up_bias
    if LIMIT is not None:
        x_is_clamped = x >= LIMIT if _STOPS_AT_LIMIT else x > LIMIT
        up_is_clamped = tl.abs(up) >= LIMIT if _STOPS_AT_LIMIT else tl.abs(up) > LIMIT
        x, up = tl.where(x_is_clamped, LIMIT, x), tl.where(up_is_clamped, tl.where(up > 0, LIMIT, -LIMIT), up)
    up += SHIFT
    # Both activations are x * sigmoid(z).
    z, slope = SLOPE * x, SLOPE
    if GELU:
        z, slope = 1.5957691216 * x * (1 + 0.044715 * x * x), 1.5957691216 * (1 + 3 * 0.044715 * x * x)
    share = tl.sigmoid(z)
    out, weight = x * share * up, 1.0
    if Weights is not None:
        weight = tl.load(Weights + rows, rows < count, 0.0).to(tl.float32)

    if DGate is not None:
        dout = load_rows(Out, width, rows, columns, exists)
        if Shares is not None:
            tl.store(Shares + rows * tiles + tile, tl.sum(dout * out, 1)[:, None], rows < count)
        dout *= weight
        dgate, dup = dout * up * share * (1 + x * (1 - share) * slope), dout * x * share
        if LIMIT is not None:
            dgate, dup = tl.where(x_is_clamped, 0.0, dgate), tl.where(up_is_clamped, 0.0, dup)
        if IN_PLACE:
            tl.debug_barrier()  # One thread may store what another has loaded.
        if INTERLEAVED:
            tl.store(DGate + rows * stride + inputs, tl.interleave(dgate, dup), is_input)
        else:
            tl.store(DGate + rows * stride + inputs, dgate, is_input)
            tl.store(DUp + rows * stride + inputs, dup, is_input)
    if IN_PLACE or DGate is None:
        tl.store(Out + rows * width + columns, out * weight, exists)


@triton.jit
def _load_pair(
    Gate: tl.tensor,
    Up: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    exists: tl.tensor,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    gate = load_rows(Gate, stride, rows, columns, exists)
    if INTERLEAVED:
        gate, up = tl.split(tl.reshape(gate, [_ROWS, _COLUMNS, 2]))
    else:
        up = load_rows(Up, stride, rows, columns, exists)
    return gate, up


_launch = Launcher(gate_kernel, num_warps=4, enable_fp_fusion=True)
