"""An integration whose framework is missing names the extra that brings it."""

import importlib
import sys

import pytest


def test_a_missing_framework_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    monkeypatch.delitem(sys.modules, "ringflash.integrations.trl", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "ringflash\[trl\]"'):
        importlib.import_module("ringflash.integrations.trl")
