"""What a training step would take on GPUs that are not here: the ring is simulated, the rest is counted."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.masks.spec import MaskSpec
from ringflash.planning.simulation import Simulation
from ringflash.ring.partition import partition_tokens
from ringflash.ring.ulysses import kv_head_copies

_LOSS_TILE_BYTES = 1 << 30


class Model(NamedTuple):
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    dim: int
    vocabulary: int

    @property
    def weights(self) -> int:
        """Of a Llama-like model, with its head but without its embedding, which computes nothing."""
        layer = 2 * self.dim * (self.heads + self.kv_heads) + 3 * self.mlp_width
        return self.width * (self.layers * layer + self.vocabulary)


class Machines(NamedTuple):
    """Rates are per second, for one GPU."""

    gpus: int
    per_node: int
    node_bytes: float  # sent to a GPU of the same node
    network_bytes: float
    forward_flops: float
    backward_flops: float
    dense_flops: float


class Projection(NamedTuple):
    """One sequence on one ring. The tensors have a value for each rank."""

    seconds: float
    attention_seconds: float
    tokens: Tensor
    work: Tensor  # unmasked pairs, for the rank's share of the heads
    sent_bytes: Tensor  # in a layer's two passes
    memory_bytes: Tensor


def project(
    model: Model,
    machines: Machines,
    documents: Sequence[int],
    mask: MaskSpec,
    size: int,
    head_parallel: int,
    strategy: str,
) -> Projection:
    """A ring of `size` ranks under ZeRO 3, with checkpointing and tiled MLPs."""
    partition = partition_tokens(
        sum(documents), size, documents, strategy, mask.causal, mask.window, head_parallel
    )
    simulation, tokens = Simulation(partition, mask), torch.tensor(partition.counts)
    kv_heads = model.kv_heads * kv_head_copies(model.heads, model.kv_heads, head_parallel)
    row_bytes, pair_flops = (
        4 * model.dim * kv_heads / head_parallel,
        4 * model.dim * model.heads / head_parallel,
    )
    node = torch.arange(0, size, head_parallel) // machines.per_node
    row_seconds = row_bytes / torch.where(node == node[:, None], machines.node_bytes, machines.network_bytes)
    # Between a Ulysses group's ranks go q, k, v and the output; then q, k, v, dout and three gradients.
    traded = tokens * 2 * model.dim * (5 * model.heads + 6 * kv_heads) * (head_parallel - 1) / head_parallel
    attention = model.layers * (
        simulation.forward(pair_flops / machines.forward_flops, row_seconds)
        + simulation.backward(2.5 * pair_flops / machines.backward_flops, row_seconds)
        + float(traded.max())
        / (machines.node_bytes if head_parallel <= machines.per_node else machines.network_bytes)
    )
    sent = (
        2 * simulation.rows.sum(0) + 2 * simulation.rows.sum(1)
    ) * row_bytes  # keys twice, and fp32 sums back
    return Projection(
        attention + 8 * model.weights * float(tokens.max()) / machines.dense_flops,
        attention,
        tokens,
        simulation.work.repeat_interleave(head_parallel) / head_parallel,
        sent.repeat_interleave(head_parallel) + traded,
        _memory(model, machines.gpus, tokens, kv_heads, in_a_ring=size > head_parallel),
    )


def _memory(model: Model, gpus: int, tokens: Tensor, kv_heads: int, in_a_ring: bool) -> Tensor:
    queries, keys = model.heads * model.dim, 2 * kv_heads * model.dim
    kept = model.layers * (2 * model.width + 2 * queries + 4 * model.heads)
    one_layer = 8 * model.width + 12 * queries + (8 + 18 * in_a_ring) * keys
    head = 8 * model.vocabulary * model.width + _LOSS_TILE_BYTES  # gathered, with its gradient in two forms
    return 16 * (model.weights + model.vocabulary * model.width) / gpus + head + tokens * (kept + one_layer)
