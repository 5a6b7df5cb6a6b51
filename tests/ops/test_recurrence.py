"""`recurrence` and `causal_conv` on one device."""

import math
import sys
from functools import partial

import pytest
import torch

import ringflash
from ringflash.kernels.choice import warn_once
from ringflash.kernels.recurrent import choice, eager
from tests import ranks
from tests.ops.memory.peak import Allocations
from tests.recurrences import RULES, convolution, each_document, results, scan, scan_inputs, worst_error
from tests.reference import DEVICE

ROWS = [[70, 1, 0, 2, 77], [3, 130]]  # of 150 tokens, so the second ends in padding


def by_row(function, *tensors):
    return torch.cat(
        [each_document(function, row, *(x[n, None] for x in tensors)) for n, row in enumerate(ROWS)]
    )


def with_nan_padding(tensors):
    poisoned = [x.clone() for x in tensors]
    for x in poisoned:
        x[1, sum(ROWS[1]) :] = math.nan
    return poisoned


def conv_inputs(width, tokens=150, channels=6, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(2, tokens, channels), (channels, width), (channels,)]
    return [torch.randn(shape).to(DEVICE, dtype) for shape in shapes]


@pytest.mark.parametrize("forgetting", [0.02, 20.0])
@pytest.mark.parametrize("rule", RULES)
def test_the_state_resets_at_each_document_and_padding_may_hold_nan(rule, forgetting):
    tensors = scan_inputs(rule, 150, batch=2, forgetting=forgetting)
    ours = partial(ringflash.recurrence, documents=ROWS, normalize=True, backend="eager")
    want = results(partial(by_row, scan), tensors, torch.float64)
    assert worst_error(results(ours, with_nan_padding(tensors)), want) < 1e-4


@pytest.mark.parametrize(("width", "dilation"), [(4, 1), (3, 5), (1, 1)])
def test_a_convolution_sees_zeros_before_each_document(width, dilation):
    x, *weights = conv_inputs(width)
    ours = partial(ringflash.causal_conv, documents=ROWS, dilation=dilation, silu=True, backend="eager")

    def theirs(x, weight, bias):
        return by_row(lambda part: convolution(part, weight, bias, dilation), x)

    got = results(ours, [*with_nan_padding([x]), *weights])
    assert worst_error(got, results(theirs, [x, *weights], torch.float64)) < 1e-5


def test_a_plan_from_inference_mode_serves_training_and_autocast_sets_the_dtype():
    tensors = scan_inputs("gated delta", 37)
    ours = partial(ringflash.recurrence, documents=[30], backend="eager")
    with torch.inference_mode():
        plain = ours(*tensors)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = results(ours, tensors)[0]
    assert out.dtype == torch.bfloat16 and (out - plain).norm() < 0.02 * plain.norm()


def test_a_compiled_function_may_call_it():
    tensors = scan_inputs("gated delta", 37)
    ours = partial(ringflash.recurrence, documents=[30, 7], backend="eager")
    compiled = torch.compile(lambda *x: ours(*x) + 0, backend="aot_eager")
    assert worst_error(results(compiled, tensors), results(ours, tensors)) < 1e-6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.zeros(1, 9, 3, 8)}, "q, k and v have shapes"),
        ({"decay": torch.zeros(1, 9, 2)}, r"decay has shape \(1, 9, 2\), but must be \(1, 9, 4\) or"),
        ({"beta": torch.zeros(1, 9)}, "beta has shape"),
        ({"decay": None}, "decay must be a Tensor"),
        ({"v": torch.zeros(1, 9, 4, 6).half()}, "all three must be"),
        ({"documents": [5, 5]}, "add up to 10 tokens"),
        ({"backend": "hopper"}, "one of fla, eager"),
        ({"backend": "fla"}, "fla back end cannot run this call: it needs a GPU"),
    ],
)
def test_bad_arguments_are_named(change, message):
    tensors = (x.cpu() for x in scan_inputs("gated delta", 9))
    with pytest.raises((TypeError, ValueError), match=message):
        ringflash.recurrence(**dict(zip(("q", "k", "v", "decay", "beta"), tensors, strict=True)) | change)


def test_a_conv1d_weight_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match=r"pass weight\.squeeze\(1\)"):
        ringflash.causal_conv(torch.zeros(1, 5, 6), torch.zeros(6, 1, 4))


def test_falling_back_to_pytorch_on_a_gpu_is_said_once(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    monkeypatch.setattr(choice, "_load_fla", lambda: "fla cannot be imported")
    warn_once.cache_clear()
    x = torch.zeros(1).as_subclass(OnGpu)
    with pytest.warns(RuntimeWarning, match="plain PyTorch.*fla cannot be imported") as said:
        assert choice.choose_backend(x, None, 8) is choice.choose_backend(x, None) is eager
    assert len(said) == 1


def fla_after_zero3():
    import deepspeed

    from ringflash.integrations.deepspeed.internals import avoid_compiling

    avoid_compiling({})
    deepspeed.init_distributed(torch.distributed.get_backend())
    with deepspeed.zero.Init():
        torch.nn.Linear(2, 2)
    assert "fla" not in sys.modules
    return choice._load_fla().__name__


@pytest.mark.slow
def test_fla_loads_after_a_model_was_built_under_zero3():
    with ranks.Pool(1) as pool:
        assert pool.run(fla_after_zero3) == ["ringflash.kernels.recurrent.fla"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "rule",
    [pytest.param(rule, marks=pytest.mark.gpu_gate if rule == "gated delta" else ()) for rule in RULES],
)
def test_the_fastest_back_end_is_right_in_bfloat16(rule):
    tensors = scan_inputs(rule, 150, batch=2, dims=(128, 128), dtype=torch.bfloat16)
    got = results(partial(ringflash.recurrence, documents=ROWS, normalize=True), with_nan_padding(tensors))
    assert worst_error(got, results(partial(by_row, scan), tensors, torch.float64)) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "dilation"), [pytest.param(4, 1, marks=pytest.mark.gpu_gate), (2, 3)])
def test_the_fastest_convolution_is_right_in_bfloat16(width, dilation):
    tensors = conv_inputs(width, channels=1024, dtype=torch.bfloat16)
    ours = partial(ringflash.causal_conv, documents=ROWS, dilation=dilation, silu=True)

    def theirs(x, weight, bias):
        return by_row(lambda part: convolution(part, weight, bias, dilation), x)

    assert worst_error(results(ours, tensors), results(theirs, tensors, torch.float64)) < 0.01


def test_tiny_documents_take_no_more_memory_than_one_long_one():
    tensors = scan_inputs("gated delta", 1200, dims=(64, 64))

    def peak(documents):
        with Allocations() as allocations:
            results(partial(ringflash.recurrence, documents=documents, backend="eager"), tensors)
        return allocations.peak

    assert peak([3] * 400) < 1.2 * peak([1200])
