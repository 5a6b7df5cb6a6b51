"""The kernels compile for GPUs and Triton versions that are not here, within their memory.

OTHER_TRITONS may name folders, separated by colons, that each hold another version of Triton.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.offline import SHARED_BYTES
from tests.reference import GPU

pytestmark = pytest.mark.skipif(GPU, reason="needs no GPU, so it is left to machines without")
ALL_OPTIONS = "softcap/alibi/sinks/dropout"
TRITONS = ["", *filter(None, os.environ.get("OTHER_TRITONS", "").split(":"))]


def assert_fit(backend, gpu, *cases, triton=""):
    command = [sys.executable, "-m", "tests.kernels.offline", backend, gpu, *cases]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": triton}
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert {kernel["case"] for kernel in kernels} == set(cases) - {"--loops"}
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[gpu] and kernel["tensor_memory"] <= 512, kernel
    return kernels


@pytest.mark.slow
@pytest.mark.parametrize("triton", TRITONS, ids=lambda folder: os.path.basename(folder) or "installed")
def test_hopper_compiles_for_every_kind_of_call(triton):
    cases = [
        "128",
        f"80/float16/{ALL_OPTIONS}",
        "64/deterministic",
        "256/dropout",
        "192-128/alibi",
        "512",
        "128/fp8",
    ]
    kernels = assert_fit("hopper", "sm_90", *cases, "--loops", triton=triton)
    loops = [
        loop for x in kernels if (x["case"], x["kernel"]) == ("128", "backward_kernel") for loop in x["loops"]
    ]
    assert len(loops) >= 2
    if kernels[0]["triton"].startswith(
        ("3.6.", "3.7.")
    ):  # Later ones reload a few addresses in each iteration.
        assert all(", 0 spilling" in loop for loop in loops), loops
    assert_fit("decode", "sm_90", "128/fp8/paged", triton=triton)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", SHARED_BYTES)
def test_portable_and_decoding_fit_each_gpu(gpu):
    assert_fit(
        "portable",
        gpu,
        "64",
        f"80/{ALL_OPTIONS}",
        "192-128/float16",
        "256/alibi/dropout",
        "256/float32",
        "512",
    )
    assert_fit(
        "decode",
        gpu,
        "64",
        "128/paged",
        "256/paged",
        "512",
        *["128/fp8"] * (gpu in ("sm_89", "sm_90", "sm_100", "sm_120")),
    )
