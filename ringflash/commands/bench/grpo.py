"""`ringflash bench grpo`: GRPO's update on a prompt's rollouts, in one micro-batch, beside stock TRL."""

import warnings
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Annotated, Any

import datasets
import trl

from ringflash.commands.bench import trainers
from ringflash.commands.bench.report import report
from ringflash.commands.bench.trainers import as_text, random_ids
from ringflash.commands.limits import Count, Limits


@dataclass(frozen=True)
class Options(trainers.TrainerOptions):
    prompt: Count = 16384
    """The tokens of the prompt."""
    answers: Annotated[int, Limits(at_least=2)] = 8
    """How many answers it has. GRPO compares them, so it needs two or more."""
    turns: Count = 1
    """The turns of each answer, with `answer` tokens in each. Rollouts fork in two between turns."""


def main(options: Options) -> None:
    turns = f"{options.turns} turns of " if options.turns > 1 else ""
    rows = options.answers * (options.prompt + options.turns * options.answer)
    tree = options.prompt + options.answer * len({x for path in _paths(options) for x in path})
    case = f"a prompt of {options.prompt:,}, {options.answers} answers of {turns}{options.answer:,}"
    case += f", whose tree has 1/{rows / tree:.2f} of the tokens"
    report("GRPO update", trainers.figures(case, partial(_trainer, options), options), options)


def _paths(options: Options) -> list[list[int]]:
    """For each answer, a number for each of its turns. Answers that share a turn have the same one."""
    last = options.turns - 1
    return [
        [1 + turn + options.turns * (answer >> (last - turn)) for turn in range(options.turns)]
        for answer in range(options.answers)
    ]


def _trainer(options: Options, module: ModuleType, model: Any, arguments: dict[str, Any]) -> Any:
    """The answers are fixed. They are fetched and scored once, in the step that is not timed."""
    prompt = random_ids(options.prompt, 0)
    texts = (
        [token for turn in path for token in random_ids(options.answer, turn)] for path in _paths(options)
    )
    answers = [[*text[:-1], 0] for text in texts]

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        return {"prompt_ids": [prompt] * len(prompts), "completion_ids": answers, "logprobs": None}

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [float(n) for n in range(len(completions))]

    config = trl.GRPOConfig(
        **arguments,
        per_device_train_batch_size=options.answers,
        num_generations=options.answers,
        num_iterations=arguments["max_steps"],
        max_completion_length=options.turns * options.answer,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using 'rollout_func'")
        return module.GRPOTrainer(
            model,
            reward_funcs=reward,
            args=config,
            train_dataset=datasets.Dataset.from_list([{"prompt": as_text(prompt)}]),
            processing_class=trainers.tokenizer(),
            rollout_func=rollout,
        )
