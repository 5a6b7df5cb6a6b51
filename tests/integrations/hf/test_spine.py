"""The way from a model's forward to attention's kernel is short, whatever the options."""

import sys
import threading

import pytest

import ringflash
from ringflash.integrations import hf
from ringflash.integrations.hf.patches.fused import conditions
from ringflash.integrations.hf.patching import globals_of, redirected
from ringflash.ops import autograd
from tests.integrations.hf.models import build, documents, on_device, packed


def adapter_frames():
    frame, names = sys._getframe(), []
    while frame := frame.f_back:
        if frame.f_globals["__name__"].startswith(hf.__name__):
            names.append(frame.f_code.co_name)
    return names


@pytest.mark.parametrize("with_labels", [False, True])
@pytest.mark.parametrize(("family", "is_wrapped", "frames"), [("llama", False, 6), ("gemma3", True, 8)])
def test_at_most_eight_frames_are_the_adapters(monkeypatch, family, is_wrapped, frames, with_labels):
    monkeypatch.setattr(conditions, "has_kernels", lambda *_: True)
    model, batch, seen = build(family), on_device(packed(documents(5, 3))), []
    if is_wrapped:
        model.forward = lambda stock=model.forward, **arguments: stock(**arguments)
    hf.enable(model, ring=ringflash.Ring(), tiled_mlp=True, checkpointing="auto", offload=True)
    with autograd.intercept(lambda forward_pass, call: seen.append(adapter_frames()) or forward_pass(call)):
        model(**batch, labels=batch["input_ids"] if with_labels else None)
    assert 3 < max(map(len, seen)) <= frames


def test_a_redirected_function_stays_stock_in_other_threads_and_afterwards():
    attention = hf.layers(build())[0].self_attn
    names, results = globals_of(attention), []
    stock = names["repeat_kv"]

    def call():
        results.append(names["repeat_kv"](documents(1)[0].view(1, 1, 1, 1), 1))

    with redirected(attention, {"repeat_kv": lambda *_: None}):
        call()
        (other := threading.Thread(target=call)).start()
        other.join()
    assert results[0] is None and results[1] is not None and names["repeat_kv"] is stock
