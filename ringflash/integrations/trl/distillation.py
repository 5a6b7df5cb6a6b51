"""TRL's distillation on rings. Each rank takes the divergence of the student's tokens that it holds.

TRL slices both models' hidden states, and hands them to its loss. Here it gets their addresses in their
place: for each token, the rank that holds it and where. The loss then looks up what is left of them. So no
rank has all hidden states, and the two models' tokens may be divided in different ways.
"""

from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import trl
from torch import Tensor, nn

from ringflash.distributed.signatures import MessageTag
from ringflash.integrations.hf.call import ModelCall
from ringflash.integrations.hf.head.totals import ring_total, total_loss
from ringflash.integrations.hf.hooks import Hooks
from ringflash.integrations.hf.patching import by_name, replaced_call
from ringflash.integrations.hf.record import Record, required_record
from ringflash.integrations.hf.trainer.processes import StepAccelerator
from ringflash.integrations.trl import internals
from ringflash.integrations.trl.rollouts import RolloutMixin
from ringflash.ring import Ring
from ringflash.ring.batch.prefixes import copies_of


class DistillationTrainer(RolloutMixin, trl.DistillationTrainer):
    """TRL's DistillationTrainer, with `ring=` and `spread_by=`. Each ring counts as one device."""

    _shards: list[Tensor] | None = None  # Within the loss: the student's hidden states, then a teacher's.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for teacher in self.teacher_models.values():
            self._enable_frozen(teacher)
        self._logs: dict[str, Any] = {  # They keep one step's completions, which TRL has counted by ranks.
            name: deque(maxlen=log.maxlen // self.ring.size) for name, log in self._logs.items()
        }

    @property
    def _models(self) -> list[nn.Module]:
        return [self.model, *self.teacher_models.values()]

    def get_train_dataloader(self) -> Any:
        with patch.object(self, "accelerator", StepAccelerator(self.accelerator, self._processes)):
            return super().get_train_dataloader()

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        """TRL logs the rewards of the environments that it sees, but some may be on other ranks."""
        with patch.object(self, "_env_reward_types", []):
            batch = super()._generate_and_score_completions(inputs)
        metrics = self._metrics["train" if self.model.training else "eval"]
        for kind in self._env_reward_types:
            own = self._from_owners(self._for_own_rows(partial(self._own_rewards, kind)))
            rewards = torch.tensor(self._processes.gather_object(own))
            metrics[f"rewards/{kind.__name__}/mean"].append(rewards.nanmean().item())
            metrics[f"rewards/{kind.__name__}/std"].append(internals.nanstd(rewards).item())
        return batch

    def _own_rewards(self, kind: Any) -> list[float]:
        assert self.environments
        rewards = [x.get_reward() if type(x) is kind else None for x in self.environments]
        return [torch.nan if reward is None else float(reward) for reward in rewards]

    def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with (
            patch.object(self, "_shards", []),
            internals.replaced(self, _chunked_divergence_loss=self._divergence),
        ):
            return super()._compute_loss(*args, **kwargs)

    def _get_last_hidden_state(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """Within the loss, keep this rank's hidden states, and return all tokens' addresses."""
        stock, shards = partial(super()._get_last_hidden_state, model, *args, **kwargs), self._shards
        if shards is None:
            return stock()
        record = required_record(model, type(self).__name__)

        def backbone(**inputs: Any) -> Any:
            replacement.close()
            outputs, addresses = _run_on_shard(record, self.ring, inputs)
            del shards[1:]  # An earlier teacher's have been used.
            shards.append(outputs.last_hidden_state[0])
            return type(outputs)(last_hidden_state=addresses)

        with ExitStack() as replacement:
            replacement.enter_context(replaced_call(record.parts.model.base_model, backbone))
            return stock()

    def _divergence(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        """TRL's loss, its sum of entropies and its count of tokens, for the whole batch on every rank."""
        assert self._shards
        ring, arguments = self.ring, by_name(internals.divergence_loss, args, kwargs)
        is_scored = arguments["completion_mask"] != 0
        of_student = arguments["student_hidden_states"][is_scored][:, 0]
        of_teacher = arguments["teacher_hidden_states"][is_scored][:, 0]
        student = copies_of(self._shards[0], of_student[of_student % ring.size == ring.rank] // ring.size)
        teacher = _fetch(ring, self._shards[1], of_teacher, to=of_student % ring.size)
        parts = required_record(self.model, type(self).__name__).parts

        def own_share(student: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            own = {
                "student_hidden_states": student[None],
                "teacher_hidden_states": teacher[None],
                "completion_mask": is_scored.new_ones(1, len(student)),
                "student_lm_head_weight": parts.head.weight,  # The engine has gathered it by now.
                "student_lm_head_bias": parts.head.bias,
            }
            return internals.divergence_loss(**arguments | own)

        loss, entropy, _ = Hooks(parts.head_modules).with_weights(own_share, student)
        return total_loss(loss, ring), ring_total(entropy, ring, "sum the entropies"), is_scored.sum()


def _run_on_shard(record: Record, ring: Ring, inputs: dict[str, Any]) -> tuple[Any, Tensor]:
    """The backbone's outputs for this rank's tokens, and the addresses of all, (rows, tokens, 1).

    An address is the token's place in its shard times the ring's size, plus the rank that holds it.
    """
    backbone = record.parts.model.base_model
    call = ModelCall(record, backbone.forward, inputs)
    with call.split_hook():
        outputs = backbone(**call.backbone_inputs())
    hidden = outputs.last_hidden_state
    own = torch.arange(hidden.shape[1], device=hidden.device) * ring.size + ring.rank
    return outputs, call.split.layout.restore(own[None, :, None])


def _fetch(ring: Ring, shard: Tensor, addresses: Tensor, to: Tensor) -> Tensor:
    """Send the state at each address `to` a rank, and return those for this rank, in their order."""
    holders = addresses % ring.size
    sends = [
        shard[addresses[(holders == ring.rank) & (to == peer)] // ring.size] for peer in range(ring.size)
    ]
    sources = holders[to == ring.rank]
    received = shard.new_empty(len(sources), shard.shape[-1])
    receives = received.split(sources.bincount(minlength=ring.size).tolist())
    ring.comm.all_to_all(sends, receives, MessageTag.of("send the teacher's hidden states"))
    return torch.empty_like(received).index_copy_(0, sources.argsort(stable=True), received)
