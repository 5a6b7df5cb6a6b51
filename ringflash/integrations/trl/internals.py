"""What ringflash relies on in TRL beyond its public interface, and the check that it still holds."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import trl
from trl.trainer import utils

# The private methods that are overridden, each with the ways in which its arguments may start.
_METHODS: dict[str, list[list[str]]] = {
    "DPOTrainer.compute_ref_log_probs": [[]],
    "GRPOTrainer._generate": [["prompts"]],
    "GRPOTrainer._generate_single_turn": [
        ["prompt_ids", "images", "multimodal_fields", "num_generations"],  # TRL 1.20
        ["prompt_ids", "images", "num_generations"],
    ],
}
MEDIA = ("images", "multimodal_fields")  # the arguments of the last that are empty for plain text
# Collectives that a trainer calls past its accelerator. An unknown one would count a ring many times.
_COLLECTIVES = {"gather", "gather_object", "reduce", "all_gather", "all_reduce", "dist"}
_REPLACED = {"GRPOTrainer": {"gather", "gather_object", "shuffle_sequence_dict"}}
_PER_TOKEN = {"log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs"}
_FUSED_FIELDS = _PER_TOKEN | {"label_mask", "loss", "aux_loss"}


def check_interface() -> None:
    if change := next(_changes(), None):
        raise ImportError(
            f"ringflash cannot run TRL {trl.__version__} exactly: {change}. "
            "Install trl 1.20 or 1.21, or a newer ringflash."
        )


def in_grpo(**functions: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Replace functions that GRPOTrainer's module has imported, for a while."""
    assert functions.keys() <= _REPLACED["GRPOTrainer"]
    return patch.multiple(trl.GRPOTrainer.__module__, **functions)  # type: ignore[call-overload]


def shuffle_rows(batch: dict[str, Any]) -> dict[str, Any]:
    """GRPO's shuffle before it cuts micro-batches. It draws from PyTorch's generator on the host."""
    return utils.shuffle_sequence_dict(batch)


def _changes() -> Iterator[str]:
    output = getattr(utils, "FusedCausalLMOutput", None)
    if output is None or {field.name for field in dataclasses.fields(output)} != _FUSED_FIELDS:
        yield "its fused head, FusedCausalLMOutput, is missing or has other fields"
    for path, starts in _METHODS.items():
        trainer, name = path.split(".")
        method = getattr(getattr(trl, trainer), name, None)
        arguments = list(inspect.signature(method).parameters)[1:] if method else []
        if not method or all(arguments[: len(start)] != start for start in starts):
            yield f"{path} is missing or takes other arguments"
    for trainer in ("SFTTrainer", "DPOTrainer", "RewardTrainer", "GRPOTrainer"):
        imported = vars(sys.modules[getattr(trl, trainer).__module__]).keys()
        replaced = _REPLACED.get(trainer, set())
        if other := (imported & (_COLLECTIVES | replaced)) ^ replaced:
            yield f"{trainer} has changed its use of {min(other)}"
