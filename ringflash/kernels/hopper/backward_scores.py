"""What the backward kernel's main loops share. Scores are transposed here: (keys, queries)."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ringflash.kernels.common import score_mod, tile_lists
from ringflash.kernels.common.score_mod import ScoreMod, TokenInfo
from ringflash.kernels.common.tile_ranges import TileRange, WorkTile, load_spans, padded, within
from ringflash.kernels.hopper.fragments import column_numbers, in_spans, row_numbers
from ringflash.kernels.hopper.pipeline import Pipeline, matrix, unhoistable_zero


class Program(NamedTuple):
    work: WorkTile
    q_range: TileRange
    spans: gl.tensor
    n_queries: gl.tensor
    n_keys: gl.tensor
    heads: gl.tensor
    kv_heads: gl.tensor
    heads_per_program: gl.tensor
    scale: gl.tensor
    is_reversed: Any  # whether it begins at its last queries
    joint_width: Any  # see `Gradients`
    turns: Any  # None unless deterministic
    own_list: Any  # None unless sampled; see `tile_lists`
    iterations: gl.tensor


class Operands(NamedTuple):
    """Tiles of q and of dout alternate in the slots of `queries`. LSE comes with q, and delta with dout."""

    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor  # the mbarrier for k and v
    queries: Pipeline
    stats: gl.shared_memory_descriptor
    dq: Any  # a `Pipeline` of dQ's staged halves, or one without slots that signals each iteration's turn


class Weights(NamedTuple):
    p: gl.tensor
    cap_slope: gl.tensor
    query: TokenInfo
    key: TokenInfo


@gluon.jit
def _place(prog: Program, n: gl.tensor) -> gl.tensor:
    if prog.own_list is None:
        place = prog.iterations - 1 - n if prog.is_reversed else n
    else:
        place = tile_lists.entry_of(prog.own_list, n)[0]
    return place


@gluon.jit
def head_and_row(prog: Program, n: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The query head and the first query of iteration n."""
    tile = (_place(prog, n).to(gl.uint32) // prog.heads_per_program.to(gl.uint32)).to(gl.int32)
    return prog.work.head + _place(prog, n) - tile * prog.heads_per_program, prog.q_range.start + tile * 64


@gluon.jit
def batch_head_of(prog: Program, head: gl.tensor) -> gl.tensor:
    return prog.work.batch * prog.heads + head


@gluon.jit
def resident(memory: gl.shared_memory_descriptor, n: gl.tensor) -> gl.shared_memory_descriptor:
    """The program's tile of K or V. Its address depends on n so that it is not hoisted from the loop."""
    return matrix(memory.index(unhoistable_zero(n)))


@gluon.jit
def weights_of(
    prog: Program,
    mod: ScoreMod,
    n: gl.tensor,
    s: "Any",
    lse: gl.shared_memory_descriptor,
    KEY: gl.constexpr,
    ROW: gl.constexpr,
    ROWS: gl.constexpr,
    LATER_MATMULS: gl.constexpr,
) -> Weights:
    """Await the scores `s` and compute P, for 64 keys from KEY on and ROWS queries from ROW on."""
    head, first = head_and_row(prog, n)
    first, rows, batch_head = gl.multiple_of(first + ROW, 32), column_numbers(ROWS), batch_head_of(prog, head)
    query = score_mod.query_info(mod, first + rows[None, :], batch_head * padded(prog.n_queries))
    keys = (prog.work.first + KEY + unhoistable_zero(n)) | row_numbers(ROWS)[:, None]
    key, slope = score_mod.key_info(mod, keys), score_mod.slope_of(mod, batch_head)
    m = lse.slice(ROW, ROWS).load(rows.type.layout)
    if prog.own_list is not None:
        m -= tile_lists.entry_of(prog.own_list, n)[1]
    x, cap_slope = score_mod.logits(warpgroup_mma_wait(LATER_MATMULS, deps=[s]), mod, slope, query, key, True)
    p = score_mod.weights(x, mod, m[None, :])
    heads = prog.heads_per_program
    if not within(_place(prog, n), prog.q_range.full_from * heads, prog.q_range.full_to * heads):
        lo, hi = load_spans(prog.spans, prog.n_keys, keys)
        p = gl.where(in_spans(lo - first, hi - first, ROWS), p, 0.0)
    return Weights(p, cap_slope, query, key)


@gluon.jit
def ds_of(
    mod: ScoreMod, w: Weights, dp: "Any", delta: gl.shared_memory_descriptor, ROW: gl.constexpr
) -> gl.tensor:
    """Await the matmul `dp` and compute dS."""
    sums = delta.slice(ROW, w.p.shape[1]).load(gl.SliceLayout(0, w.p.type.layout))
    return score_mod.score_gradient(
        w.p, warpgroup_mma_wait(0, deps=[dp]), sums[None, :], w.cap_slope, mod, w.query, w.key
    )


@gluon.jit
def half_of(x: gl.shared_memory_descriptor, WG: gl.constexpr) -> gl.shared_memory_descriptor:
    return x.slice(x.shape[1] // 2 * WG, x.shape[1] // 2, dim=1)
