"""`ringflash doctor`: runs the checks on every rank, and prints their report."""

import os
import platform
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from typing import Annotated

import torch

from ringflash.commands.doctor import kernels, links, nodes
from ringflash.commands.limits import Checked, Limits
from ringflash.distributed import bootstrap, job, launchers
from ringflash.distributed.errors import group_by_value
from ringflash.kernels import choice
from ringflash.ring import Ring

_PACKAGES = ("ringflash", "torch", "triton", "transformers", "deepspeed", "wandb")


@dataclass(frozen=True)
class Options(Checked):
    ranks: int = field(default_factory=lambda: torch.cuda.device_count() or 1)
    """Processes to start on this machine. Default: one a GPU."""
    head_size: Annotated[int, Limits(at_least=1, at_most=1024)] = 128
    """The head size to choose and check the kernels for."""
    timeout: float = 120.0
    """Seconds that a rank waits for another."""


def main(options: Options) -> None:
    ring = Ring(timeout=options.timeout)
    dtype = torch.bfloat16 if ring.device.type == "cuda" else torch.float32
    _section("Versions", dict(_versions()))
    everyone = job.gather(nodes.own_node())
    _section("Job", _job(everyone))
    _section("Devices", _device(ring.device))
    for warning in nodes.warnings(everyone, bootstrap.sharing_gpus()):
        _say(f"  warning: {warning}")
    _section("Back end", {"attention": choice.explain(ring.device, dtype, options.head_size, kernels.GROUP)})
    results = kernels.check_all(ring, dtype, options.head_size)
    _section("Kernels, against float64", results)
    if ring.size > 1:
        lines = links.table(links.measure(ring))
        _say("Links, in GB/s, with all ranks sending at once", *(f"  {line}" for line in lines))
    failed = sorted(
        {name for theirs in job.gather(results) for name in theirs if kernels.failed(theirs[name])}
    )
    if failed:
        raise ValueError(f"{len(failed)} check(s) failed: {', '.join(failed)}.")
    _say("All checks passed.")


def _versions() -> Iterator[tuple[str, str]]:
    yield "Python", platform.python_version()
    for name in _PACKAGES:
        found = next(iter(metadata.distributions(name=name)), None)
        yield name, found.version if found else "not installed"
    if torch.cuda.is_available():
        yield ("CUDA", torch.version.cuda) if torch.version.cuda else ("ROCm", str(torch.version.hip))
        yield "NCCL", ".".join(map(str, torch.cuda.nccl.version()))


def _job(everyone: list[nodes.Node]) -> dict[str, str]:
    launch, machines = launchers.find(), {node.machine for node in everyone}
    variables = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(("NCCL_", "GLOO_", "MASTER_"))
        and not (name == "NCCL_HOSTID" and bootstrap.sharing_gpus())
    }
    launcher = launch.launcher if launch else "none"
    return {"launcher": launcher, "ranks": f"{len(everyone)}, on {len(machines)} node(s)", **variables}


def _device(device: torch.device) -> dict[str, str]:
    found = {"host": socket.gethostname(), "GPU": "none, so ringflash runs on the CPU"}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        found["GPU"] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}"
        found["GPU"] += ", shared by several ranks" if bootstrap.sharing_gpus() else ""
        found["visible GPUs"] = str(torch.cuda.device_count())
    return found


def _section(title: str, ours: dict[str, str]) -> None:
    """Print a line for each entry or, where the ranks differ, one for each of its values."""
    everyone, lines = job.gather(ours), []
    for name in dict.fromkeys(name for theirs in everyone for name in theirs):
        values = group_by_value({rank: theirs.get(name, "none") for rank, theirs in enumerate(everyone)})
        for ranks, value in values:
            lines.append(f"  {name:<19} {value}" + (f" ({ranks})" if len(values) > 1 else ""))
    _say(title, *lines)


def _say(*lines: str) -> None:
    if job.rank() == 0:
        print(*lines, sep="\n", flush=True)
