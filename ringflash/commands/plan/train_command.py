"""The `ringflash train` command that a projection stands for."""

import json
import math
import shlex
from typing import Any

from ringflash.commands.plan.choices import Choice
from ringflash.commands.plan.options import Options
from ringflash.commands.train import recipe

_SHARED = (
    *("model_config", "trust_remote_code", "allow_untested", "tokens", "lora_rank", "lora_targets"),
    *("deepspeed", "tiled_mlp", "offload", "sampled_backward"),
)


def train_command(choice: Choice, options: Options) -> str:
    """The command, on the last line, after what it cannot say. A recipe's own values are not repeated."""
    job = choice.job
    default_model = None if options.recipe else "meta-llama/Meta-Llama-3-8B"
    values: dict[str, Any] = {"model": options.model or default_model}
    values |= {name: getattr(options, name) for name in _SHARED}
    values |= {"batch": choice.batch, "ring_size": job.ring_size, "head_parallel": job.head_parallel}
    values |= {"engine": {"DDP": "ddp", "FSDP2": "fsdp"}.get(job.engine, "deepspeed"), "checkpointing": True}
    lines, words = ["The figures assume this command, with your --data:"], []
    if options.recipe:
        run, _ = recipe.read(options.recipe)
        values = {name: value for name, value in values.items() if value != getattr(run, name)}
        lines, words = ["The figures assume this command:"], [shlex.quote(options.recipe)]
        if run.deepspeed and not options.deepspeed:
            lines.insert(0, "Take `deepspeed` out of the recipe.")
    else:
        values = {name: value for name, value in values.items() if value}
    if options.window or options.strategy != "balanced":
        lines.insert(0, "train has no --window or --strategy. Set those in the config, or in your own loop.")
    if options.gpus <= options.gpus_per_node:
        command = ["ringflash train", *words, flags_of({"ranks": options.gpus} | values)]
    else:
        each = f"--ntasks-per-node {options.gpus_per_node} --gpus-per-node {options.gpus_per_node}"
        nodes = f"--nodes {math.ceil(options.gpus / options.gpus_per_node)} --ntasks {options.gpus}"
        command = ["srun", nodes, each, "ringflash train", *words, flags_of(values)]
    return "\n".join([*lines, " ".join(command)])


def flags_of(values: dict[str, Any]) -> str:
    """The options as a shell takes them. Those without a value are left out."""
    words = []
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, tuple):
            words += [f"--{flag}", *value]
        elif value:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return shlex.join(words)
