"""A checkpoint's files, saving in the background, and damage."""

import json
import shutil
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

from ringflash.commands.train.checkpoint import pieces, save
from ringflash.commands.train.engines.base import Engine
from tests import ranks
from tests.commands.train.runs import engine, refusal, saved, settings, train, train_here

STEP = "run/checkpoints/step-00000002"


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-steps")
    train(2, folder, steps=2, save_every=1)
    return folder


@pytest.mark.parametrize("name", ["ddp", "fsdp", "zero2", pytest.param("zero3", marks=pytest.mark.slow)])
def test_each_rank_writes_its_share_of_the_same_state(tmp_path, two_steps, name):
    train(2, tmp_path, steps=2, **engine(name, tmp_path))
    sizes = [sum(x.stat().st_size for x in (tmp_path / STEP).glob(f"rank-0000{rank}-*")) for rank in (0, 1)]
    state = saved(tmp_path / "run", 2, "exp_avg")
    assert sizes == pytest.approx([6 * sum(x.numel() for x in state.values())] * 2, rel=0.1)
    torch.testing.assert_close(state, saved(two_steps / "run", 2, "exp_avg"), rtol=1e-2, atol=1e-5)


def zeros_in_the_values(path):
    with path.open("r+b") as file:
        file.seek(-2000, 2)
        file.write(bytes(1000))


def zeros_at_the_start(path):
    path.write_bytes(bytes(100) + path.read_bytes()[100:])


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("rank-00001-00000.safetensors", zeros_in_the_values),
        ("rank-00000-00003.safetensors", zeros_in_the_values),
        ("rank-00001-00002.safetensors", zeros_at_the_start),
        ("rank-00001-00002.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-4])),
        ("rank-00000-00001.safetensors", lambda path: path.unlink()),
        ("checkpoint.json", zeros_at_the_start),
        ("checkpoint.json", lambda path: path.write_bytes(path.read_bytes().replace(b"silu", b"sil\xff"))),
    ],
)
def test_a_damaged_file_is_named_and_the_checkpoint_before_it_offered(tmp_path, two_steps, file, damage):
    shutil.copytree(two_steps, tmp_path, dirs_exist_ok=True)
    damage(tmp_path / STEP / file)
    message = f"step-00000002/{file} is damaged.* away to resume from .*step-00000001"
    ranks.run(2, refusal, settings(tmp_path, resume=True, keep=1), message)
    assert len(list((tmp_path / "run/checkpoints").iterdir())) == 2


def test_a_later_format_is_not_called_damaged(tmp_path, two_steps):
    shutil.copytree(two_steps, tmp_path, dirs_exist_ok=True)
    (tmp_path / STEP / "checkpoint.json").write_text(json.dumps({"format": 4}))
    ranks.run(
        1, refusal, settings(tmp_path, resume=True), "json has format 4, and this ringflash reads up to 3"
    )


def with_a_slow_disk(options, run):
    """No file is written until step 4 is done. Returns the checkpoints that had a name at each step."""
    write, step, last_step, named = pieces.write, Engine.step, threading.Event(), []

    def counted(*arguments):
        named.append([path.name for path in run.glob("checkpoints/step-*")])
        result = step(*arguments)
        if len(named) == 4:
            last_step.set()
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "write", lambda *given: last_step.wait(60) and write(*given))
        patch.setattr(Engine, "step", counted)
        train_here(options)
    return named


def test_training_goes_on_during_a_save_which_holds_the_state_of_its_own_step(tmp_path, two_steps):
    named = ranks.run(2, with_a_slow_disk, settings(tmp_path, steps=4, save_every=2), tmp_path / "run")
    assert named == [[[]] * 4] * 2
    for kind in ("weight", "exp_avg_sq"):
        torch.testing.assert_close(saved(tmp_path / "run", 2, kind), saved(two_steps / "run", 2, kind))


def with_a_slow_removal(options):
    """No old checkpoint is removed until step 4 begins. Returns whether each removal saw that."""
    remove, step, steps, step_4, waited = save._remove, Engine.step, [], threading.Event(), []

    def counted(*arguments):
        steps.append(None)
        if len(steps) == 4:
            step_4.set()
        return step(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(save, "_remove", lambda old: (old and waited.append(step_4.wait(20)), remove(old)))
        patch.setattr(Engine, "step", counted)
        train_here(options)
    return waited


def test_a_save_does_not_wait_for_an_old_checkpoints_removal(tmp_path):
    [waited] = ranks.run(1, with_a_slow_removal, settings(tmp_path, steps=4, save_every=1, keep=1))
    assert waited == [True] * 3
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000004"]


def with_free_memory(options, free, limit):
    """Returns whether each save was waited for."""
    start, waits = save.Saver.start, []

    def noted(saver, progress, wait):
        waits.append(wait)
        start(saver, progress, wait)

    with pytest.MonkeyPatch.context() as patch:
        if limit == "host":
            patch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free))
        else:
            patch.setattr(save.cgroups, "memory_room", lambda: free)
        patch.setattr(save.Saver, "start", noted)
        train_here(options)
    return waits


@pytest.mark.parametrize(("limit", "copies"), [("host", 0.9), ("cgroup", 0.9), ("cgroup", 1.5)])
def test_a_node_without_room_for_its_ranks_copies_waits_for_each_save(tmp_path, two_steps, limit, copies):
    free = copies * 12 * sum(x.numel() for x in saved(two_steps / "run", 2).values())
    waits = ranks.run(2, with_free_memory, settings(tmp_path, steps=2, save_every=1), free, limit)
    assert waits == [[copies < 1, True]] * 2


def on_disks_of_their_own(options, disks):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(disks[torch.distributed.get_rank()])
        refusal(options, "rank 1 does not see the files that rank 0 writes .* all nodes share")


@pytest.mark.parametrize("exists_there", [False, True])
def test_a_folder_that_is_not_shared_is_refused_before_step_1(tmp_path, exists_there):
    (tmp_path / ("other/run" if exists_there else "other")).mkdir(parents=True)
    ranks.run(2, on_disks_of_their_own, settings(tmp_path, out="run"), [tmp_path, tmp_path / "other"])
    assert not list(tmp_path.glob("run/[!.]*")) and not list(tmp_path.glob("run/.shared*"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp", "zero1", "zero2", "zero3"])
def test_a_run_in_bfloat16_resumes_to_the_bit(tmp_path, name):
    """There, an engine has a rounded copy of each weight, which must follow the one that is restored."""
    given = engine(name, tmp_path) | {"dtype": "bfloat16", "steps": 4, "save_every": 2}
    train(2, tmp_path, **given)
    unbroken = saved(tmp_path / "run", 4)
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000004")
    train(2, tmp_path, **given, resume=True)
    torch.testing.assert_close(saved(tmp_path / "run", 4), unbroken, rtol=0, atol=0)
