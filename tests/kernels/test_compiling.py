"""The kernels compile for GPUs that are not here, within their memory."""

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.offline import SHARED_BYTES
from tests.reference import GPU

pytestmark = pytest.mark.skipif(GPU, reason="needs no GPU, so it is left to machines without")
ALL_OPTIONS = "softcap/alibi/sinks/dropout"


def assert_fit(backend, gpu, *cases, triton=""):
    command = [sys.executable, "-m", "tests.kernels.offline", backend, gpu, *cases]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": triton}
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert {kernel["case"] for kernel in kernels} == set(cases) - {"--loops"}
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[gpu] and kernel["tensor_memory"] <= 512, kernel
    return kernels


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_80", "sm_86", "sm_100", "sm_120", "gfx942"])
def test_portable_fits_each_gpu(gpu):
    """sm_89 gets the tiles of sm_86, and the GPU tests run sm_90. float32 compiles for a minute."""
    on_smallest = ["64", "192-128/float16", "256/float32"] if gpu in ("sm_86", "gfx942") else []
    cases = [f"80/{ALL_OPTIONS}", "256/alibi/dropout", "512", *on_smallest]
    assert_fit("portable", gpu, *cases)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", SHARED_BYTES)
def test_decoding_fits_each_gpu(gpu):
    assert_fit(
        "decode",
        gpu,
        "64",
        "128/paged",
        "256/paged",
        "512",
        *["128/fp8"] * (gpu in ("sm_89", "sm_90", "sm_100", "sm_120")),
    )


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_80", "gfx942"])
def test_paged_decoding_fits_with_fewer_query_rows_which_get_larger_tiles(gpu):
    sixteen = [f"{dim}/paged/rows=16" for dim in (64, 128, 256, 512)]
    assert_fit("decode", gpu, *sixteen, "128/paged/rows=32", "256/paged/float32")


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_the_tokenwise_kernels_compile_without_spills(gpu):
    assert not any(kernel.get("spilled") for kernel in assert_fit("tokenwise", gpu, "5760"))
