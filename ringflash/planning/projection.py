"""What a training step would take on GPUs that are not here: the ring is simulated, the rest is counted."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.ring.balance import Hints
from ringflash.ring.heads import key_copies
from ringflash.ring.placement import place
from ringflash.ring.simulation import Simulation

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
    hints: Hints,
    size: int,
    team: int,
    strategy: str,
) -> Projection:
    """A ring of `size` ranks with head_parallel=`team`, under ZeRO 3, with checkpointing and tiled MLPs."""
    placement = place(sum(documents), size, documents, strategy, *hints, head_parallel=team)
    simulation, tokens = Simulation(placement.deal, documents, hints), torch.tensor(placement.counts)
    kv_heads = model.kv_heads * key_copies(model.heads, model.kv_heads, team)
    row_bytes, pair_flops = 4 * model.dim * kv_heads / team, 4 * model.dim * model.heads / team
    node = torch.arange(0, size, team) // machines.per_node
    row_seconds = row_bytes / torch.where(node == node[:, None], machines.node_bytes, machines.network_bytes)
    # Between a team's ranks go q, k, v and the output; then q, k, v, dout and three gradients.
    traded = tokens * 2 * model.dim * (5 * model.heads + 6 * kv_heads) * (team - 1) / team
    attention = model.layers * (
        simulation.forward(pair_flops / machines.forward_flops, row_seconds)
        + simulation.backward(2.5 * pair_flops / machines.backward_flops, row_seconds)
        + float(traded.max()) / (machines.node_bytes if team <= machines.per_node else machines.network_bytes)
    )
    sent = (
        2 * simulation.rows.sum(0) + 2 * simulation.rows.sum(1)
    ) * row_bytes  # keys twice, and fp32 sums back
    return Projection(
        attention + 8 * model.weights * float(tokens.max()) / machines.dense_flops,
        attention,
        tokens,
        simulation.work.repeat_interleave(team) / team,
        sent.repeat_interleave(team) + traded,
        _memory(model, machines.gpus, tokens, kv_heads, in_a_ring=size > team),
    )


def _memory(model: Model, gpus: int, tokens: Tensor, kv_heads: int, in_a_ring: bool) -> Tensor:
    queries, keys = model.heads * model.dim, 2 * kv_heads * model.dim
    kept = model.layers * (2 * model.width + 2 * queries + 4 * model.heads)
    one_layer = 8 * model.width + 12 * queries + (8 + 18 * in_a_ring) * keys
    head = 8 * model.vocabulary * model.width + _LOSS_TILE_BYTES  # gathered, with its gradient in two forms
    return 16 * (model.weights + model.vocabulary * model.width) / gpus + head + tokens * (kept + one_layer)
