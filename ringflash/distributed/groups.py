"""Which ranks of the job share this rank's sequence, and which hold other sequences."""

from typing import Any, NamedTuple

import torch.distributed as dist

from ringflash.checks import whole_number
from ringflash.distributed.errors import name_ranks


class Groups(NamedTuple):
    """The groups that this rank belongs to, as ranks of the job."""

    ring: tuple[int, ...]
    data: tuple[int, ...] | None  # the data-parallel group: one rank of each ring. None if unknown
    counting: tuple[int, ...]  # the ranks that count targets together: equally many of each ring


def find_groups(size: int | None, group: Any, data_group: Any) -> Groups:
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    size = None if size is None else whole_number("size", size, least=1)
    data = None if data_group is None else _ranks_of("data_group", data_group)
    if group is None:
        ring = _consecutive(rank, world, size or world // len(data or [rank]))
    elif size not in (None, len(ring := _ranks_of("group", group))):
        raise ValueError(f"size is {size}, but group has {len(ring)} ranks. Leave size out.")
    if data is None:
        data = _by_pattern(ring, rank, world)
        return Groups(ring, data, data if data and (group is None or len(data) == 1) else tuple(range(world)))
    if shared := set(ring) & set(data) - {rank}:
        raise ValueError(
            f"data_group and rank {rank}'s ring both hold {name_ranks(shared)}. "
            "A data group holds one rank of each ring."
        )
    return Groups(ring, data, data)


def _consecutive(rank: int, world: int, size: int) -> tuple[int, ...]:
    if size > 1 and not dist.is_initialized():
        raise ValueError(f"size is {size}, but this is a single process. Start {size} ranks with torchrun.")
    if world % size:
        raise ValueError(f"The job's {world} ranks cannot form rings of size {size}: it must divide {world}.")
    first = rank - rank % size
    return tuple(range(first, first + size))


def _ranks_of(name: str, group: Any) -> tuple[int, ...]:
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(
            f"rank {dist.get_rank()} is not in the {name} that it passed. Pass each rank its own."
        )
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} must be a torch.distributed.ProcessGroup, not {type(group).__name__}.")
    return tuple(dist.get_process_group_ranks(group))


def _by_pattern(ring: tuple[int, ...], rank: int, world: int) -> tuple[int, ...] | None:
    """The data-parallel group, if the ring is one dimension of a regular grid of all ranks."""
    first, stride = ring[0], ring[1] - ring[0] if len(ring) > 1 else 1
    span = stride * len(ring)
    if (
        stride < 0
        or world % span
        or first % span >= stride
        or ring != tuple(range(first, first + span, stride))
    ):
        return None
    return tuple(other + rank - first for other in range(world) if other % span < stride)
