"""How many completions GRPO and RLOO sample at once. TRL's configs count ranks, and the trainers rings.

A config derives `steps_per_generation` and `generation_batch_size` from each other as it is made, and then
no longer shows which of them the user gave. That one must hold on a ring, so the config has to remember.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import trl

from ringflash.ring import Ring


def _remembering_given_size(post_init: Callable[[Any], None]) -> Callable[[Any], None]:
    @wraps(post_init)
    def remember(config: Any) -> None:
        config.given_generation_batch_size = config.generation_batch_size
        post_init(config)

    return remember


# A program may import its config from TRL itself. This adds an attribute there, and changes nothing else.
for _config in (trl.GRPOConfig, trl.RLOOConfig):
    _config.__post_init__ = _remembering_given_size(_config.__post_init__)


class AnySizeMixin:
    """Lets a config take a `generation_batch_size` that suits the rings but not the number of ranks."""

    def __post_init__(self: Any) -> None:
        given = self.generation_batch_size
        if not given or self.steps_per_generation is not None:
            return super().__post_init__()  # type: ignore[misc]
        # These steps pass TRL's checks, and `count_rings` checks the size.
        self.generation_batch_size, self.steps_per_generation = None, self.num_generations
        super().__post_init__()  # type: ignore[misc]
        self.generation_batch_size = self.given_generation_batch_size = given
        self.steps_per_generation = max(given // (self.per_device_train_batch_size * self.world_size), 1)


def count_rings(args: Any, ring: Ring) -> None:
    """Size the batch that is sampled at once by the number of rings."""
    rings = ring.data_size
    rows = args.per_device_train_batch_size * rings
    if ring.size > 1 and not hasattr(args, "given_generation_batch_size"):
        raise ValueError(
            f"This {type(args).__name__} was made before ringflash.integrations.trl was imported, so it does "
            f"not say whether its generation_batch_size={args.generation_batch_size} was given or counted "
            "from the ranks. Import ringflash.integrations.trl first."
        )
    if given := getattr(args, "given_generation_batch_size", None):
        if given % rows:
            raise ValueError(
                f"generation_batch_size={given} is no multiple of the {rows} rows that {rings} ring(s) "
                "train on at once."
            )
        args.steps_per_generation = given // rows
    args.generation_batch_size = rows * args.steps_per_generation
    if args.generation_batch_size % args.num_generations:
        raise ValueError(
            f"{rings} ring(s) sample {args.generation_batch_size} completions at once, which is no multiple "
            f"of num_generations={args.num_generations}. A ring counts as one device: raise "
            "per_device_train_batch_size, gradient_accumulation_steps or steps_per_generation."
        )
    group = args.num_generations_eval or args.num_generations
    if args.eval_strategy != "no" and args.per_device_eval_batch_size * rings % group:
        raise ValueError(
            f"{rings} ring(s) evaluate {args.per_device_eval_batch_size * rings} completions at once, which "
            f"is no multiple of the {group} for each prompt. Raise per_device_eval_batch_size."
        )
