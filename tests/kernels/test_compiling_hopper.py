"""`hopper` compiles under each version of Triton, within an H100's memory.

OTHER_TRITONS may name folders, separated by colons, that each hold another version of Triton.
"""

import os

import pytest

from tests.kernels.test_compiling import ALL_OPTIONS, assert_fit
from tests.reference import GPU

pytestmark = pytest.mark.skipif(GPU, reason="needs no GPU, so it is left to machines without")
TRITONS = ["", *filter(None, os.environ.get("OTHER_TRITONS", "").split(":"))]


@pytest.mark.slow
@pytest.mark.parametrize("triton", TRITONS, ids=lambda folder: os.path.basename(folder) or "installed")
def test_hopper_compiles_for_every_kind_of_call(triton):
    cases = ["128", f"80/float16/{ALL_OPTIONS}", "256/dropout", "128/fp8"]
    if not triton:
        cases += ["64/deterministic", "192-128/alibi", "512", "128/sampled"]
    kernels = assert_fit("hopper", "sm_90", *cases, "--loops", triton=triton)
    loops = [
        loop for x in kernels if (x["case"], x["kernel"]) == ("128", "backward_kernel") for loop in x["loops"]
    ]
    assert len(loops) >= 2
    assert all(", 0 spilling" in loop for loop in loops), loops
    assert_fit("decode", "sm_90", "128/fp8/paged", triton=triton)
