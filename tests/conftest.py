import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import ranks

GPU = torch.cuda.is_available()

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
CACHE = tempfile.TemporaryDirectory()  # so that no test meets the user's tuning files
os.environ["XDG_CACHE_HOME"] = CACHE.name
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _trimmed_pools():
    yield
    ranks.trim_pools()


def pytest_runtest_setup(item):
    if not GPU and (item.get_closest_marker("gpu") or item.get_closest_marker("large")):
        pytest.skip("needs a GPU")
