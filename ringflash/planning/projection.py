"""What a training step would take on GPUs that are not here: the ring is simulated, the rest is counted."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.masks.spec import MaskSpec
from ringflash.monitor.model_shape import AttentionShape
from ringflash.planning.model import Model
from ringflash.planning.simulation import Simulation
from ringflash.ring.partition import Partition, partition_tokens
from ringflash.ring.ulysses import kv_head_copies

_LOSS_TILE_BYTES = 1 << 30
_RECURRENT_CHUNK = 64  # A recurrent kernel's backward pass holds the state and its gradient this often.


class Machines(NamedTuple):
    """Rates are per second, for one GPU."""

    gpus: int
    per_node: int
    node_bytes: float  # sent to a GPU of the same node
    network_bytes: float
    forward_flops: float
    backward_flops: float
    dense_flops: float
    recurrent_flops: float


class Projection(NamedTuple):
    """One sequence on one ring. The tensors have a value for each rank."""

    seconds: float
    attention_seconds: float
    tokens: Tensor
    work: Tensor  # attention's FLOPs, over the mean rank's
    sent_bytes: Tensor  # in the two passes of the mean attention layer
    memory_bytes: Tensor


class _Layer(NamedTuple):
    """One attention layer's two passes. The tensors have a value for each rank."""

    seconds: float
    flops: Tensor
    sent_bytes: Tensor
    working_bytes: Tensor


def project(
    model: Model, machines: Machines, documents: list[int], size: int, head_parallel: int, strategy: str
) -> Projection:
    """A ring of `size` ranks under ZeRO 3, with checkpointing and tiled MLPs."""
    partition = partition_tokens(sum(documents), size, documents, strategy, True, model.window, head_parallel)
    tokens = torch.tensor(partition.counts)
    layers = [(count, _attention(shape, machines, partition)) for shape, count in model.attention.items()]
    attention = sum(count * layer.seconds for count, layer in layers)
    flops = sum((count * layer.flops for count, layer in layers), torch.zeros(size))
    sent = sum((count * layer.sent_bytes for count, layer in layers), torch.zeros(size))
    working = [layer.working_bytes for _, layer in layers]
    return Projection(
        attention + float(tokens.max()) * _token_seconds(model, machines, size),
        attention,
        tokens,
        flops / flops.mean() if layers else torch.ones(size),
        sent / max(model.attention.total(), 1),
        _memory(model, machines.gpus, tokens, working),
    )


def _attention(shape: AttentionShape, machines: Machines, partition: Partition) -> _Layer:
    heads, _, dim, value_dim, window, _ = shape
    split, tokens = partition.head_parallel, torch.tensor(partition.counts)
    kv_heads = shape.kv_heads * kv_head_copies(heads, shape.kv_heads, split)
    documents = tuple(shape.chunks(list(partition.document_lengths)))
    simulation = Simulation(replace(partition, documents=documents), MaskSpec(True, window))
    forward, backward = (2 * n * heads / split for n in (dim + value_dim, 3 * dim + 2 * value_dim))
    row_bytes = 2 * (dim + value_dim) * kv_heads / split
    node = torch.arange(0, len(tokens), split) // machines.per_node
    row_seconds = row_bytes / torch.where(node == node[:, None], machines.node_bytes, machines.network_bytes)
    # Between a Ulysses group's ranks go q, k, v and the output; then q, k, v, dout and three gradients.
    traded = tokens * 2 * (heads * (3 * dim + 2 * value_dim) + kv_heads * 3 * (dim + value_dim))
    traded = traded * (split - 1) / split
    seconds = (
        simulation.forward(forward / machines.forward_flops, row_seconds)
        + simulation.backward(backward / machines.backward_flops, row_seconds)
        + float(traded.max())
        / (machines.node_bytes if split <= machines.per_node else machines.network_bytes)
    )
    sent = 2 * (simulation.rows.sum(0) + simulation.rows.sum(1)) * row_bytes  # keys twice, and fp32 sums back
    keys = (8 + 18 * (partition.size > 1)) * kv_heads * (dim + value_dim)
    return _Layer(
        seconds,
        simulation.work.repeat_interleave(split) * (forward + backward),
        sent.repeat_interleave(split) + traded,
        tokens * (heads * (8 * dim + 4 * value_dim) + keys),
    )


def _token_seconds(model: Model, machines: Machines, size: int) -> float:
    """A token's time outside attention. Checkpointing adds a third to it."""
    recurrent = sum(layer.flops_per_token for layer in model.recurrences) * _widening(size)
    return 4 / 3 * (6 * model.active_weights / machines.dense_flops + recurrent / machines.recurrent_flops)


def _widening(size: int) -> int:
    """In a ring, a recurrence also computes what its unknown first state contributes."""
    return 2 if size > 1 else 1


def _memory(model: Model, gpus: int, tokens: Tensor, attention_bytes: list[Tensor]) -> Tensor:
    """Weights and optimizer states, what checkpoints keep, and the working memory of the largest layer."""
    state = max((layer.state for layer in model.recurrences), default=0) * _widening(len(tokens))
    recurrent = tokens * (24 * model.width * bool(state) + 4 * state // _RECURRENT_CHUNK)
    working = tokens * 8 * model.width + torch.stack([recurrent, *attention_bytes]).amax(0)
    outputs = sum(shape.heads * (2 * shape.value_dim + 4) for shape in model.attention.elements())
    kept = tokens * (2 * model.layers * model.width + outputs)
    gathered = 8 * model.largest_unit + _LOSS_TILE_BYTES  # with its gradient in two forms
    return (16 * model.weights + 2 * model.frozen_weights) / gpus + gathered + kept + working
