import pytest

from ringflash.integrations.hf.patches.fused import conditions


@pytest.fixture
def in_float32(monkeypatch):
    monkeypatch.setattr(conditions, "has_kernels", lambda *_: True)
