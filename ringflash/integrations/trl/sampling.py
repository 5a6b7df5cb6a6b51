"""Sampling with all ranks, for rollouts that run on only some of them.

A rank that runs a rollout samples whenever it likes. Yet that should use every GPU, and vLLM and sharded
weights even need all ranks in each call. So each call becomes a request, and the ranks meet in rounds. In a
round they serve all requests of one kind. A rank that has no rollout left serves until nobody asks any more.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor
from trl.models import unwrap_model_for_generation

from ringflash.base.weights import is_sharded
from ringflash.distributed import job
from ringflash.integrations.hf.patching import Arguments, Forward, by_name
from ringflash.integrations.trl import internals
from ringflash.integrations.trl.rows import cut, even_part, joined

T = TypeVar("T")
Images = list[Any] | None  # those of one prompt

_COLLECTIVES = (
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather",
    "reduce",
    "scatter",
)
_is_in_round = ContextVar("is_in_round", default=False)


class _Prompts(NamedTuple):
    """A request for completions. The prompts of all such requests are divided evenly among all ranks.

    Attributes:
        goes_to_vllm: whether it is a call of vLLM itself, and not of the trainer's method for one turn.
    """

    rows: list[tuple[list[int], Images]]
    num_generations: int
    goes_to_vllm: bool

    @property
    def kind(self) -> object:
        return self.num_generations, self.goes_to_vllm


class _Generate(NamedTuple):
    """A call of `model.generate` on sharded weights. The ranks that make none must run the same layers."""

    tensors: dict[str, Tensor]

    @property
    def kind(self) -> object:
        return sorted(self.tensors)  # Calls with images run other layers than those without.


class SharedSampling:
    """Serves one trainer's sampling. `stock_turn` is TRL's method that samples one turn on one rank."""

    def __init__(self, trainer: Any, stock_turn: Forward) -> None:
        self._trainer, self._stock_turn = trainer, stock_turn
        self._lock = threading.Lock()  # A rollout may sample from several threads.
        self.is_running = False

    def run(self, action: Callable[[], T], leaves_ranks_idle: bool) -> T:
        """Run `action`, which differs between ranks and may sample. All ranks of the job call this."""
        with self._diverted(leaves_ranks_idle):
            result = action()
            with self._rounds_until(None):
                return result

    def turn(self, arguments: Arguments) -> Any:
        """The trainer's turn for these arguments, within `run`."""
        images = arguments["images"]
        takes_any_rows = not (self._has_sharded_weights or internals.TURN_PIXELS in arguments)
        if any(images or ()) and not (self._trainer.use_vllm or takes_any_rows):
            return self._stock_turn(**arguments)
        return self._sample(arguments["prompt_ids"], images, arguments.get("num_generations", 1), False)

    @property
    def _model(self) -> Any:
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    @property
    def _has_sharded_weights(self) -> bool:
        return self._trainer.is_fsdp_enabled or any(map(is_sharded, self._model.parameters()))

    @contextmanager
    def _diverted(self, leaves_ranks_idle: bool) -> Iterator[None]:
        """Turn the calls that need all ranks into requests, and refuse any other collective."""
        trainer = self._trainer
        targets: list[tuple[Any, str, Forward]] = []
        if trainer.use_vllm:
            targets.append((trainer.vllm_generation, "generate", self._vllm_generate))
        if self._has_sharded_weights:
            targets.append((self._model, "generate", self._model_generate))
            targets.append(internals.UNWRAPPING_WITHOUT_GATHERING)
        if leaves_ranks_idle:
            names = [name for name in vars(dist) if name.startswith(_COLLECTIVES)]
            targets += [(dist, name, _refuse) for name in names if inspect.isfunction(getattr(dist, name))]
        with patch.object(self, "is_running", True), ExitStack() as stack:
            for owner, name, ours in targets:
                stack.enter_context(
                    patch.object(owner, name, partial(self._divert, ours, getattr(owner, name)))
                )
            yield

    def _divert(self, ours: Forward, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if _is_in_round.get() or not self.is_running:  # A module that was imported meanwhile may keep this.
            return stock(*args, **kwargs)
        return ours(stock, *args, **kwargs)

    @contextmanager
    def _rounds_until(self, request: _Prompts | _Generate | None) -> Iterator[list[Any]]:
        """Serve other ranks until it is this request's turn or, without one, until nobody asks any more.

        Yields each rank's request of the same kind, or None.
        """
        own_gpu = torch.accelerator.device_index(self._trainer.ring.device.index)  # A new thread has GPU 0.
        with self._lock, own_gpu, ExitStack() as stack:
            stack.callback(_is_in_round.reset, _is_in_round.set(True))
            while True:
                requests: list[Any] = job.gather(request)
                first = next(filter(None, requests), None)
                if first is None:
                    break
                requests = [x if x and x.kind == first.kind else None for x in requests]
                if requests[job.rank()]:
                    break
                if isinstance(first, _Prompts):
                    self._serve(requests)
                else:
                    self._keep_pace(first)
            yield requests

    def _vllm_generate(
        self, _: Forward, prompts: Any, images: Any, num_generations: int, profiler: Any = None
    ) -> Any:
        with profiler or nullcontext():
            return self._sample(prompts, images, num_generations, True)

    def _sample(self, prompt_ids: Any, images: Any, num_generations: int, goes_to_vllm: bool) -> Any:
        rows = list(zip(prompt_ids, images or [None] * len(prompt_ids), strict=True))
        with self._rounds_until(_Prompts(rows, num_generations, goes_to_vllm)) as requests:
            start = sum(len(x.rows) for x in requests[: job.rank()] if x)
            return cut(self._serve(requests), slice(start, start + len(rows)))

    def _serve(self, requests: list[_Prompts | None]) -> Any:
        """Sample this rank's part of the requests' rows, and return the result for all of them."""
        first, rows = next(filter(None, requests)), joined(x and x.rows for x in requests)
        group = first.num_generations
        if len(rows) % group or any(row != rows[i - i % group] for i, row in enumerate(rows)):
            group = 1  # vLLM's server would answer only the first prompt of each group.

        def sample(part: list[tuple[list[int], Images]]) -> Any:
            prompt_ids, images = [ids for ids, _ in part], [images for _, images in part]
            arguments = prompt_ids, images if any(images) else None, group
            if first.goes_to_vllm:
                return self._trainer.vllm_generation.generate(*arguments)
            return internals.sample_turn(self._stock_turn, *arguments)

        own, result = rows[even_part(len(rows), job.rank(), job.size())], None
        if own or self._trainer.use_vllm:
            result = sample(own)
        elif self._has_sharded_weights:
            sample(rows[:1])
        return joined(job.gather(result))

    def _model_generate(self, stock: Forward, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(["inputs"], args, strict=False)) | kwargs  # FSDP2's wrapper hides the names.
        tensors = {name: x.cpu() for name, x in arguments.items() if isinstance(x, Tensor)}
        with self._rounds_until(_Generate(tensors)), self._gathered_weights():
            return stock(*args, **kwargs | {"synced_gpus": True})

    def _keep_pace(self, request: _Generate) -> None:
        """With `synced_gpus`, a rank that has finished goes on running the model until all have."""
        tensors = send_to_device(request.tensors, self._trainer.accelerator.device)
        with self._gathered_weights():
            self._model.generate(**tensors, max_new_tokens=1, synced_gpus=True)

    def _gathered_weights(self) -> Any:
        trainer = self._trainer
        return unwrap_model_for_generation(
            trainer.model_wrapped,
            trainer.accelerator,
            gather_deepspeed3_params=trainer.args.ds3_gather_for_generation,
            gradient_checkpointing_kwargs=trainer.args.gradient_checkpointing_kwargs,
        )


def _refuse(collective: Forward, *args: Any, **kwargs: Any) -> Any:
    """Raise for a collective of all ranks, which would meet the idle ranks' messages or wait for ever."""
    is_of_all = dist.get_world_size(by_name(collective, args, kwargs).get("group")) == job.size()
    if not is_of_all or threading.current_thread() is not threading.main_thread():  # as for a background save
        return collective(*args, **kwargs)
    raise ValueError(
        f"A rollout, tool or reward function called torch.distributed.{collective.__name__}, or ran sharded "
        "weights outside `generate`. That needs all ranks, but the function runs once for a completion, so "
        'some ranks are not in it. Remove the call, or pass spread_by="completion" to the trainer and sample '
        "at least as many completions at once as there are ranks."
    )
