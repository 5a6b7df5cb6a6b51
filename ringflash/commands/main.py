"""The `ringflash` command.

A command is a module with a frozen dataclass `Options` and a function `main(options)`. Each field
becomes a flag, with the string below it as its help. A field `ranks` starts that many processes.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NamedTuple

from ringflash.base import textfiles
from ringflash.commands import launch
from ringflash.distributed import faults, launchers


class Command(NamedTuple):
    module: str
    summary: str
    options: str | None = None  # The module of `Options`, if `module` is too slow for a launcher to import.
    takes_recipe: bool = False
    starts_ranks: bool = True
    reports_progress: bool = False  # from its start, since the imports alone can take a minute


COMMANDS = {
    "train": Command(
        "train.run", "Train or fine-tune a model.", "train.options", takes_recipe=True, reports_progress=True
    ),
    "data": Command(
        "train.preview", "Show what a run would read and learn.", takes_recipe=True, starts_ranks=False
    ),
    "export": Command("export", "Export a checkpoint as a model or an adapter."),
    "eval": Command(
        "eval.command",
        "Measure the loss by position, and retrieval.",
        "eval.options",
        takes_recipe=True,
        reports_progress=True,
    ),
    "generate": Command("generate.command", "Continue a long prompt."),
    "plan": Command("plan.command", "Predict a job's time, traffic and memory.", takes_recipe=True),
    "tune": Command("tune", "Find the best tiles for this GPU."),
    "doctor": Command("doctor.command", "Check the versions, GPUs, kernels and links."),
    "verify": Command(
        "verify.command", "Check that a model's gradients on a ring are exact.", takes_recipe=True
    ),
    "bench kernels": Command("bench.kernels", "Time attention on one GPU."),
    "bench ring": Command("bench.ring", "Time attention over a ring."),
    "bench sampling": Command("bench.sampling", "Time the sampled backward pass on a real model."),
    "bench recurrence": Command("bench.recurrence", "Time a recurrent layer over a ring."),
    "bench plan": Command("bench.plan", "Time the wait for a large ring's plan."),
    "bench train": Command("bench.train", "Time a training step."),
    "bench interfaces": Command("bench.interfaces", "Time that step in TRL and in ringflash train."),
    "bench memory": Command("bench.memory", "Measure a rank's memory on a ring."),
    "bench dpo": Command("bench.dpo", "Time a DPO step on a long prompt."),
    "bench grpo": Command("bench.grpo", "Time a GRPO update on a long prompt."),
    "bench decode": Command("bench.decode", "Time decoding."),
    "bench generate": Command("bench.generate", "Time a whole model's generation."),
    "bench accuracy": Command("bench.accuracy", "Measure FP8's error on a real model."),
    "bench monitor": Command("bench.monitor", "Time what monitoring costs."),
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command that `arguments` name, and report bad input in one line."""
    try:
        with launch.ending_cleanly(), faults.supervised(launch.fail_by):
            _run(list(sys.argv[1:] if arguments is None else arguments))
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        launch.fail(str(error) or type(error).__name__)
    except ModuleNotFoundError as error:
        launch.fail(f"{error}. {_remedy(error.name)}")
    except KeyboardInterrupt:
        sys.exit(130)


def _remedy(missing: str | None) -> str:
    if missing == "triton":
        return "It comes with torch's builds for GPUs, which this command needs."
    return 'The commands need: pip install "ringflash[train]"'


def _run(arguments: list[str]) -> None:
    if arguments and arguments[0].startswith("--local_rank="):  # DeepSpeed's launcher adds it.
        del arguments[0]
    if arguments == ["--version"]:
        print("ringflash", metadata.version("ringflash"))
    elif name := _command_name(arguments):
        _run_command(name, arguments[len(name.split()) :])
    else:
        print(_overview())


def _run_command(name: str, flags: list[str]) -> None:
    from ringflash.commands.options import parse

    command = COMMANDS[name]
    options_class = _module(command.options or command.module).Options
    given = parse(options_class, flags, name, command.summary, command.takes_recipe)
    options = options_class(**given)
    ranks = getattr(options, "ranks", None) if command.starts_ranks else None
    if place := launchers.find():
        launch.join(place, given.get("ranks"))
    elif ranks not in (None, 1):
        if command.reports_progress:
            launch.say(f"Starting {ranks} ranks.")
        launch.start(ranks, [*name.split(), *flags])
        return
    if command.reports_progress and launch.is_first_rank():
        launch.say("Importing Transformers.")
    _module(command.module).main(options)


def _module(name: str) -> Any:
    return importlib.import_module(f"ringflash.commands.{name}")


def _command_name(arguments: list[str]) -> str | None:
    """The command that the arguments start with, or None if they only ask for help."""
    for name in COMMANDS:
        if arguments[: len(name.split())] == name.split():
            return name
    words = [word for word in arguments[:2] if word not in ("-h", "--help", "help")]
    if words in ([], ["bench"]):
        return None
    typed = " ".join(words) if words[0] == "bench" else words[0]
    raise ValueError(f"unknown command {typed!r}. {textfiles.suggestion(typed, COMMANDS)}")


def _overview() -> str:
    rows = "\n".join(f"  {name:<18}{command.summary}" for name, command in COMMANDS.items())
    return f"usage: ringflash COMMAND [options]\n\n{rows}\n\nEach command takes --help."
