"""The arguments of `attention`, and `merge`."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import ringflash
from ringflash.base.masks.spec import MaskSpec
from ringflash.kernels.local import LocalAttention
from tests.ops.memory.peak import Allocations
from tests.reference import assert_matches, differentiate, inputs, visible

X = torch.zeros(2, 6, 4, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": X[0]}, r"q has shape \(6, 4, 8\)"),
        ({"k": [1]}, "k must be a Tensor, not list"),
        ({"q": torch.zeros(2, 6, 6, 8)}, "6 query heads cannot share 4"),
        ({"q": X[:1]}, "batch and head sizes must be equal"),
        ({"q": X[..., :4]}, "batch and head sizes must be equal"),
        ({"v": X[:, :5]}, "only their last sizes may differ"),
        ({"v": X.half()}, "all three must be"),
        ({"q": X.double(), "k": X.double(), "v": X.double()}, "torch.float64"),
        ({"k": X.to("meta")}, "move them to one device"),
        ({"causal": 1}, "causal must be True or False"),
        ({"window": 0}, "window must be at least 1"),
        ({"window": (3, 0)}, "window must be an integer"),
        ({"documents": [0, 2, 6]}, "Pass their lengths, not their offsets"),
        ({"documents": [-1, 2]}, "at least 0"),
        ({"documents": torch.tensor([-1, 2])}, "at least 0"),
        ({"documents": [2.5]}, "must be an integer"),
        ({"documents": 6}, "list of lengths"),
        ({"documents": [[6]] * 3}, "3 lists of lengths, but the batch has 2"),
        ({"documents": [3], "q": X[:, :3]}, "as many queries as keys"),
        ({"documents": [3], "layout": "ring"}, "documents belong to the layout"),
        ({"layout": "ring"}, "layout must be a Layout"),
        ({"spans": (X, X)}, "spans must be a Spans"),
        ({"scale": math.nan}, "scale must be finite"),
        ({"scale": torch.tensor(1.0)}, "scale must be a Python number"),
        ({"softcap": 0.0}, "For no cap, pass None"),
        ({"alibi_slopes": torch.ones(3)}, r"must be \(4,\) or \(2, 4\)"),
        ({"alibi_slopes": torch.ones(4, requires_grad=True)}, "requires a gradient, but gets none"),
        ({"sinks": torch.ones(2, 4)}, r"must be \(4,\)"),
        ({"sinks": torch.ones(4, device="meta")}, "sinks is on meta"),
        ({"dropout": 1.0}, "less than 1"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"precision": "fp4"}, "None or 'fp8'"),
        ({"backend": "flash"}, "one of hopper, cudnn, portable, eager"),
        ({"backend": "cudnn"}, "needs a B200, B300, H100 or H200, not cpu"),
        ({"backend": "hopper"}, "needs an H100 or H200, not cpu"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ringflash.attention(**{"q": X, "k": X, "v": X, **arguments})


@pytest.mark.slow
def test_alibi_refuses_positions_that_it_would_round():
    k = torch.zeros(1, 1, 1, 1).expand(1, 2**24 + 1, 1, 1)
    with pytest.raises(ValueError, match="at most 16,777,216 tokens"):
        ringflash.attention(k[:, :1], k, k, alibi_slopes=torch.ones(1))


def test_documents_may_be_any_kind_of_integers():
    q, k, v, _ = inputs(9, batch=2)
    expected = ringflash.attention(q, k, v, documents=[4, 5])
    for documents in (
        (4, 5),
        np.array([4, 5]),
        torch.tensor([4, 5], device=q.device).int(),
        [[4, 5], [4, 0, 5]],
    ):
        assert torch.equal(ringflash.attention(q, k, v, documents=documents), expected)


def test_nothing_of_size_tokens_by_tokens_is_built():
    with Allocations() as allocations:
        LocalAttention(MaskSpec(True, documents=((4096,) * 64,)), 1, 1 << 18, 1 << 18, torch.device("cpu"))
    assert allocations.peak < 100 << 20


def test_merged_parts_equal_attention_over_all_their_keys():
    def in_parts(q, k, v, sinks):
        own = torch.arange(1, 41).clamp(min=25) - 25  # The second part's first rows are empty.
        masks = [ringflash.Spans(0 * own, hi) for hi in (torch.arange(1, 41).clamp(max=25), own)]
        parts = zip(k.split(25, 1), v.split(25, 1), masks, (sinks, None), strict=True)
        return ringflash.merge(
            ringflash.attention(q, k, v, spans=m, sinks=s, return_lse=True) for k, v, m, s in parts
        )

    tensors = inputs(40, dtype=torch.float32)
    dlse, sinks = tensors[0][..., 0].mT, tensors[0][0, 0, :, 1]
    results = differentiate(in_parts, *tensors, dlse, sinks=sinks)
    assert_matches(results, *tensors, visible(40, causal=True), dlse, sinks=sinks)


def test_merging_rows_that_are_empty_everywhere_gives_zeros_and_finite_gradients():
    out, lse = (
        torch.zeros(1, 2, 1, 4, requires_grad=True),
        torch.full((1, 1, 2), -math.inf, requires_grad=True),
    )
    merged, total = ringflash.merge([(out, lse), (out, lse)])
    assert not merged.any() and (total == -math.inf).all()
    assert all(x.isfinite().all() for x in torch.autograd.grad(merged.sum(), (out, lse)))


@pytest.mark.parametrize(
    ("parts", "message"),
    [([], "one or more"), ([X], "pairs"), ([(X, X[..., 0])], r"every lse \(batch, heads, tokens\)")],
)
def test_bad_parts_are_named(parts, message):
    with pytest.raises(ValueError, match=message):
        ringflash.merge(parts)


WITH_TORCH_ALONE = """
import sys
sys.modules.update(dict.fromkeys("triton transformers deepspeed wandb rich yaml".split()))
import torch, ringflash
x = torch.ones(1, 3, 1, 4, requires_grad=True)
ringflash.attention(x, x, x, layout=ringflash.Ring().layout(3)).sum().backward()
print(round(x.grad.sum().item()), ringflash.decode(x.detach(), ringflash.Cache(*[x.detach()] * 2)).shape[1])
"""


def test_it_runs_with_torch_alone(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert subprocess.check_output([sys.executable, "-c", WITH_TORCH_ALONE], text=True).split() == ["12", "3"]
