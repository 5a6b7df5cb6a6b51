"""Which back end runs, and what happens when `hopper` cannot be trusted."""

import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import ringflash
from ringflash.kernels import choice, eager, portable, tuning
from tests import calls
from tests.reference import HOPPER, inputs


def forget():
    for cached in (choice._trial_fault, choice._needs_trial, choice._import_fault, choice.warn_once):
        cached.cache_clear()


@pytest.fixture
def untried(monkeypatch):
    """A Triton version that we have not run."""
    forget()
    monkeypatch.setattr(choice, "RUN_ON_HOPPER", ())
    yield
    forget()


def chosen(name=None):
    x = inputs(1)[0]
    return choice.choose_backend(
        SimpleNamespace(is_cuda=True, device=x.device, dtype=x.dtype, shape=x.shape), x, name
    ).NAME


def fails_to_compile(*_):
    raise RuntimeError("PassManager::run failed")


def doubles_dq(queries, keys, params, dout, stats, sums):
    eager.backward(queries, keys, params, dout, stats, sums)
    sums.dq.mul_(2)


@pytest.mark.parametrize(
    ("backward", "fault"),
    [
        (eager.backward, None),
        (fails_to_compile, "fails on a small input .*PassManager"),
        (doubles_dq, "results are wrong"),
    ],
)
def test_under_a_new_triton_hopper_must_first_agree_with_portable(untried, monkeypatch, backward, fault):
    def stand_in(name):
        own = {"hopper": {"backward": backward}, "cudnn": {"refusal": lambda *_: "no"}}
        return SimpleNamespace(**vars(eager) | {"NAME": name} | own.get(name, {}))

    monkeypatch.setattr(choice, "_load", stand_in)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [chosen(), chosen()] == ["portable" if fault else "hopper"] * 2
    assert len(caught) == bool(fault)
    if fault:
        with pytest.raises(ValueError, match=f"hopper back end cannot run this call: .*{fault}"):
            chosen("hopper")


@pytest.mark.skipif(not HOPPER, reason="needs an H100 or H200")
def test_the_real_kernels_pass_that_trial_and_leave_other_inputs_to_portable(untried):
    q = inputs(1)[0]
    assert [choice.choose_backend(x, x).NAME for x in (q, q.float(), q[..., :20])] == [
        "hopper",
        "portable",
        "portable",
    ]


def test_on_cpu_the_default_is_eager():
    x = torch.zeros(1, 1, 1, 64)
    assert choice.choose_backend(x, x) is eager


def test_a_shape_goes_to_the_back_end_that_was_tuned_for_it():
    x = inputs(1)[0]
    with tuning.trying({tuning.backend_key(x, x): "eager"}):
        assert chosen() == "eager"


def test_a_head_too_large_for_the_kernels_is_refused_by_name_and_runs_by_default():
    q, k, v, _ = inputs(4, dims=(520, 8))
    assert ringflash.attention(q, k, v).shape == (1, 4, 4, 8)
    with pytest.raises(ValueError, match="up to 512, or 256 in float32, not 520"):
        ringflash.attention(q, k, v, backend="portable")


def test_a_gpu_call_that_falls_to_eager_says_so_once(untried):
    x = inputs(1, dims=(576, 576))[0]
    on_gpu = x if x.is_cuda else SimpleNamespace(is_cuda=True, device=x.device, dtype=x.dtype, shape=x.shape)
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(choice._load("hopper"), "refusal", lambda *_: "no")
        assert choice.choose_backend(on_gpu, x, "eager") is eager and not caught
        assert [choice.choose_backend(on_gpu, x) for _ in range(2)] == [eager, eager]
    [said] = caught
    assert "plain PyTorch" in str(said.message) and "not 576" in str(said.message)


@pytest.mark.parametrize("dims", [(80, 80), (192, 128), (256, 256)])
def test_with_99_kib_of_shared_memory_a_smaller_tile_is_chosen_and_matches(monkeypatch, dims):
    tensors, target = inputs(1, dims=dims), portable.tiles.current_target()
    usual = portable.tiles.tiles_for("forward", tensors[0], tensors[2])
    monkeypatch.setattr(
        portable.tiles, "current_target", lambda: target._replace(capability=89, shared_bytes=101376)
    )
    assert portable.tiles.tiles_for("forward", tensors[0], tensors[2]) < usual
    calls.check(
        calls.Call((dims, tensors[0].dtype, ()), 1, 150, 150, (2, 1), {"causal": True}, None, False, 0),
        "portable",
    )


def two_calls(cache):
    os.environ["TRITON_CACHE_DIR"] = cache
    q, k, v, _ = inputs(300)
    return [ringflash.attention(q, k, v, causal=True).cpu() for _ in range(2)]


@pytest.mark.gpu
@pytest.mark.slow
def test_eight_processes_compile_into_one_empty_cache(tmp_path):
    with ProcessPoolExecutor(8, multiprocessing.get_context("forkserver")) as pool:
        first, *others = (x for both in pool.map(two_calls, [str(tmp_path)] * 8) for x in both)
    assert all(torch.equal(x, first) for x in others) and any(tmp_path.iterdir())
