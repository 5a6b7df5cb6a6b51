"""A shard's labels are shifted already. This notices a `compute_loss` that would shift them again."""

from typing import Any

import torch
from torch import Tensor

WAY_OUT = (
    "RingTrainer gives compute_loss a shard, whose labels are shifted and whose outputs have no logits. "
    "To get whole batches and their logits, as from Trainer, call hf.enable(model, ring=ring) first."
)
_SHIFTS = (torch.nn.functional.pad, torch.roll, Tensor.roll, torch.narrow, Tensor.narrow)


class ShiftedLabels(Tensor):
    """Labels that refuse to be shifted, and so do their copies and views. Other results are plain tensors."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _SHIFTS or (function is Tensor.__getitem__ and _drops_first_token(args[1])):
            raise ValueError(f"compute_loss shifts the labels a second time. {WAY_OUT}")
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            holds_labels = type(result) is Tensor and result.dtype == torch.int64 and result.ndim
            return result.as_subclass(cls) if holds_labels else result


def _drops_first_token(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, slice) and part.start == 1 for part in parts)
