"""The memory model: the bytes that one rank's activations take. `plan` and "auto" both count with it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ringflash.base.model_shape import AttentionShape, ModelShape
from ringflash.kernels.contract import TILE_KEYS, TILE_QUERIES
from ringflash.ops.memory import loss, tiles
from ringflash.ring.plan import buffers

_RECURRENT_CHUNK = 64  # A recurrent kernel's backward pass holds the state and its gradient this often.
_MIXER_WIDTHS = 16  # A recurrent layer holds about this many numbers a token, in units of the model's width.
_ROUTED_COPIES = 4  # of a token, for each of its experts: inputs, results and gradients
_TILE_BYTES = 10  # of the tables from which a sampled backward pass chooses its tiles


@dataclass(frozen=True)
class Footprint:
    """`tokens` is the number on a rank, or a tensor with one for each rank. The results have its shape."""

    model: ModelShape
    tokens: Tensor
    itemsize: int = 2
    ring_size: int = 1
    head_parallel: int = 1
    sampled_backward: bool = False

    @property
    def checkpoints(self) -> Tensor:
        """What all layers keep if they are recomputed: their inputs, and attention's results."""
        results = sum(map(self._attention_results, self.model.attention.elements()))
        return self.tokens * (self.itemsize * self.model.layers * self.model.width + results)

    @property
    def offloaded_checkpoints(self) -> Tensor:
        """The part of `checkpoints` that is on the GPU under offload: two layers' worth, as they travel."""
        results = max(map(self._attention_results, self.model.attention), default=0)
        two_layers = self.tokens * 2 * (self.itemsize * self.model.width + results)
        return torch.minimum(self.checkpoints, two_layers)

    @property
    def router_scores(self) -> Tensor:
        """What the experts' balancing loss keeps: every router's logits, and their softmax."""
        return self.tokens * self.itemsize * 2 * self.trained(self.model.router_logits)

    def kept_by_a_layer(self, tiled: bool) -> Tensor:
        """What the largest layer keeps if it is not recomputed: the inputs and outputs of its matmuls."""
        model, width = self.model, self.model.width
        mixing = [4 * width + x.heads * (x.dim + x.value_dim) + row_numbers(x) for x in model.attention]
        if model.recurrences or not mixing:
            mixing.append(_MIXER_WIDTHS * width)
        mlp = 3 * (width + model.mlp_width) + 2 * model.experts_per_token * width
        return self.tokens * self.itemsize * (max(mixing) + (min(mlp, max(mixing)) if tiled else mlp))

    def in_backward(self, tiled: bool, ring_buffers: Sequence[int]) -> Tensor:
        """The most that a layer holds in backward: in attention, a recurrence or the MLP. Norms are fused.

        `ring_buffers` has the bytes of the ring's buffers for each of the model's shapes of attention.
        """
        model, width, split = self.model, self.model.width, self.head_parallel
        activations = self.tokens * self.itemsize
        state = max((layer.state for layer in model.recurrences), default=0) * recurrent_widening(
            self.ring_size
        )
        moments = [
            activations * _MIXER_WIDTHS * width * bool(state) + self.tokens * (4 * state // _RECURRENT_CHUNK)
        ]
        projections = 0
        for shape, ring in zip(model.attention, ring_buffers, strict=True):
            queries, outputs = shape.heads * shape.dim, shape.heads * shape.value_dim
            keys = row_numbers(shape, split) * split
            traded = 2 * queries + 3 * outputs + 3 * keys if split > 1 else 0
            buffered = ring + self.tokens * shape.heads * self._sampled_tiles * _TILE_BYTES
            moments.append(activations * (2 * width + 4 * queries + outputs + 4 * keys + traded) + buffered)
            projections = max(projections, queries + keys)
        rows = self.tokens.clamp(max=tiles.TILE_TOKENS) if tiled else self.tokens
        in_a_row = 4 * model.mlp_width + _ROUTED_COPIES * model.experts_per_token * width
        in_the_mlp = activations * (5 * width + projections) + rows * self.itemsize * in_a_row
        return torch.stack([*moments, in_the_mlp + 4 * self.trained(model.largest_layer)]).amax(0)

    def in_the_loss(self, tiled: bool = True) -> Tensor:
        """The head's gradient in two precisions, the hidden states and theirs, and the logits."""
        model = self.model
        logits = self.tokens * (model.head_weights // model.width)
        # The stock loss makes float32 copies of the whole logits.
        of_logits = (logits * self.itemsize).clamp(max=loss.TILE_BYTES) if tiled else 16 * logits
        return (
            6 * self.trained(model.head_weights) + self.tokens * self.itemsize * 4 * model.width + of_logits
        )

    @property
    def gathered_weights(self) -> int:
        """Under ZeRO 3 or FSDP2: the layer that runs, the next one, and a layer's gradients on their way."""
        return 4 * self.model.largest_layer + 8 * self.trained(self.model.largest_layer)

    def trained(self, weights: int) -> int:
        """How many of these weights have a gradient: none if the model has adapters, whose own are few."""
        return 0 if self.model.adapter_weights else weights

    @property
    def _sampled_tiles(self) -> int:
        """How many tiles a sampled backward pass has for each token and head."""
        keys = int(self.tokens.max()) * self.ring_size
        return -(-keys // (TILE_QUERIES * TILE_KEYS)) if self.sampled_backward else 0

    def _attention_results(self, shape: AttentionShape) -> int:
        """The bytes of one token's output, its LSE, and its part of a sampled backward pass's record."""
        output = self.itemsize * shape.value_dim
        return shape.heads * (output + 4 + min(self._sampled_tiles, output // 4))


def row_numbers(shape: AttentionShape, head_parallel: int = 1) -> int:
    """The numbers in one token's keys and values, for one rank's heads."""
    kv_heads = shape.kv_heads * buffers.kv_head_copies(shape.heads, shape.kv_heads, head_parallel)
    return kv_heads // head_parallel * (shape.dim + shape.value_dim)


def recurrent_widening(ring_size: int) -> int:
    """In a ring, a recurrence also computes what its unknown first state contributes."""
    return 2 if ring_size > 1 else 1
