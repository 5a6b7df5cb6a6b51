"""TRL's GRPO and RLOO on rings. Both judge a group of completions for each prompt, and each of those once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import trl
from torch import Tensor, nn

from ringflash.base.weights import is_sharded
from ringflash.integrations.hf.record import ATTRIBUTE
from ringflash.integrations.hf.trainer.options import refuse
from ringflash.integrations.trl import internals
from ringflash.integrations.trl.generation_batch import AnySizeMixin, count_rings
from ringflash.integrations.trl.rollouts import RolloutMixin
from ringflash.integrations.trl.rows import even_part, joined

Rewards = list[list[float]]  # for each row, those of each function


class _Judgement(NamedTuple):
    """The rewards of one rank's rows, and what their functions gave to `log_extra` and `log_metric`."""

    rewards: Rewards
    columns: dict[str, list[Any]]
    metrics: dict[str, list[float]]


class _GroupMixin(RolloutMixin):
    _evaluates_rings_apart = False  # A prompt's completions may be on several rings.

    @property
    def _group_size(self) -> int:
        return self.num_generations if self.model.training else self.num_generations_eval

    def _join_ring(self, model: nn.Module) -> None:
        paged = self.args.use_transformers_continuous_batching
        refuse(self, {"use_transformers_continuous_batching": (paged, "it replaces the model's attention")})
        super()._join_ring(model)
        count_rings(self.args, self.ring)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        """TRL ends by gathering images for its log, but only where there are some. The others must join."""
        batch = super()._generate_and_score_completions(inputs)
        if self.log_multimodal and not internals.has_images(batch):
            images = self._processes.gather_object([None] * len(inputs))
            if any(images):
                self._logs["images"].extend(images)
        return batch

    def _calculate_rewards(
        self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any
    ) -> Tensor:
        """The ring's ranks share a reward model's rows. A function runs where the rollouts ran."""
        batch = inputs, prompts, completions, completion_ids_list
        functions = [
            self._scores_of_model(index, batch) if isinstance(function, nn.Module) else function
            for index, function in enumerate(self.reward_funcs)
        ]
        rewards = self._for_own_rows(
            lambda: self._stock_rewards(batch, self._own.rows, reward_funcs=functions)
        )
        metrics = {name: list(map(float, values)) for name, values in self._pending_metrics.items()}
        own = _Judgement(rewards or [], self._pending_extra_logs, metrics)
        parts = self._processes.from_own_ring(own)
        self._merge_logs(parts)
        whole = torch.tensor(joined(part.rewards for part in parts), device=self.accelerator.device)
        return self._processes.gather(whole)

    def _merge_logs(self, parts: list[_Judgement]) -> None:
        """TRL will log what is pending on each ring's first rank, so that must cover the whole batch."""
        for name in {name for part in parts for name in part.columns}:
            columns = (part.columns.get(name, [None] * len(part.rewards)) for part in parts)
            self._pending_extra_logs[name] = joined(columns)
        for name in {name for part in parts for name in part.metrics}:
            self._pending_metrics[name] = joined(part.metrics.get(name) for part in parts)

    def _scores_of_model(self, index: int, batch: tuple[list[Any], ...]) -> Callable[..., list[float]]:
        """Run one reward model on the batch, and return a reward function that repeats its scores."""
        model, part = self.reward_funcs[index], even_part(len(batch[0]), self.ring.rank, self.ring.size)
        alone = {name: [getattr(self, name)[index]] for name in internals.PER_REWARD}
        if any(ATTRIBUTE in vars(module) and getattr(module, ATTRIBUTE).ring for module in model.modules()):
            scores = self._stock_rewards(batch, slice(None), **alone)  # It splits a batch over a ring itself.
        elif part.start < part.stop:
            scores = self._from_owners(self._stock_rewards(batch, part, **alone))
        else:
            if any(map(is_sharded, model.parameters())):  # Its weights need all ranks.
                self._stock_rewards(batch, slice(1), **alone)
            scores = self._from_owners(None)
        return lambda **_: [score for (score,) in scores[self._own.rows]]

    def _stock_rewards(self, batch: tuple[list[Any], ...], rows: slice, **attributes: Any) -> Rewards:
        """What TRL computes for these rows on one device, if the trainer has these `attributes`."""
        with patch.multiple(self, **attributes), internals.replaced(self, gather=lambda rewards: rewards):
            return super()._calculate_rewards(*(column[rows] for column in batch)).tolist()


class GRPOTrainer(_GroupMixin, trl.GRPOTrainer):
    """TRL's GRPOTrainer, with `ring=` and `spread_by=`. Each ring counts as one device."""


class RLOOTrainer(_GroupMixin, trl.RLOOTrainer):
    """TRL's RLOOTrainer, with `ring=` and `spread_by=`. Each ring counts as one device."""


@dataclass
class GRPOConfig(AnySizeMixin, trl.GRPOConfig):
    """TRL's GRPOConfig, which leaves it to the trainer to check a given `generation_batch_size`."""


@dataclass
class RLOOConfig(AnySizeMixin, trl.RLOOConfig):
    """TRL's RLOOConfig, which leaves it to the trainer to check a given `generation_batch_size`."""
