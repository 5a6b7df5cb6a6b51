"""What ringflash relies on in TRL beyond its public interface, and the check that it still holds."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import trl
from torch import Tensor
from trl.models import utils as model_utils
from trl.trainer import distillation_trainer, utils

TURN_PIXELS = "multimodal_fields"  # TRL 1.20 passes a turn the pixels of all its rows in one tensor.
PER_REWARD = ("reward_funcs", "reward_func_names", "reward_processing_classes")  # a trainer's lists
divergence_loss: Any = getattr(distillation_trainer, "_chunked_divergence_loss", None)

# The private methods that are overridden, each with the arguments that it starts with.
_PREFERENCES: dict[str, list[str]] = {"compute_ref_log_probs": []}
_ROLLOUTS = {
    "_generate_and_score_completions": ["inputs"],
    "_generate": ["prompts"],
    "_generate_single_turn": ["prompt_ids", "images"],
}
_TOOLS = {"_tool_call_loop": ["prompts", "prompt_ids", "completion_ids", "completions"]}
_REWARDS = {"_calculate_rewards": ["inputs", "prompts", "completions", "completion_ids_list"]}
_DIVERGENCE = {"_compute_loss": ["unwrapped_student"], "_get_last_hidden_state": ["unwrapped_model"]}
_METHODS = {
    "SFTTrainer": {},
    "RewardTrainer": {},
    "DPOTrainer": _PREFERENCES,
    "KTOTrainer": _PREFERENCES,
    "GRPOTrainer": _ROLLOUTS | _TOOLS | _REWARDS,
    "RLOOTrainer": _ROLLOUTS | _REWARDS,
    "DistillationTrainer": _ROLLOUTS | _TOOLS | _DIVERGENCE,
}
# Collectives that a trainer calls past its accelerator. An unknown one would count a ring many times.
_COLLECTIVES = {"gather", "gather_object", "reduce", "all_gather", "all_reduce", "dist"}
_REPLACED = {
    "GRPOTrainer": {"gather", "gather_object", "shuffle_sequence_dict"},
    "RLOOTrainer": {"gather", "gather_object", "shuffle_sequence_dict"},
    "DistillationTrainer": {"gather_object", "shuffle_sequence_dict", "_chunked_divergence_loss"},
}
_PER_TOKEN = {"log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs"}
_FUSED_FIELDS = _PER_TOKEN | {"label_mask", "loss", "aux_loss"}


def check_interface() -> None:
    if change := next(_changes(), None):
        raise ImportError(
            f"ringflash cannot run TRL {trl.__version__} exactly: {change}. "
            "Install trl 1.20 or 1.21, or a newer ringflash."
        )


def replaced(trainer: object, **functions: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Replace those of these functions that the module of TRL's own trainer has, for a while."""
    stock = next(kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.trainer."))
    used = {name: functions[name] for name in functions.keys() & _REPLACED[stock.__name__]}
    return patch.multiple(stock.__module__, **used)  # type: ignore[call-overload]


def shuffle_rows(batch: dict[str, Any]) -> dict[str, Any]:
    """TRL's shuffle before it cuts micro-batches. It draws from PyTorch's generator on the host."""
    return utils.shuffle_sequence_dict(batch)


def has_images(batch: dict[str, Any]) -> bool:
    """Whether TRL has found images in a batch that it has sampled."""
    return "images" in batch or "num_images" in batch  # The second is TRL 1.20's.


def nanstd(x: Tensor) -> Tensor:
    return utils.nanstd(x)


def sample_turn(turn: Callable[..., Any], prompt_ids: Any, images: Any, num_generations: int) -> Any:
    """Call a trainer's `_generate_single_turn`, whose further arguments depend on the trainer and version."""
    further = {TURN_PIXELS: {}, "num_generations": num_generations}
    taken = inspect.signature(turn).parameters
    return turn(prompt_ids, images, **{name: x for name, x in further.items() if name in taken})


def _unwrap_without_gathering(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs | {"gather_deepspeed3_params": False})


# Where `unwrap_model_for_generation` gathers ZeRO 3's weights, and a replacement that leaves them sharded.
UNWRAPPING_WITHOUT_GATHERING = model_utils, "_unwrap_model_for_generation", _unwrap_without_gathering


def _changes() -> Iterator[str]:
    output = getattr(utils, "FusedCausalLMOutput", None)
    if output is None or {field.name for field in dataclasses.fields(output)} != _FUSED_FIELDS:
        yield "its fused head, FusedCausalLMOutput, is missing or has other fields"
    if not hasattr(*UNWRAPPING_WITHOUT_GATHERING[:2]):
        yield "it unwraps a model for generation in another way"
    for trainer, methods in _METHODS.items():
        for name, start in methods.items():
            method = getattr(getattr(trl, trainer), name, None)
            if not method or list(inspect.signature(method).parameters)[1 : len(start) + 1] != start:
                yield f"{trainer}.{name} is missing or takes other arguments"
        imported = vars(sys.modules[getattr(trl, trainer).__module__]).keys()
        expected = _REPLACED.get(trainer, set())
        if other := (imported & (_COLLECTIVES | expected)) ^ expected:
            yield f"{trainer} has changed its use of {min(other)}"
