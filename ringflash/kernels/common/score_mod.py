"""From q . k to weights and back, element by element: shared by `hopper` and `portable`.

Nothing here knows a tile's shape or orientation. Callers pass token numbers that broadcast against it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ringflash.kernels import contract
from ringflash.kernels.common import dropout
from ringflash.kernels.contract import AttentionParams, Keys, Queries

LOG2_E = tl.constexpr(contract.LOG2_E)
LOWEST = tl.constexpr(contract.LOWEST)


class Shaping(NamedTuple):
    """`AttentionParams`, as a kernel's argument. What is None is compiled out."""

    factor: Any  # a weight is exp2(factor * logit - m); positive, so it commutes with the maximum
    inner: Any  # a first factor on q . k, where `factor` cannot hold the scale
    capped: Any
    slopes: Any
    query_positions: Any
    key_positions: Any
    query_codes: Any
    key_codes: Any
    threshold: Any

    @staticmethod
    def of(params: AttentionParams, queries: Queries, keys: Keys) -> "Shaping":
        if params.softcap is not None:
            factor, inner = params.softcap, params.scale / params.softcap
        elif params.scale < 1e-9:
            factor, inner = 1.0, params.scale
        else:
            factor, inner = params.scale, None
        return Shaping(
            factor * contract.LOG2_E,
            inner,
            params.softcap,
            params.slopes,
            queries.positions,
            keys.positions,
            queries.codes,
            keys.codes,
            dropout.threshold(params.dropout) if params.dropout else None,
        )


class Token(NamedTuple):
    """What ALiBi and dropout know about some queries or keys."""

    position: tl.tensor
    code: tl.tensor


@triton.jit
def query_tokens(shaping: Shaping, rows: tl.tensor, stats_row: tl.tensor) -> Token:
    """`stats_row` is where this batch row and head start among the padded queries of all."""
    position, code = 0.0, 0
    if shaping.slopes is not None:
        position = tl.load(shaping.query_positions + rows)
    if shaping.threshold is not None:
        code = tl.load(shaping.query_codes + stats_row + rows)
    return Token(position, code)


@triton.jit
def key_tokens(shaping: Shaping, keys: tl.tensor) -> Token:
    position, code = 0.0, 0
    if shaping.slopes is not None:
        position = tl.load(shaping.key_positions + keys)
    if shaping.threshold is not None:
        code = tl.load(shaping.key_codes + keys)
    return Token(position, code)


@triton.jit
def slope_of(shaping: Shaping, batch_head: tl.tensor) -> tl.tensor:
    """ALiBi's slope, in units of logits."""
    slope = 0.0
    if shaping.slopes is not None:
        slope = tl.load(shaping.slopes + batch_head) * (LOG2_E / shaping.factor)
    return slope


@triton.jit
def logits(
    s: tl.tensor, shaping: Shaping, slope: tl.tensor, query: Token, key: Token, HARDWARE_TANH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logits for the products `s`, and the softcap's derivative there."""
    cap_slope = 1.0
    if shaping.inner is not None:
        s *= shaping.inner
    if shaping.capped is not None:
        s = _tanh(s, HARDWARE_TANH)
        cap_slope = 1.0 - s * s
    if shaping.slopes is not None:
        s = tl.fma(tl.abs(query.position - key.position), -slope, s)
    return s, cap_slope


@triton.jit
def weights(x: tl.tensor, shaping: Shaping, m: tl.tensor) -> tl.tensor:
    return tl.exp2(x * shaping.factor - m)


@triton.jit
def dropped(x: tl.tensor, shaping: Shaping, query: Token, key: Token) -> tl.tensor:
    """`x` with zeros where dropout strikes."""
    if shaping.threshold is not None:
        x = tl.where(query.code * key.code >= shaping.threshold, x, 0.0)
    return x


@triton.jit
def score_gradient(
    p: tl.tensor,
    dp: tl.tensor,
    delta: tl.tensor,
    cap_slope: tl.tensor,
    shaping: Shaping,
    query: Token,
    key: Token,
) -> tl.tensor:
    """The gradient of the scaled products, from the weights `p` and dp = dout . v."""
    return p * cap_slope * (dropped(dp, shaping, query, key) - delta)


@triton.jit
def finished(m: tl.tensor, l: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The natural log-sum-exp, and the factor that turns the state's sum of values into the output."""
    share = 1.0
    if sinks is not None:
        sink = tl.load(sinks + head) * LOG2_E
        top = tl.maximum(m, sink)
        share = tl.exp2(m - top)
        m, l = top, l * share + tl.exp2(sink - top)
    empty = l == 0
    l = tl.where(empty, 1.0, l)
    return tl.where(empty, float("-inf"), (m + tl.log2(l)) / LOG2_E), share / l


@triton.jit
def _tanh(x: tl.tensor, HARDWARE: tl.constexpr) -> tl.tensor:
    if HARDWARE:  # one instruction, as precise as fp16
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        far = 1.0 - 2.0 / (tl.exp2(tl.minimum(x, 20.0) * (2 * LOG2_E)) + 1.0)
        x2 = x * x  # near 0 that difference cancels, and the series does not
        y = tl.where(x2 < 0.04, x + x * x2 * (-1 / 3 + x2 * (2 / 15 - x2 * (17 / 315))), far)
    return y
