"""The element-wise part of attention in Triton: scale, softcap, ALiBi, dropout and their gradients.

These functions work on tiles of any shape, transposed or not. Token indices must broadcast against the tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ringflash.kernels import contract
from ringflash.kernels.common import dropout
from ringflash.kernels.contract import AttentionParams, Keys, Queries

LOG2_E = tl.constexpr(contract.LOG2_E)
LOWEST = tl.constexpr(contract.LOWEST)


class ScoreMod(NamedTuple):
    """`AttentionParams` as a kernel argument. The code for a field that is None is compiled out."""

    factor: Any  # A weight is exp2(factor * logit - m). It is positive, so it commutes with the maximum.
    prescale: Any  # Multiplies q . k first, under a softcap or a scale that is not safely positive.
    softcap: Any
    slopes: Any
    query_positions: Any
    key_positions: Any
    query_codes: Any
    key_codes: Any
    threshold: Any

    @staticmethod
    def of(params: AttentionParams, queries: Queries, keys: Keys) -> "ScoreMod":
        if params.softcap is not None:
            factor, prescale = params.softcap, params.scale / params.softcap
        elif params.scale < 1e-9:
            factor, prescale = 1.0, params.scale
        else:
            factor, prescale = params.scale, None
        return ScoreMod(
            factor * contract.LOG2_E,
            prescale,
            params.softcap,
            params.slopes,
            queries.positions,
            keys.positions,
            queries.codes,
            keys.codes,
            dropout.threshold(params.dropout) if params.dropout else None,
        )


class TokenInfo(NamedTuple):
    """The positions (for ALiBi) and the dropout codes of some queries or keys."""

    position: tl.tensor
    code: tl.tensor


@triton.jit
def query_info(mod: ScoreMod, rows: tl.tensor, stats_row: tl.tensor) -> TokenInfo:
    """`stats_row` is the offset of this batch row and head in a (batch, heads, padded queries) tensor."""
    position, code = 0.0, 0
    if mod.slopes is not None:
        position = tl.load(mod.query_positions + rows)
    if mod.threshold is not None:
        code = tl.load(mod.query_codes + stats_row + rows)
    return TokenInfo(position, code)


@triton.jit
def key_info(mod: ScoreMod, keys: tl.tensor) -> TokenInfo:
    position, code = 0.0, 0
    if mod.slopes is not None:
        position = tl.load(mod.key_positions + keys)
    if mod.threshold is not None:
        code = tl.load(mod.key_codes + keys)
    return TokenInfo(position, code)


@triton.jit
def slope_of(mod: ScoreMod, batch_head: tl.tensor) -> tl.tensor:
    """ALiBi's slope, in units of logits."""
    slope = 0.0
    if mod.slopes is not None:
        slope = tl.load(mod.slopes + batch_head) * (LOG2_E / mod.factor)
    return slope


@triton.jit
def logits(
    s: tl.tensor,
    mod: ScoreMod,
    slope: tl.tensor,
    query: TokenInfo,
    key: TokenInfo,
    HARDWARE_TANH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The logits for the raw scores `s` = q . k, and the softcap's derivative at them."""
    cap_slope = 1.0
    if mod.prescale is not None:
        s *= mod.prescale
    if mod.softcap is not None:
        s = _tanh(s, HARDWARE_TANH)
        cap_slope = 1.0 - s * s
    if mod.slopes is not None:
        s = tl.fma(tl.abs(query.position - key.position), -slope, s)
    return s, cap_slope


@triton.jit
def weights(x: tl.tensor, mod: ScoreMod, m: tl.tensor) -> tl.tensor:
    return tl.exp2(x * mod.factor - m)


@triton.jit
def dropped(x: tl.tensor, mod: ScoreMod, query: TokenInfo, key: TokenInfo) -> tl.tensor:
    """`x`, with the dropped elements set to zero."""
    if mod.threshold is not None:
        x = tl.where(query.code * key.code >= mod.threshold, x, 0.0)
    return x


@triton.jit
def score_gradient(
    p: tl.tensor,
    dp: tl.tensor,
    delta: tl.tensor,
    cap_slope: tl.tensor,
    mod: ScoreMod,
    query: TokenInfo,
    key: TokenInfo,
) -> tl.tensor:
    """dS, the gradient of the scaled scores, from the weights P and dP = dO . v."""
    return p * cap_slope * (dropped(dp, mod, query, key) - delta)


@triton.jit
def finalize(m: tl.tensor, l: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The LSE in base e, with the sink added, and the factor that normalises the output accumulator."""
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
        x2 = x * x  # Near 0 that difference loses its digits, so a Taylor series is used there.
        y = tl.where(x2 < 0.04, x + x * x2 * (-1 / 3 + x2 * (2 / 15 - x2 * (17 / 315))), far)
    return y
