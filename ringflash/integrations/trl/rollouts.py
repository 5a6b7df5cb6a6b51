"""What GRPO, RLOO and distillation share: each completion's rollout runs once, on one rank of its ring.

TRL's own code runs on every rank, for the ring's whole batch. Where it would call the user's code, a rank
calls that for its own rows alone, and then the ranks exchange the results. All ranks share the sampling.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import count
from typing import Any, Literal, TypeVar
from unittest.mock import patch

import torch

from ringflash.integrations.hf.patching import by_name
from ringflash.integrations.hf.record import required_record
from ringflash.integrations.trl import internals
from ringflash.integrations.trl.rows import OwnRows, cut, joined
from ringflash.integrations.trl.sampling import SharedSampling
from ringflash.integrations.trl.trainers import TRLMixin

T = TypeVar("T")
Example = dict[str, Any]  # a row of the dataset

_MODEL_INPUTS = ("prompt", "image", "images")  # the columns that must be equal on a ring's ranks
_TRAINED_ON = ("prompt_ids", "completion_ids", "logprobs", "env_mask")  # of what a rollout_func returns


class RolloutMixin(TRLMixin):
    """Adds `spread_by`, which says where the user's rollouts, tools, environments and rewards run.

    By default they run on a ring's first rank, for its whole batch, just as on one device. With "group" or
    "completion", each rank runs them for a part of the batch, which is cut between those.
    """

    # Not every trainer has these.
    rollout_func: Callable[..., dict[str, Any]] | None = None
    environment_factories: dict[str | None, Callable[[], Any]] | None = None
    environments: list[Any] | None = None

    _own: OwnRows  # of the batch that is being sampled

    def __init__(
        self, *args: Any, spread_by: Literal["group", "completion"] | None = None, **kwargs: Any
    ) -> None:
        if spread_by not in (None, "group", "completion"):
            raise ValueError(f'spread_by is {spread_by!r}, but must be "group", "completion" or None.')
        self._spread_by = spread_by
        super().__init__(*args, **kwargs)

    @property
    def _group_size(self) -> int:
        """How many completions a prompt gets."""
        return 1

    @cached_property
    def _sampling(self) -> SharedSampling:
        return SharedSampling(self, super()._generate_single_turn)

    @contextmanager
    def _ring_step(self) -> Iterator[None]:
        between_rings = internals.replaced(
            self,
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

    def _generate_and_score_completions(self, inputs: list[Example]) -> Any:
        rows = len(inputs)
        unit = {None: rows, "group": self._group_size, "completion": 1}[self._spread_by]
        self._own = OwnRows.of(self.ring, rows, unit, offset=self._processes.index * rows)
        # A dataset's transform may draw random numbers, which differ between the ranks.
        own = [{name: x[name] for name in _MODEL_INPUTS if name in x} for x in inputs[self._own.rows]]
        inputs = [x | agreed for x, agreed in zip(inputs, self._from_owners(own), strict=True)]
        with self._only_own_environments():
            return super()._generate_and_score_completions(inputs)

    def _generate(self, prompts: list[Any]) -> Any:
        if self.environments:  # Their resets have added to the prompts, which the caller goes on to use.
            prompts[:] = self._from_owners(prompts[self._own.rows])
        roll_out = self.rollout_func and partial(self._roll_out, self.rollout_func)
        with patch.object(self, "rollout_func", roll_out):
            return super()._generate(prompts)

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        arguments = by_name(super()._generate_single_turn, args, kwargs)
        if self._sampling.is_running:  # This turn belongs to one rank's rollouts.
            return self._sampling.turn(arguments)
        # All ranks come here for the first turn. A tokenizer may draw random numbers, so the first rank's
        # tokens replace those of the others.
        result = self._sampling.run(
            lambda: None if self.ring.rank else self._sampling.turn(arguments),
            leaves_ranks_idle=self.ring.size > 1,
        )
        prompt_ids = arguments["prompt_ids"]
        prompt_ids[:], result = self._processes.from_first_rank((prompt_ids, result))
        return result

    def _tool_call_loop(
        self, prompts: Any, prompt_ids: Any, completion_ids: Any, completions: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """TRL's loop sees no calls in other ranks' completions, and so leaves them alone."""
        completions = [x if row in self._own else [{}] for row, x in enumerate(completions)]
        loop = partial(
            super()._tool_call_loop, prompts, prompt_ids, completion_ids, completions, *args, **kwargs
        )
        with internals.replaced(self, gather_object=list):  # It asks whether other ranks still call tools.
            return self._from_owners(cut(self._for_own_rows(loop), self._own.rows))

    def _roll_out(self, function: Callable[..., dict[str, Any]], prompts: list[Any], trainer: Any) -> Any:
        """Further fields are for the rewards, which run on the same rank. So they are not sent."""
        own = self._for_own_rows(partial(function, prompts[self._own.rows], trainer)) or {}
        shared = {name: _as_lists(x) for name, x in own.items() if name in _TRAINED_ON}
        parts = self._processes.from_own_ring(shared)
        if any(part and part.keys() != parts[0].keys() for part in parts):
            raise ValueError(
                "rollout_func returned different fields for different parts of a batch: "
                f"{[list(part) for part in parts if part]}. Return the same ones for all prompts."
            )
        before = [None] * self._own.rows.start
        output = {name: before + x if isinstance(x, list) else x for name, x in own.items()}
        return output | {name: joined(part.get(name) for part in parts) for name in parts[0]}

    def _for_own_rows(self, action: Callable[[], T]) -> T | None:
        """Run the user's code, unless this rank has no rows. To that code, this rank is a device."""
        environments = self.environments and self.environments[self._own.rows]
        with patch.object(self, "environments", environments), ExitStack() as stack:
            for model in self._models:
                stack.enter_context(required_record(model, type(self).__name__).using_ring(None))
            if self._spread_by:
                stack.enter_context(self._processes.rank_by_rank())
            elif self.ring.data_size == 1:
                stack.enter_context(self._processes.alone())
            return self._sampling.run(lambda: action() if self._own else None, self._own.leaves_ranks_idle)

    def _from_owners(self, own: Any) -> Any:
        """The result for the ring's whole batch, from that for this rank's rows."""
        return joined(self._processes.from_own_ring(own))

    @contextmanager
    def _only_own_environments(self) -> Iterator[None]:
        """Give TRL empty pools, so that it asks a factory for each row's environment in turn."""
        if self.environment_factories is None:
            yield
            return
        factories, pools, rows = self.environment_factories, self._environment_pool, count()
        unused = {name: pool[::-1] for name, pool in pools.items()}

        def draw(name: str | None) -> Any:
            if next(rows) not in self._own:
                return _OnAnotherRank()
            if unused[name]:
                return unused[name].pop()
            pools[name].append(factories[name]())
            return pools[name][-1]

        with patch.multiple(
            self,
            environment_factories={name: partial(draw, name) for name in factories},
            _environment_pool={name: [] for name in pools},
        ):
            yield


def _as_lists(rows: Any) -> list[Any] | None:
    """A tensor must not be sent, since it would arrive on the sender's GPU."""
    return None if rows is None else [row.tolist() if isinstance(row, torch.Tensor) else row for row in rows]


class _OnAnotherRank:
    """Stands for the environment of a row that another rank rolls out."""

    def reset(self, /, **_: Any) -> None:
        pass
