"""A launch's shortcuts give what Triton would have, and hold no more memory as lengths change."""

import gc
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ringflash.kernels import hopper
from ringflash.kernels.common import launcher
from ringflash.kernels.hopper import backward_pass, forward_pass, pipeline, query_sums
from ringflash.kernels.portable import rowwise
from tests.kernels import offline
from tests.reference import DEVICE

MEMORY = torch.zeros(64)


class Kernel:
    """Notes each launch. Like Triton's, one that searches returns the compiled kernel."""

    def __init__(self, name, launches):
        self._name, self._launches = name, launches

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            self._launches.append((self._name, grid, options))
            return Kernel("compiled", self._launches)

        return launch


def descriptor(base, *block):
    return SimpleNamespace(base=base, block_shape=list(block))


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (MEMORY, MEMORY[4:], True),
        ((MEMORY, 3, None), (torch.nn.Parameter(MEMORY.clone()), 3, None), True),
        (descriptor(MEMORY, 8, 16), descriptor(MEMORY[4:], 8, 16), True),
        (MEMORY, MEMORY[1:], False),
        (MEMORY, MEMORY.int(), False),
        ((None, MEMORY), (MEMORY, None), False),
        ((MEMORY, 16), (MEMORY, 17), False),
        (1, 1.0, False),
        (1, True, False),
        (descriptor(MEMORY, 8, 16), descriptor(MEMORY, 16, 8), False),
        (descriptor(MEMORY, 8, 16), descriptor(MEMORY.half(), 8, 16), False),
    ],
)
def test_only_a_launch_of_the_same_kind_on_the_same_device_skips_the_search(
    monkeypatch, first, second, is_same
):
    launches = []
    monkeypatch.setattr(launcher, "_can_relaunch", lambda: True)
    monkeypatch.setattr(launcher, "current_device", iter([0, 0, 1]).__next__)
    launch = launcher.Launcher(Kernel("search", launches), num_warps=2)
    launch(5, first), launch(7, second), launch(5, first)
    searched = [("search", (programs,), {"num_warps": 2}) for programs in (5, 7, 5)]
    assert launches == [searched[0], ("compiled", (7, 1, 1), {}) if is_same else searched[1], searched[2]]


@pytest.mark.parametrize("size", [2**31 - 1, 2**31])
def test_on_rocm_a_kernel_with_32_bit_offsets_is_reused_only_where_triton_would(monkeypatch, size):
    from triton.backends.amd.compiler import HIPBackend

    monkeypatch.setattr(launcher, "_ROCM", True)
    small, view = (torch.empty(n, dtype=torch.uint8, device="meta")[:16] for n in (16, size))
    is_same = launcher._cache_key((small,)) == launcher._cache_key((view,))
    assert is_same == HIPBackend.is_within_2gb(view) == (size < 2**31)


@triton.jit
def copy_every(source, target, step, COUNT: tl.constexpr):
    tl.store(target + tl.arange(0, COUNT), tl.load(source + tl.arange(0, COUNT) * step))


def test_a_real_kernel_follows_its_arguments():
    launch = launcher.Launcher(copy_every)
    for dtype, offset, step in 2 * [
        (torch.float16, 0, 1),
        (torch.float16, 1, 1),
        (torch.float16, 0, 2),
        (torch.float32, 0, 1),
    ]:
        source, target = torch.randn(2, 4096).to(DEVICE, dtype)
        launch(1, source[offset:], target, step, 1024)
        assert torch.equal(target[:1024], source[offset::step][:1024])


class Idle:
    def __getitem__(self, grid):
        return lambda *arguments, **options: self


def test_new_lengths_leave_nothing_behind(monkeypatch):
    monkeypatch.setattr(launcher, "_can_relaunch", lambda: True)
    monkeypatch.setattr(launcher, "current_device", lambda: 0)
    for launch in (
        forward_pass._launch,
        backward_pass._launch,
        rowwise._launch_row_stats,
        query_sums._launch,
    ):
        for name, value in vars(launcher.Launcher(Idle())).items():
            monkeypatch.setattr(launch, name, value)
    blocks = []
    for lengths in (range(300, 400), range(400, 800)):
        for tokens in lengths:
            offline.launch(hopper, "64", tokens)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 400  # One object for each length would reach it.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
def test_a_descriptor_equals_one_that_triton_makes_and_checks(dtype):
    whole = torch.zeros(3, 70, 4, 64, dtype=dtype)
    for x in (whole, whole[:, :33, 1:3], whole[1:].transpose(0, 2), whole[:2, :, :, :48]):
        ours, wanted = pipeline.tma_descriptor(x, 64), x.transpose(1, 2)
        shape, strides = list(wanted.shape), list(wanted.stride())
        theirs = vars(TensorDescriptor(x, shape, strides, [1, 1, 64, 64], ours.layout))
        assert ours.base is x and vars(ours) | {"base": None} == theirs | {"base": None}
