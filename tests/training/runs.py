"""Short runs of `ringflash train` on a tiny model: in the tests' own ranks, or as a real command."""

import inspect
import json
import os
import socket
import subprocess
import sys
import textwrap
import time

import pytest

from ringflash.training.options import Options
from tests import ranks

TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
ZERO_BUCKETS = {"reduce_bucket_size": 65536, "allgather_bucket_size": 65536}


def settings(folder, **changes):
    """The options of a run in `folder`, where its data is written too."""
    data = folder / "data"
    if not data.exists():
        data.mkdir(parents=True)
        for name, function in inspect.getmembers(textwrap, inspect.isfunction):
            (data / f"{name}.txt").write_text(inspect.getsource(function))
    given = {"model_config": TINY, "data": (str(data),), "out": str(folder / "run"), "engine": "ddp"}
    return (
        given
        | {
            "tokens": 96,
            "batch": 2,
            "steps": 6,
            "warmup": 2,
            "lr": 0.01,
            "dtype": "float32",
            "backend": "eager",
        }
        | changes
    )


def zero(folder, stage):
    path = folder / f"zero{stage}.json"
    path.write_text(json.dumps({"zero_optimization": {"stage": stage, **ZERO_BUCKETS}}))
    return {"engine": "deepspeed", "deepspeed": str(path)}


def train_here(options):
    """Starting W&B takes seconds, so these runs do without."""
    from ringflash.monitor.sinks import wandb
    from ringflash.training.run import run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wandb, "_serve", lambda *_: None)
        run(Options(**options))


def train(size, folder, **changes):
    """The run's rows of metrics."""
    options = settings(folder, **changes)
    ranks.run(size, train_here, options)
    return rows(options["out"])


def rows(run):
    """The last line of each step."""
    with open(f"{run}/metrics.jsonl") as file:
        return list({row["step"]: row for row in map(json.loads, file)}.values())


def column(rows, name="loss"):
    return [row[name] for row in rows]


def recipe(folder, **changes):
    path = folder / "recipe.yaml"
    path.write_text(json.dumps(settings(folder, **changes)))
    return str(path)


def start(*arguments, folder=None, torchrun=(), **environment):
    """`ringflash ARGUMENTS`, with both of its outputs in one pipe."""
    launcher = ["-m", "torch.distributed.run", *torchrun] if torchrun else []
    return subprocess.Popen(
        [sys.executable, *launcher, "-m", "ringflash", *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TRITON_INTERPRET": "0"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(job, status=0):
    try:
        output = job.communicate(timeout=280)[0]
    finally:
        job.kill()
    assert job.returncode == status, output
    return output


def wait_for(condition, job=None, seconds=200):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert job is None or job.poll() is None, job.communicate()[0]
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
