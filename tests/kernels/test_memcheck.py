"""compute-sanitizer finds no stray access on ragged shapes."""

import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch

import ringflash
from tests.reference import BACKENDS, HOPPER, differentiate, inputs

SHAPES = [
    (1, 1, {}),
    (131, 67, {"causal": True}),
    (3, 259, {"window": 40}),
    (193, 193, {"documents": [1, 70, 100]}),
]


def ragged_calls():
    ones = torch.ones(4, device="cuda")
    every_option = {
        "softcap": 4.0,
        "alibi_slopes": ones / 9,
        "sinks": ones,
        "dropout": 0.3,
        "deterministic": True,
    }
    kinds = [((64, 64), {}), ((128, 128), every_option), ((96, 96), {}), ((192, 128), {}), ((328, 512), {})]
    calls = [(dims, {**options, "backend": backend}) for dims, options in kinds for backend in BACKENDS[1:]]
    for dims, options in calls + [((128, 128), {"precision": "fp8"})] * HOPPER:
        for queries, keys, mask in SHAPES:
            tensors = inputs(queries, keys, batch=2, dims=dims)
            differentiate(partial(ringflash.attention, return_lse=True), *tensors, **mask, **options)

    q, new, _, _ = inputs(2, batch=3)
    table, lengths = torch.tensor([[0, 4], [9, 1], [2, -1]]).cuda(), torch.tensor([31, 3, 17]).cuda()
    cache = ringflash.Cache(*inputs(16, batch=5)[1:3], table)
    ringflash.decode(q, cache, lengths, new=(new, new), causal=True, splits=3)
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean():
    ragged_calls()  # Compiles the kernels, which is slow under the tool.
    command = ["compute-sanitizer", "--report-api-errors=no", "--error-exitcode=1", sys.executable, "-c"]
    exact = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # so that every tensor has its own bounds
    output = subprocess.run(
        [*command, f"from {__name__} import *; ragged_calls()"], env=exact, capture_output=True, text=True
    )
    assert output.returncode == 0 and "ERROR SUMMARY: 0 errors" in output.stdout, (
        output.stdout + output.stderr
    )
