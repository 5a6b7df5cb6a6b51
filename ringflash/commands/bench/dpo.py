"""`ringflash bench dpo`: a DPO step on one pair of answers to a long prompt, beside stock TRL."""

import copy
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import datasets
import trl

from ringflash.commands.bench import trainers
from ringflash.commands.bench.report import report
from ringflash.commands.bench.trainers import as_text, random_ids
from ringflash.commands.limits import Count


@dataclass(frozen=True)
class Options(trainers.TrainerOptions):
    prompt: Count = 32768
    """The tokens of the prompt."""


def main(options: Options) -> None:
    if "packing" in options.peers:
        raise ValueError(
            "--peers packing is for ringflash bench grpo: TRL packs no trees for DPO. Leave it out."
        )
    case = f"a prompt of {options.prompt:,}, 2 answers of {options.answer:,}"
    report("DPO step", trainers.figures(case, partial(_trainer, options), options), options)


def _trainer(options: Options, module: ModuleType, model: Any, arguments: dict[str, Any]) -> Any:
    """Each step includes the reference model's pass. TRL appends the answers' last token, which ends them."""
    lengths = {"prompt": options.prompt, "chosen": options.answer - 1, "rejected": options.answer - 1}
    pair = {name: as_text(random_ids(tokens, seed)) for seed, (name, tokens) in enumerate(lengths.items())}
    return module.DPOTrainer(
        model,
        ref_model=copy.deepcopy(model),
        args=trl.DPOConfig(**arguments, per_device_train_batch_size=1, max_length=None),
        train_dataset=datasets.Dataset.from_list([pair] * arguments["max_steps"]),
        processing_class=trainers.tokenizer(),
    )
