"""A rank's peak memory, counted from the tensors that live at the fullest moments of a step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.base.model_shape import AttentionShape, ModelShape
from ringflash.commands.plan.engines import COSTS
from ringflash.commands.plan.job import NODE_CHANNELS, Job, Machines
from ringflash.ops.memory.footprint import Footprint, row_numbers
from ringflash.ring.plan import buffers

GIB = 1 << 30
PARTS = ("weights", "optimizer", "activations", "buffers")

_CHANNEL_BYTES = 12 << 20  # NCCL's buffers for one channel to one peer, in both directions


class Memory(NamedTuple):
    """In bytes, at the peak. The tensors have a value for each rank."""

    weights: float
    optimizer: Tensor  # with the gradients
    activations: Tensor
    buffers: Tensor  # gathered weights, and the ring's and NCCL's buffers
    ring_buffers: int  # the most that they take at any moment
    nccl: int
    pinned: Tensor  # on the host: a checkpoint that is being saved, and what is offloaded

    @property
    def on_gpu(self) -> Tensor:
        return self.weights + self.optimizer + self.activations + self.buffers

    @property
    def tensors(self) -> Tensor:
        """What `train` reports as peak_memory_bytes."""
        return self.on_gpu - self.nccl

    @property
    def most(self) -> float:
        return float(self.on_gpu.max())

    def parts(self) -> list[float]:
        """The GiB of each of `PARTS`, on the fullest rank."""
        rank = self.on_gpu.argmax()
        others = (float(x[rank]) for x in (self.optimizer, self.activations, self.buffers))
        return [size / GIB for size in (self.weights, *others)]


class _Moment(NamedTuple):
    """The bytes that come and go within a step."""

    gradients: Tensor | float
    activations: Tensor | float
    buffers: Tensor | float


def count_memory(
    model: ModelShape, machines: Machines, job: Job, tokens: Tensor, buffer_bytes: Sequence[int]
) -> Memory:
    """`buffer_bytes` are the ring's, for each of the model's shapes of attention."""
    costs, ranks, trained = COSTS[job.engine], machines.gpus, model.trained_weights
    frozen = model.weights + model.adapter_weights + model.frozen_weights - trained
    footprint = Footprint(
        model,
        tokens,
        ring_size=job.ring_size,
        head_parallel=job.head_parallel,
        sampled_backward=job.sampled_backward,
    )
    zeros = torch.zeros(tokens.shape, dtype=torch.float64)
    moments = torch.stack(
        [torch.stack([zeros + x for x in moment]) for moment in _moments(footprint, job, ranks, buffer_bytes)]
    )
    fullest = moments.sum(1).argmax(0)
    gradients, activations, held = moments[fullest, :, torch.arange(len(tokens))].T
    nccl = _nccl(machines, job)
    offloaded = footprint.checkpoints * 17 / 16 if job.offload else zeros  # The arena may waste a sixteenth.
    return Memory(
        weights=costs.trained.of(trained, ranks) + costs.frozen.of(frozen, ranks),
        optimizer=costs.optimizer.of(trained, ranks) + gradients,
        activations=activations,
        buffers=held + nccl,
        ring_buffers=max(buffer_bytes, default=0),
        nccl=nccl,
        pinned=12 * trained / ranks + offloaded,
    )


def _moments(footprint: Footprint, job: Job, ranks: int, buffer_bytes: Sequence[int]) -> list[_Moment]:
    """The loss, the backward passes of the last layer and the first, the end of backward, and the update."""
    model, costs, is_fsdp = footprint.model, COSTS[job.engine], job.engine == "FSDP2"
    kept = footprint.offloaded_checkpoints if job.offload else footprint.checkpoints
    kept = kept + footprint.router_scores
    working = footprint.in_backward(job.tiled_mlp, [0] * len(buffer_bytes))
    ring = footprint.in_backward(job.tiled_mlp, buffer_bytes) - working
    trained_outer, trained_head = (footprint.trained(x) for x in (model.outer_weights, model.head_weights))

    gradients = costs.gradients.of(model.trained_weights, ranks)
    are_made_in_backward = job.engine in ("FSDP2", "ZeRO 2") and job.micro_batches == 1
    at_first = 0 if are_made_in_backward else gradients
    # FSDP2 keeps the embedding and the head gathered throughout, and reduces their gradients last.
    outer = 2 * model.outer_weights if is_fsdp else job.zero_buffers
    of_the_head = 2 * trained_head if is_fsdp else 0
    in_layers = max(at_first, gradients - costs.gradients.of(trained_outer, ranks)) if is_fsdp else gradients
    in_a_layer = outer + ring + (footprint.gathered_weights if is_fsdp else 0)
    reducing = 6 * trained_outer + 4 * footprint.trained(model.largest_layer)
    return [
        _Moment(at_first, kept + footprint.in_the_loss(), outer),
        _Moment(at_first + of_the_head, kept + working, in_a_layer),
        _Moment(in_layers + of_the_head, kept / model.layers + working, in_a_layer),
        _Moment(gradients, 0, outer + (reducing if is_fsdp else 2 * trained_head)),
        _Moment(gradients + costs.in_the_update.of(model.trained_weights, ranks), 0, 0),
    ]


def ring_buffer_bytes(shape: AttentionShape, job: Job, rows: int) -> int:
    has_one_peer = job.ring_size == 2 * job.head_parallel
    return rows * buffers.bytes_per_row(row_numbers(shape, job.head_parallel), 2, has_one_peer)


def _nccl(machines: Machines, job: Job) -> int:
    """The communicators of the engine, the Ulysses group and the ring. Other nodes' peers share buffers."""
    channels = NODE_CHANNELS * (machines.gpus > 1)
    channels += machines.channels(job.head_parallel) * (job.head_parallel - 1)
    channels += machines.channels(job.ring_size) * min(
        job.ring_size // job.head_parallel - 1, machines.per_node - 1
    )
    return channels * _CHANNEL_BYTES
