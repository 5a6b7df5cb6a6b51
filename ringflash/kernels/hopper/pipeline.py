"""Moving tiles between warps that do different jobs."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ringflash.kernels.common.operands import aligned, tile_width
from ringflash.kernels.hopper.dialect import copy_to_shared, described

_FOUR_TO_FP8 = gl.constexpr(  # two instructions, where Triton's conversion takes three
    "{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1;"
    " cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; mov.b32 $0, {a, b}; }"
)


def width_of(x: Tensor) -> int:
    return tile_width(x.shape[3], 64)


def tiles_of(x: Tensor, rows: int, columns: int | None = None) -> TensorDescriptor:
    """`x` for the copy engine, which takes [batch, head, token, dim] and reads zeros past the ends."""
    base, shape, strides = aligned(x)
    return described(base, shape, strides, (1, 1, rows, columns or width_of(x)))


class Channel(NamedTuple):
    """Slots that numbered items take in turn. A slot is filled again once it is released."""

    slots: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    drained: gl.shared_memory_descriptor


@gluon.jit
def channel(
    slots: gl.shared_memory_descriptor, DEPTH: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr
) -> Channel:
    return Channel(slots, barriers(DEPTH, WRITERS), barriers(DEPTH, READERS))


@gluon.jit
def slots_for(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_type.shape, source.layout)  # noqa: RUF005


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    memory = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(memory.index(i), count=ARRIVALS)
    return memory


@gluon.jit
def place_in(ch: Channel, n: gl.tensor) -> gl.tensor:
    return (gl.to_tensor(n).to(gl.uint32) % ch.filled.shape[0]).to(gl.int32)


@gluon.jit
def _lap(ch: Channel, n: gl.tensor) -> gl.tensor:
    return (gl.to_tensor(n).to(gl.uint32) // ch.filled.shape[0] & 1).to(gl.int32)


@gluon.jit
def matrix(slot: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """A tile without the copy engine's two leading dimensions."""
    return slot.reshape([slot.shape[2], slot.shape[3]])


@gluon.jit
def tile(ch: Channel, n: gl.tensor) -> gl.shared_memory_descriptor:
    return matrix(ch.slots.index(place_in(ch, n)))


@gluon.jit
def expect(ch: Channel, n: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Wait for room for item n. Returns the barrier that its copies must signal."""
    wait_drained(ch, n)
    mbarrier.expect(ch.filled.index(place_in(ch, n)), BYTES)
    return ch.filled.index(place_in(ch, n))


@gluon.jit
def fetch(ch: Channel, n: gl.tensor, source: tma.tensor_descriptor, at: gl.tuple) -> None:
    """Have the copy engine load item n."""
    copy_to_shared(source, at, expect(ch, n, source.block_type.nbytes), ch.slots.index(place_in(ch, n)))


@gluon.jit
def wait_drained(ch: Channel, n: gl.tensor, exists: gl.tensor = True) -> None:
    mbarrier.wait(ch.drained.index(place_in(ch, n)), _lap(ch, n) ^ 1, pred=exists)


@gluon.jit
def wait_filled(ch: Channel, n: gl.tensor, exists: gl.tensor = True) -> None:
    mbarrier.wait(ch.filled.index(place_in(ch, n)), _lap(ch, n), pred=exists)


@gluon.jit
def publish(ch: Channel, n: gl.tensor, exists: gl.tensor = True) -> None:
    mbarrier.arrive(ch.filled.index(place_in(ch, n)), pred=exists)


@gluon.jit
def release(ch: Channel, n: gl.tensor, exists: gl.tensor = True) -> None:
    mbarrier.arrive(ch.drained.index(place_in(ch, n)), pred=exists)


@gluon.jit
def meet(barrier: gl.constexpr) -> None:
    """Wait until the other warpgroup has met or passed this named barrier. Triton uses 0 to 5."""
    asm: gl.constexpr = "bar.sync $1, 256; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(asm, "=r,r", [gl.to_tensor(barrier)], gl.int32, False, 1)


@gluon.jit
def pass_by(barrier: gl.constexpr) -> None:
    asm: gl.constexpr = "bar.arrive $1, 256; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(asm, "=r,r", [gl.to_tensor(barrier)], gl.int32, False, 1)


@gluon.constexpr_function
def mma_layout(columns: int, depth: int = 16) -> gl.NVMMADistributedLayout:
    """How a warpgroup holds a product of 64 rows. An instruction sums 16 terms, or in FP8 32."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, depth])


@gluon.jit
def row_numbers(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, 64, gl.SliceLayout(1, mma_layout(COLUMNS)))


@gluon.jit
def column_numbers(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COLUMNS, gl.SliceLayout(0, mma_layout(COLUMNS)))


@gluon.jit
def in_spans(lo: gl.tensor, hi: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """lo <= column < hi, as one bit for each of a thread's columns: two neighbours in every eight.

    Comparing each column would take twice the instructions, and a register for each column's number.
    """
    columns = column_numbers(COLUMNS)[None, :]
    bits = _bit_of(hi - (columns & 6), COLUMNS) - _bit_of(lo - (columns & 6), COLUMNS)
    return bits & _bit_of(columns & ~6, COLUMNS) != 0


@gluon.jit
def _bit_of(column: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    column = gl.minimum(gl.maximum(column, 0), COLUMNS)
    return (1 << (column // 8 * 2 + gl.minimum(column % 8, 2)).to(gl.int64)).to(gl.int32)


@gluon.jit
def add_rows(
    total: gl.tensor, x: gl.tensor, rows: gl.tensor, stride: gl.tensor, COLUMNS: gl.constexpr
) -> None:
    """Add `x` to the first `rows` rows and COLUMNS columns at `total`.

    Its other rows must be zero. They go to the last row, since a mask would cost a branch an element.
    """
    columns = column_numbers(x.shape[1])[None, :]
    total += gl.minimum(row_numbers(x.shape[1])[:, None], rows - 1).to(gl.int64) * stride
    gl.atomic_add(total + columns, x, None if x.shape[1] <= COLUMNS else columns < COLUMNS, sem="relaxed")


@gluon.jit
def zeros(COLUMNS: gl.constexpr, DEPTH: gl.constexpr = 16) -> gl.tensor:
    return gl.zeros([64, COLUMNS], gl.float32, mma_layout(COLUMNS, DEPTH))


@gluon.jit
def plain(x: gl.tensor) -> gl.tensor:
    """A product in the layout of 16-bit ones. No data moves."""
    return gl.convert_layout(x, mma_layout(x.shape[1]), assert_trivial=True)


@gluon.jit
def by_row(x: gl.tensor, product: gl.tensor) -> gl.tensor:
    """One value a row, to broadcast over `product`. No data moves."""
    return gl.convert_layout(x, gl.SliceLayout(1, product.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def left_operand(x: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    """`x`, rounded and ready for x @ right.

    In FP8 a thread must give four neighbouring columns, and holds two pairs that lie eight apart.
    They are taken as they are, and the rows of `right` are stored in the matching order.
    """
    if right.dtype == gl.float8e4nv:
        x = x.reshape([64, x.shape[1] // 16, 2, 4, 2]).permute([0, 1, 3, 2, 4]).reshape(x.shape)
        x = gl.convert_layout(
            x, gl.DotOperandLayout(0, mma_layout(right.shape[1], 32), 4), assert_trivial=True
        )
        return gl.inline_asm_elementwise(_FOUR_TO_FP8, "=r,r,r,r,r", [x], right.dtype, True, 4)
    else:
        return gl.convert_layout(x.to(right.dtype), gl.DotOperandLayout(0, mma_layout(right.shape[1]), 2))


@gluon.jit
def start_product(a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor) -> Any:
    total = zeros(b.shape[1], 256 // b.dtype.primitive_bitwidth)
    return warpgroup_mma(a, b, total, use_acc=False, is_async=True)
