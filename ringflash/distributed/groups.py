"""Which ranks of the job share this rank's sequence, and which hold other sequences."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ringflash.base.checks import whole_number
from ringflash.distributed import job
from ringflash.distributed.errors import name_ranks

_SAME_DATA = ("cp", "tp", "pp")  # Ranks that differ only in these dimensions read the same samples.
_OTHER_DATA = ("dp", "ddp", "fsdp", "replicate", "shard", "ep", "efsdp")  # also with a suffix: "dp_shard"


class Groups(NamedTuple):
    """The groups that this rank belongs to, as ranks of the job."""

    ring: tuple[int, ...]
    data: tuple[int, ...] | None  # one rank of each ring that reads its own samples; None if unknown

    @property
    def counting(self) -> tuple[int, ...]:
        """The ranks that average their numbers of targets. Rings that repeat samples change no average."""
        return self.data or tuple(range(job.size()))


def find_groups(
    size: int | None, group: dist.ProcessGroup | None, data_group: dist.ProcessGroup | None
) -> Groups:
    rank, world = job.rank(), job.size()
    size = None if size is None else whole_number("size", size, least=1)
    data = None if data_group is None else _ranks_of("data_group", data_group)
    if group is None:
        ring = _consecutive(rank, world, size or world // len(data or [rank]))
    else:
        ring = _ranks_of("group", group)
    if size not in (None, len(ring)):
        raise ValueError(f"size is {size}, but group has {len(ring)} ranks. Leave size out.")
    if data is None and (group is None or len(ring) == world):
        data = tuple(range(rank % len(ring), world, len(ring)))
    if shared := set(ring) & set(data or ()) - {rank}:
        raise ValueError(
            f"data_group and rank {rank}'s ring both hold {name_ranks(shared)}. "
            "A data group holds one rank of each ring."
        )
    return Groups(ring, data)


def as_mesh(mesh: DeviceMesh | Mapping[str, int], device: torch.device) -> DeviceMesh:
    """Check that the mesh holds the whole job under known names, and build it if only sizes are given."""
    if not isinstance(mesh, DeviceMesh | Mapping):
        raise TypeError(
            f"mesh must be a DeviceMesh, or a dict of its sizes by name, not {type(mesh).__name__}."
        )
    if isinstance(mesh, DeviceMesh):
        names, sizes = mesh.mesh_dim_names or (), tuple(mesh.shape)
    else:
        names, sizes = tuple(mesh), tuple(whole_number(f"mesh[{k!r}]", n, least=1) for k, n in mesh.items())
    if "cp" not in names:
        raise ValueError(f'The mesh needs a dimension named "cp", which is the ring, but has {list(names)}.')
    for name in names:
        if name not in _SAME_DATA and str(name).partition("_")[0] not in _OTHER_DATA:
            raise ValueError(
                f"Cannot tell whether ranks along the mesh's dimension {name!r} read the same data. "
                'Name it "tp" or "pp" if they do, and "dp" or "dp_..." if they do not.'
            )
    if math.prod(sizes) != job.size():
        raise ValueError(
            f"The mesh {dict(zip(names, sizes, strict=True))} has {math.prod(sizes)} rank(s), but the job "
            f"has {job.size()}. Pass a mesh of the whole job."
        )
    if isinstance(mesh, DeviceMesh):
        return mesh
    return init_device_mesh(device.type, sizes, mesh_dim_names=names)


def groups_on(mesh: DeviceMesh, size: int | None) -> Groups:
    names, place = mesh.mesh_dim_names or (), mesh.get_coordinate() or ()

    def along(dimensions: set[str]) -> tuple[int, ...]:
        index = tuple(slice(None) if name in dimensions else n for name, n in zip(names, place, strict=True))
        return tuple(mesh.mesh[index].flatten().tolist())

    ring, data = along({"cp"}), along(set(names) - set(_SAME_DATA))
    if size not in (None, len(ring)):
        raise ValueError(f'size is {size}, but the mesh\'s "cp" has {len(ring)} ranks. Leave size out.')
    return Groups(ring, data)


def _consecutive(rank: int, world: int, size: int) -> tuple[int, ...]:
    if size > 1 and not dist.is_initialized():
        raise ValueError(
            f"The ring's size is {size}, but this is a single process. "
            f"Start {size} ranks, with torchrun or a command's --ranks."
        )
    if world % size:
        raise ValueError(f"The job's {world} ranks cannot form rings of size {size}: it must divide {world}.")
    first = rank - rank % size
    return tuple(range(first, first + size))


def _ranks_of(name: str, group: object) -> tuple[int, ...]:
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(
            f"rank {dist.get_rank()} is not in the {name} that it passed. Pass each rank its own."
        )
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} must be a torch.distributed.ProcessGroup, not {type(group).__name__}.")
    return tuple(dist.get_process_group_ranks(group))
