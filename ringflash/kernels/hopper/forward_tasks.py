"""A forward program's tasks. A scheduler warp takes them from a counter, and lists them in shared memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ringflash.kernels.common.tile_ranges import TileRange, finishes, spans_of, tile_range_of
from ringflash.kernels.hopper.pipeline import Pipeline, mark_full, new_pipeline, wait_empty
from ringflash.kernels.hopper.schedule import MOST_TASKS, Schedule, task_of

_FIELDS, _STRIDE = gl.constexpr(9), gl.constexpr(12)  # A task starts at a multiple of 16 bytes.


class Launch(NamedTuple):
    """What all tasks of a launch share."""

    by_query: gl.tensor
    mask_rows: gl.tensor
    n_queries: gl.tensor
    n_keys: gl.tensor
    heads: gl.tensor
    group: gl.tensor
    has_state: gl.tensor
    shares: Any  # None unless backward will sample
    shares_stride: gl.tensor


class Queue(NamedTuple):
    """Where the tasks come from."""

    schedule: Schedule
    last_blocks: Any
    block: gl.tensor
    is_final: gl.tensor


class Task(NamedTuple):
    """128 queries of one head. A program's list ends with a task that has no tiles of keys."""

    batch: gl.tensor
    head: gl.tensor
    first: gl.tensor
    is_last: gl.tensor  # whether to store the result, and not the state
    kv_range: TileRange
    freezable: gl.tensor  # how many tiles remain once every query has seen an unmasked score


class Attempt(NamedTuple):
    """A second attempt repeats the tasks of the first, and goes on counting the pipelines' items."""

    number: gl.tensor
    first_task: gl.tensor
    first_tile: gl.tensor


@gluon.jit
def new_task_list() -> Pipeline:
    """Allocate the list of all tasks. Through its one stage, the producer asks for each just in time."""
    shape: gl.constexpr = [(MOST_TASKS + 1) * _STRIDE, 1]
    return new_pipeline(
        gl.allocate_shared_memory(gl.int32, shape, gl.SwizzledSharedLayout(1, 1, 1, [0])), 1, 1, 1
    )


@gluon.jit
def _field(tasks: Pipeline, nth: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    return gl.sum(
        tasks.slots.index(nth * _STRIDE + FIELD).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0
    )


@gluon.jit
def read_task(tasks: Pipeline, nth: gl.tensor) -> Task:
    kv_range = TileRange(
        _field(tasks, nth, 4), _field(tasks, nth, 5), _field(tasks, nth, 6), _field(tasks, nth, 7)
    )
    return Task(
        _field(tasks, nth, 0),
        _field(tasks, nth, 1),
        _field(tasks, nth, 2),
        _field(tasks, nth, 3),
        kv_range,
        _field(tasks, nth, 8),
    )


@gluon.jit
def schedule_tasks(
    call: Launch, queue: Queue, tasks: Pipeline, attempt: Attempt, BLOCK_N: gl.constexpr, ALIGN: gl.constexpr
) -> None:
    """The scheduler warp."""
    nth, more = 0, True
    while more:
        wait_empty(tasks, attempt.first_task + nth)
        if attempt.number == 0:
            fields = _take(call, queue, nth, BLOCK_N, ALIGN)
            for i in gl.static_range(_FIELDS):
                value = gl.full([1], fields[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
                tasks.slots.index(nth * _STRIDE + i).store(value)
        more = read_task(tasks, nth).kv_range.count > 0
        mark_full(tasks, attempt.first_task + nth)
        nth += 1


@gluon.jit
def _take(call: Launch, queue: Queue, nth: gl.tensor, BLOCK_N: gl.constexpr, ALIGN: gl.constexpr) -> gl.tuple:
    """Take the next task and return its fields. A task that sees no key gets one fully masked tile."""
    schedule = queue.schedule
    total, has_room = schedule.entries * schedule.all_heads, nth < schedule.tasks_per_program
    index = gl.atomic_add(schedule.counter, has_room.to(gl.int32), sem="relaxed")
    exists = (has_room & (index < total)).to(gl.int32)
    batch, head, first = task_of(index * exists, schedule, call.n_queries, call.heads)
    spans = spans_of(call.by_query, call.mask_rows, batch, call.n_queries)
    start, count, full_from, full_to = tile_range_of(spans, call.n_queries, first, 128, BLOCK_N, ALIGN)
    is_last = finishes(queue.last_blocks, queue.block, queue.is_final, first).to(gl.int32)
    freezable = gl.maximum(gl.load(spans + call.n_queries + first) - start - 1, 0) // BLOCK_N * exists
    return batch, head, first, is_last, start, gl.maximum(count, 1) * exists, full_from, full_to, freezable
