"""Timing a TRL trainer's steps, ours beside the stock one."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import tokenizers
import torch
import transformers
import trl
from torch.nn.attention import sdpa_kernel

from ringflash.commands.bench import models
from ringflash.commands.bench.baselines import SDPA_KERNELS
from ringflash.commands.bench.report import Figure
from ringflash.commands.bench.timing import default_device, synchronize
from ringflash.commands.limits import Count
from ringflash.integrations import trl as ours
from ringflash.integrations.hf import split

_WORDS = 64  # The text uses the first ids of the model's vocabulary, which changes no time. 0 ends it.
_AGREEMENT = 0.03  # of the first step's entropy and gradient norm

# From the module of trainers, the model and the arguments that all trainers take, to a trainer.
TrainerMaker = Callable[[ModuleType, Any, dict[str, Any]], Any]


@dataclass(frozen=True)
class TrainerOptions(models.ModelOptions):
    answer: Count = 1024
    """The tokens of each answer."""
    steps: Count = 3
    """The timed steps. They follow one that is not."""
    peers: tuple[Literal["cudnn", "flash", "packing", "unshared", "none"], ...] = ("cudnn", "flash")
    """The SDPA kernels that stock TRL runs on; for GRPO, the prefix trees of TRL's AsyncGRPOTrainer; and
    ringflash without prefix trees."""


class _Entrant(NamedTuple):
    name: str
    trainers: ModuleType
    setting: AbstractContextManager[object] = nullcontext()


class Run(NamedTuple):
    seconds: float
    first_log: dict[str, float]


def figures(case: str, make: TrainerMaker, options: TrainerOptions) -> Iterator[Figure]:
    """Each entrant has the GPU's memory to itself, and starts from the same weights and tokens."""
    on_gpu = default_device().type == "cuda"
    baselines = [name for name in options.peers if name != "none" and (on_gpu or name != "cudnn")]
    first_steps = {}
    for entrant in map(_entrant, ("ringflash", *baselines)):
        name = entrant.name
        outcome = models.within_memory(partial(_train, entrant, make, options), f"{case}: {name}")
        if outcome is None:
            continue
        run, gib = outcome
        # The first loss is the same for any model, so the gradient and the entropy are compared.
        first_steps[name] = {metric: run.first_log[metric] for metric in ("grad_norm", "entropy")}
        models.check_first_steps(case, first_steps, _AGREEMENT)
        yield Figure(case, name, "steps/minute", 60 / run.seconds)
        if on_gpu:
            yield Figure(case, name, "peak GiB", gib)


def tokenizer() -> Any:
    """A tokenizer that turns the output of `as_text` back into its ids."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{n}>": n for n in range(_WORDS)}, "<0>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<0>", pad_token="<0>")


def random_ids(tokens: int, seed: int) -> list[int]:
    return torch.randint(1, _WORDS, (tokens,), generator=torch.Generator().manual_seed(seed)).tolist()


def as_text(ids: list[int]) -> str:
    return "".join(f"<{n}> " for n in ids)


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.moments: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        synchronize()
        self.moments.append(time.perf_counter())

    def seconds(self) -> float:
        """The median step, without the first."""
        return statistics.median(end - start for start, end in pairwise(self.moments))


def _entrant(name: str) -> _Entrant:
    if name == "packing":
        from ringflash.commands.bench import tree_packing

        return _Entrant(
            f"TRL's packing, {tree_packing.kernel_name()}", tree_packing, tree_packing.local_kernel()
        )
    if name == "unshared":
        return _Entrant("ringflash, unshared", ours, patch.object(split, "find_prefixes", return_value=None))
    if name == "ringflash":
        return _Entrant(name, ours)
    return _Entrant(f"stock TRL, {name}", trl, sdpa_kernel(SDPA_KERNELS[name]))


def _train(entrant: _Entrant, make: TrainerMaker, options: TrainerOptions) -> Run:
    model = models.random_model(models.LLAMA_1B, options.model, options.layers)
    with entrant.setting:
        return timed(partial(make, entrant.trainers, model), options.steps)


def timed(make: Callable[[dict[str, Any]], Any], steps: int) -> Run:
    """Train with the trainer that `make` builds from the common arguments."""
    stopwatch, on_gpu = Stopwatch(), default_device().type == "cuda"
    with tempfile.TemporaryDirectory() as folder:
        arguments = {
            "output_dir": folder,
            "max_steps": steps + 1,
            "bf16": on_gpu,
            "use_cpu": not on_gpu,
            "pad_to_multiple_of": None,  # TRL pads on Hopper, and a mask would cost stock its causal kernels.
        }
        arguments |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        trainer = make(arguments)
        trainer.add_callback(stopwatch)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return Run(stopwatch.seconds(), trainer.state.log_history[0])
