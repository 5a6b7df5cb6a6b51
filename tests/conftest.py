import gc
import importlib.util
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
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # Inductor would try the CPU's vector units for a minute.
    if importlib.util.find_spec("triton"):
        importlib.import_module("tests.interpreter")

gc.set_threshold(100_000)  # By default, a third of an import's time goes to looking for garbage.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _trimmed_pools():
    yield
    ranks.trim_pools()


@pytest.fixture
def however_small():
    from tests.kernels.sampling import peaked

    with peaked.however_small():
        yield


def runs_gate(config):
    return config.option.markexpr == "gpu_gate"


def pytest_configure(config):
    if not runs_gate(config) or config.option.collectonly:
        return
    if not GPU:
        raise pytest.UsageError("The gpu_gate tests must run on a GPU, and torch finds none.")
    from triton.runtime.autotuner import Autotuner

    # fla would compile and time every configuration of its kernels, for minutes. Here it gets the first.
    pruned = Autotuner.prune_configs
    Autotuner.prune_configs = lambda *arguments: pruned(*arguments)[:1]


def pytest_ignore_collect(collection_path, config):
    """The gate imports only its own files, so it starts quickly and needs none of the others' packages."""
    if runs_gate(config) and collection_path.match("test_*.py"):
        return "gpu_gate" not in collection_path.read_text(encoding="utf-8") or None
    return None


def pytest_collection_finish():
    """Trainers collect garbage often, and each time would walk through all that has been imported."""
    gc.freeze()


def pytest_runtest_setup(item):
    if not GPU and (item.get_closest_marker("gpu") or item.get_closest_marker("large")):
        pytest.skip("needs a GPU")
