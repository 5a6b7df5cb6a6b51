"""What a training step would take on GPUs that are not here: the ring is simulated, the rest is counted."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.base.masks.spec import MaskSpec
from ringflash.base.model_shape import AttentionShape, ModelShape
from ringflash.commands.plan.engines import COSTS
from ringflash.commands.plan.job import NODE_CHANNELS, Job, Machines
from ringflash.commands.plan.memory import GIB, Memory, count_memory, ring_buffer_bytes
from ringflash.commands.plan.simulation import Simulation
from ringflash.ops.memory.footprint import recurrent_widening, row_numbers
from ringflash.ring.partition import Partition, partition_tokens
from ringflash.ring.plan import buffers

_NVLINK_BYTES = 100e9  # a second. A link of a node that is as fast is taken for NVLink.


class Projection(NamedTuple):
    """One sequence on one ring. The tensors have a value for each rank."""

    seconds: float
    attention_seconds: float
    tokens: Tensor
    work: Tensor  # attention's FLOPs, over the mean rank's
    sent_bytes: Tensor  # in the two passes of the mean attention layer
    memory: Memory

    def by_rank(self) -> dict[str, list[float]]:
        return {
            "work/mean": self.work.tolist(),
            "MiB sent a layer": (self.sent_bytes / 2**20).tolist(),
            "GiB held": (self.memory.on_gpu / GIB).tolist(),
        }


class _Layer(NamedTuple):
    """One attention layer's two passes. The tensors have a value for each rank."""

    seconds: float
    flops: Tensor
    sent_bytes: Tensor
    buffer_bytes: int


def project(model: ModelShape, machines: Machines, job: Job, documents: list[int]) -> Projection:
    size = job.ring_size
    partition = partition_tokens(
        sum(documents), size, documents, job.strategy, True, model.window, job.head_parallel
    )
    tokens = torch.tensor(partition.counts)
    layers = [
        (count, _attention(shape, machines, job, partition)) for shape, count in model.attention.items()
    ]
    attention = sum(count * layer.seconds for count, layer in layers)
    flops = sum((count * layer.flops for count, layer in layers), torch.zeros(size))
    sent = sum((count * layer.sent_bytes for count, layer in layers), torch.zeros(size))
    compute = attention + float(tokens.max()) * _token_seconds(model, machines, size)
    return Projection(
        max(compute, _engine_seconds(model, machines, job)),
        attention,
        tokens,
        flops / flops.mean() if layers else torch.ones(size),
        sent / max(model.attention.total(), 1),
        count_memory(model, machines, job, tokens, [layer.buffer_bytes for _, layer in layers]),
    )


def _attention(shape: AttentionShape, machines: Machines, job: Job, partition: Partition) -> _Layer:
    heads, _, dim, value_dim, window, _ = shape
    split, tokens = job.head_parallel, torch.tensor(partition.counts)
    numbers = row_numbers(shape, split)
    most_rows = buffers.most_rows(numbers, 2)
    documents = tuple(shape.chunks(list(partition.document_lengths)))
    fast_links = machines.channels(job.ring_size) == NODE_CHANNELS and machines.node_bytes >= _NVLINK_BYTES
    simulation = Simulation(
        replace(partition, documents=documents), MaskSpec(True, window), most_rows, fast_links
    )
    forward, backward = (2 * n * heads / split for n in (dim + value_dim, 3 * dim + 2 * value_dim))
    row_seconds = 2 * numbers / _speeds(machines, job)
    # Between a Ulysses group's ranks go q, k, v and the output; then q, k, v, dout and three gradients.
    traded = tokens * 2 * (heads * (3 * dim + 2 * value_dim) + 3 * numbers * split) * (split - 1) / split
    group_speed = machines.node_bytes if machines.channels(split) == NODE_CHANNELS else machines.network_bytes
    seconds = (
        simulation.forward(forward / machines.forward_flops, row_seconds)
        + simulation.backward(backward / machines.backward_flops, row_seconds)
        + float(traded.max()) / group_speed
    )
    sent = 4 * numbers * (simulation.rows.sum(0) + simulation.rows.sum(1))  # keys twice, and fp32 sums back
    own = max(partition.owner_counts)
    rows_in_any_packing = min(max(own, most_rows), partition.tokens - min(partition.owner_counts))
    return _Layer(
        seconds,
        simulation.work.repeat_interleave(split) * (forward + backward),
        sent.repeat_interleave(split) + traded,
        ring_buffer_bytes(shape, job, rows_in_any_packing if job.packed else simulation.buffer_rows),
    )


def _speeds(machines: Machines, job: Job) -> Tensor:
    """Bytes a second in the ring's communicator, by (receiver, owner)."""
    node = torch.arange(0, job.ring_size, job.head_parallel) // machines.per_node
    within = machines.node_bytes * machines.channels(job.ring_size) / NODE_CHANNELS
    return torch.where(node == node[:, None], within, machines.network_bytes)


def _token_seconds(model: ModelShape, machines: Machines, size: int) -> float:
    """A token's time outside attention, with its recomputation. Frozen weights need no gradient."""
    passes = 3 if model.adapter_weights else 4
    dense = 2 * (passes * model.active_weights + 4 * model.adapter_weights)
    recurrent = 4 / 3 * sum(layer.flops_per_token for layer in model.recurrences) * recurrent_widening(size)
    return dense / machines.dense_flops + recurrent / machines.recurrent_flops


def _engine_seconds(model: ModelShape, machines: Machines, job: Job) -> float:
    """A micro-batch's share of the engine's transfers, which run beside the compute on all a node's links."""
    costs, ranks = COSTS[job.engine], machines.gpus
    gathered = 2 * 2 * model.weights if costs.gathers_weights else 0  # in forward and in backward
    reduced = 4 * model.trained_weights * (1 if costs.reduces_each_micro_batch else 2 / job.micro_batches)
    speed = machines.node_bytes
    if ranks > machines.per_node:
        speed = min(speed, machines.per_node * machines.network_bytes)
    return (gathered + reduced) * (ranks - 1) / ranks / speed
