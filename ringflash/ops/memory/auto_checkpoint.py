"""`checkpointing="auto"`: before each forward pass, all ranks choose together what to recompute.

What a layer holds is estimated by `Footprint`, until a recomputation has shown it.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ringflash.base.model_shape import ModelShape
from ringflash.base.weights import is_sharded, own_part
from ringflash.distributed import job
from ringflash.ops.memory import budget, tiles
from ringflash.ops.memory.activation_checkpoint import ActivationCheckpoint
from ringflash.ops.memory.footprint import Footprint, row_numbers
from ringflash.ring.plan import buffers

_IN_BACKWARD = 1.5  # A layer may hold this many times what it keeps, as with adapters, which no shape shows.

log = logging.getLogger(__name__)


class AutoCheckpoint(ActivationCheckpoint):
    """Offload and tiles are always used if they were asked for, and otherwise where memory is short."""

    def __init__(
        self,
        model: nn.Module,
        shape: ModelShape,
        switch: tiles.TileSwitch,
        offload: bool,
        tiled_loss: bool,
        sampled_backward: bool = False,
    ) -> None:
        super().__init__(offload)
        self._model, self._shape, self._switch = model, shape, switch
        self._always_offloads, self._tiled_loss, self._samples = offload, tiled_loss, sampled_backward
        self._measured: dict[bool, float] = {}  # the most bytes a token of any layer, without and with tiles
        self._remedies: budget.Remedies | None = None
        self._logged: set[budget.Remedies] = set()
        self._calls: int | None = None  # of layers in this forward pass; None outside the text decoder

    def __reduce__(self) -> tuple[Any, ...]:
        return AutoCheckpoint, (
            self._model,
            self._shape,
            self._switch,
            self._always_offloads,
            self._tiled_loss,
            self._samples,
        )

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """The text decoder runs inside this. Its first layer makes the choice for all."""
        self._calls, self._remedies = 0, None
        try:
            yield
        finally:
            self._calls = None

    @torch.compiler.disable
    def __call__(self, layer: Callable[..., Any], *inputs: Any) -> Any:
        hidden = next((x for x in inputs if isinstance(x, Tensor)), None)
        if self._calls is None or hidden is None:  # such as a vision tower's layer
            is_on_gpu = next(self._model.parameters()).is_cuda
            return super().__call__(layer, *inputs) if is_on_gpu else layer(*inputs)
        if not torch.is_grad_enabled():
            return layer(*inputs)
        remedies = self._remedies = self._remedies or self._choose(hidden)
        self._calls += 1
        if self._calls > remedies.recomputed:
            return layer(*inputs)
        self.offload = remedies.offloaded
        return super().__call__(partial(self._run, layer, remedies.tiled, count()), *inputs)

    def _run(self, layer: Callable[..., Any], tiled: bool, runs: Iterator[int], *inputs: Any) -> Any:
        """Run a layer. Every run after the first is a recomputation, and shows what the layer keeps."""
        hidden = next(x for x in inputs if isinstance(x, Tensor))
        tokens, before = hidden.shape[:-1].numel(), budget.allocated_on(hidden.device)
        self._switch.is_requested = tiled
        try:
            return layer(*inputs)
        finally:  # A recomputation ends with an exception, once it has made all that backward needs.
            self._switch.is_requested = False
            if next(runs) > 0 and tokens >= tiles.TILE_TOKENS // 8:
                kept = (budget.allocated_on(hidden.device) - before) / tokens
                self._measured[tiled] = max(kept, self._measured.get(tiled, 0))

    def _choose(self, hidden: Tensor) -> budget.Remedies:
        layers, tiled, offloaded = self._shape.layers, self._switch.always, self._always_offloads
        room = budget.room_on(hidden.device)
        if room is None:
            return budget.Remedies(layers if offloaded else 0, tiled, offloaded)
        own = budget.choose(self._costs(hidden), room, tiled, offloaded)
        recomputed, *switches = map(max, job.columns(own, hidden.device))
        remedies = budget.Remedies(int(recomputed), *map(bool, switches))
        if remedies not in self._logged:
            self._logged.add(remedies)
            more = ", with MLPs in tiles" if remedies.tiled else ""
            more += ", from host memory" if remedies.offloaded else ""
            log.info("Checkpointing: %d of %d layers are recomputed%s.", remedies.recomputed, layers, more)
        return remedies

    def _costs(self, hidden: Tensor) -> budget.Costs:
        shape, tokens, size = self._shape, hidden.shape[:-1].numel(), hidden.element_size()
        footprint = Footprint(
            shape, torch.tensor(tokens, device="cpu"), size, job.size(), sampled_backward=self._samples
        )
        kept = {tiled: float(footprint.kept_by_a_layer(tiled)) for tiled in (False, True)}
        kept |= {tiled: tokens * per_token for tiled, per_token in self._measured.items()}
        no_buffers = [0] * len(shape.attention)
        working = {
            tiled: max(float(footprint.in_backward(tiled, no_buffers)), _IN_BACKWARD * kept[tiled])
            for tiled in (False, True)
        }
        checkpoint, tiled = float(footprint.checkpoints) / shape.layers, self._switch.always
        margin = 1 if tiled in self._measured else 2

        weights = list(self._model.parameters())
        fixed = float(footprint.in_the_loss(self._tiled_loss) + footprint.router_scores)
        if any(map(is_sharded, weights)):
            fixed += footprint.gathered_weights
        if job.size() > 1:  # The ring's size is not known here, so this allows for the largest.
            row = buffers.bytes_per_row(max(map(row_numbers, shape.attention), default=0), size)
            fixed += max(tokens * row, min(job.size() * tokens * row, buffers.MOST_BYTES))
        return budget.Costs(
            layers=shape.layers,
            plain=checkpoint + margin * kept[tiled],
            checkpoint=checkpoint,
            working=working[False],
            working_in_tiles=min(working.values()),
            gradients=sum(own_part(x).nbytes for x in weights if x.requires_grad and x.grad is None),
            fixed=fixed,
        )
