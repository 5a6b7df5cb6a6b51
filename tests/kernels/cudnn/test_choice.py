"""When `cudnn` is chosen, and what a user is told when it is not."""

import re
import warnings
from types import SimpleNamespace

import pytest

from ringflash.kernels import choice, hopper
from ringflash.kernels.contract import AttentionParams
from ringflash.kernels.cudnn import adapter, library
from tests.kernels.cudnn import stand_in
from tests.reference import inputs

PLAIN = AttentionParams(scale=1.0)


@pytest.fixture
def blackwell(monkeypatch):
    stand_in.pretend(monkeypatch, capability=100)
    monkeypatch.setattr(hopper, "refusal", lambda *_: "it needs an H100 or H200")
    yield
    stand_in.forget()


def chosen_twice(params=PLAIN, dim=64):
    """The default back end's name, and the warnings of two calls."""
    x = inputs(1, dims=(dim, dim))[1]
    on_gpu = SimpleNamespace(is_cuda=True, device=x.device, dtype=x.dtype, shape=x.shape)
    with warnings.catch_warnings(record=True, action="always") as caught:
        [name] = {choice.choose_backend(on_gpu, x, None, params).NAME for _ in range(2)}
    return name, [str(warning.message) for warning in caught if "ringflash" in str(warning.message)]


def assert_portable_and_one_warning(reason, **call):
    name, [warning] = chosen_twice(**call)
    assert name == "portable" and re.search(f"without its cudnn back end, and is slower: .*{reason}", warning)


def not_installed():
    raise ModuleNotFoundError("No module named 'cudnn'")


def test_it_is_the_default_on_blackwell(blackwell):
    assert chosen_twice() == ("cudnn", [])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"params": PLAIN._replace(softcap=30.0)}, "no softcap"),
        ({"params": PLAIN._replace(slopes=object(), dropout=0.1)}, "no alibi_slopes and no dropout"),
        ({"params": PLAIN._replace(tolerance=0.02)}, "no sampled_backward"),
        ({"params": PLAIN._replace(scale=0.0)}, "no scale of 0 or less"),
        ({"dim": 256}, "not 256:256"),
    ],
)
def test_a_call_that_it_cannot_take_goes_to_portable_and_says_so_once(blackwell, call, reason):
    assert_portable_and_one_warning(reason, **call)


def test_a_blackwell_without_the_extra_is_told_how_to_install_it(blackwell, monkeypatch):
    monkeypatch.setattr(library, "load", not_installed)
    assert_portable_and_one_warning(re.escape("pip install 'ringflash[blackwell]'"))


def test_other_gpus_hear_nothing_of_it(blackwell, monkeypatch):
    monkeypatch.setattr(library, "load", not_installed)
    for capability in (80, 90, 120):
        monkeypatch.setattr(library, "capability", lambda device, capability=capability: capability)
        assert chosen_twice() == ("portable", [])


def test_it_must_first_agree_with_portable(blackwell, monkeypatch):
    run = stand_in.FlexAttentionBwd.run
    monkeypatch.setattr(
        stand_in.FlexAttentionBwd, "run", lambda *tensors: run(*tensors[:-1], 1.1 * tensors[-1])
    )
    assert_portable_and_one_warning("results are wrong")


@pytest.mark.parametrize("fault", ["drops the LSE's gradient", "takes every block for the first"])
def test_the_trial_covers_what_a_ring_needs(blackwell, monkeypatch, fault):
    backward, merge = library.FlexAttention.backward, adapter.merge

    def without_dlse(self, inputs, *rest):
        backward(self, inputs._replace(dlse=0 * inputs.dlse), *rest)

    if fault.startswith("drops"):
        monkeypatch.setattr(library.FlexAttention, "backward", without_dlse)
    else:
        monkeypatch.setattr(adapter, "merge", lambda *given: merge(*given[:4], None, given[5]))
    assert_portable_and_one_warning("results are wrong")
