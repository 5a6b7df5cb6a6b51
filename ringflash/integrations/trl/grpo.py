"""TRL's GRPO on rings. A ring's ranks share the sampling, and then train on the same completions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import trl
from accelerate.utils import gather_object
from torch import nn

from ringflash.integrations.hf.trainer.options import refuse
from ringflash.integrations.trl import internals
from ringflash.integrations.trl.trainers import TRLMixin


@dataclass
class GRPOConfig(trl.GRPOConfig):
    """TRL's GRPOConfig. It also remembers a given `generation_batch_size`, so that it holds on any ring."""

    def __post_init__(self) -> None:
        self.given_generation_batch_size = self.generation_batch_size
        super().__post_init__()


class GRPOTrainer(TRLMixin, trl.GRPOTrainer):
    """TRL's GRPOTrainer, with `ring=`. Each ring counts as one device, also in the groups of rewards."""

    _shares_prompts = True
    _evaluates_rings_apart = False  # A prompt's completions may be on several rings.

    def _join_ring(self, model: nn.Module) -> None:
        paged = self.args.use_transformers_continuous_batching
        refuse(self, {"use_transformers_continuous_batching": (paged, "it replaces the model's attention")})
        super()._join_ring(model)
        _count_rings(self.args, self.ring.data_size)

    @contextmanager
    def _ring_step(self) -> Iterator[None]:
        between_rings = internals.in_grpo(
            gather=self._processes.gather,
            gather_object=self._processes.gather_object,
            shuffle_sequence_dict=self._shuffle_alike,
        )
        with super()._ring_step(), between_rings:
            yield

    def _shuffle_alike(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Every rank shuffles as the first does, and keeps its own random numbers for sampling."""
        state = self._processes.from_first_rank(torch.get_rng_state())
        with torch.random.fork_rng(devices=[], enabled=self.ring.rank > 0):
            torch.set_rng_state(state)
            return internals.shuffle_rows(batch)

    def _generate(self, prompts: list[Any]) -> Any:
        """Rollouts and tools are random and may hold collectives, so all ranks run them and one counts."""
        with internals.in_grpo(gather_object=gather_object):  # It asks whether any rank still calls tools.
            return self._processes.from_first_rank(super()._generate(prompts))

    def _generate_single_turn(
        self, prompt_ids: list[Any], images: Any, fields: Any, num_generations: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Each rank samples for a part of the prompts, if these are plain text and call no tools."""
        if self.ring.size > 1:  # Else vLLM's server takes all ranks' prompts to be whole groups.
            num_generations = 1
        if self.ring.size == 1 or self.tools or self.environments or images or fields:
            return super()._generate_single_turn(prompt_ids, images, fields, num_generations, *args, **kwargs)
        prompt_ids = self._processes.from_first_rank(prompt_ids)  # A dataset may vary its prompts at random.
        start, stop = (
            len(prompt_ids) * rank // self.ring.size for rank in (self.ring.rank, self.ring.rank + 1)
        )
        # A rank without prompts samples one for nothing, since sharded weights need all ranks.
        own = super()._generate_single_turn(prompt_ids[start : max(stop, start + 1)], None, {}, 1)
        parts = self._processes.from_own_ring([x and x[: stop - start] for x in own])
        return tuple(None if x[0] is None else list(chain(*x)) for x in zip(*parts, strict=True))


def _count_rings(args: Any, rings: int) -> None:
    """The config has taken every rank for a device when it sized the batch that is sampled at once."""
    rows = args.per_device_train_batch_size * rings
    if given := getattr(args, "given_generation_batch_size", None):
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
