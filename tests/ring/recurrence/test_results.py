"""Recurrences and convolutions on real ranks, against each document alone."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ringflash
from ringflash.ring.batch.packing import pack
from ringflash.ring.batch.prefixes import Thresholds, find_prefixes
from ringflash.ring.batch.sharding import BatchLayout
from ringflash.ring.recurrence import stitching
from tests import ranks, trees
from tests.recurrences import RULES, convolution, each_document, results, scan, scan_inputs, worst_error
from tests.reference import DEVICE

# Tokens and documents: a long one, packed ones with padding, ranks with one token, and ranks with none.
SEQUENCES = [(140, [140]), (100, [1, 61, 2, 0, 30]), (4, [4]), (2, [2])]
LAYOUTS = [
    (2, 1, "balanced"),
    pytest.param(3, 1, "contiguous", marks=pytest.mark.gpu_gate),
    (4, 1, "zigzag"),
    (4, 2, "balanced"),
    (4, 4, "contiguous"),
]


def across(layout, function, sharded, tensors):
    """The whole output and gradients. Only the first `sharded` tensors have tokens."""

    def whole(*tensors):
        shards = [*map(layout.shard, tensors[:sharded]), *tensors[sharded:]]
        return layout.gather(checkpoint(partial(function, layout=layout), *shards, use_reentrant=False))

    out, *gradients = results(whole, tensors)
    everyone = [layout.ring.comm.all_gather(x.float(), "sum gradients") for x in gradients]
    return [out, *(torch.stack(parts).mean(0) for parts in everyone)]


def scan_error(ring, strategy, rule, tokens, documents, batch=1, **shapes):
    tensors = scan_inputs(rule, tokens, batch=batch, **shapes)
    backend = "eager" if tensors[0].dtype == torch.float32 else None
    ours = partial(ringflash.recurrence, normalize=True, backend=backend)
    got = across(ring.layout(tokens, documents, strategy), ours, len(tensors), tensors)
    return worst_error(got, results(partial(each_document, scan, documents), tensors, torch.float64))


def scan_errors(head_parallel, strategy):
    ring = ringflash.Ring(head_parallel=head_parallel)
    cases = [(rule, *sequence) for rule in RULES for sequence in SEQUENCES[:2]]
    cases += [("gated delta", *sequence, 2) for sequence in SEQUENCES[1:]]
    return {str(case): scan_error(ring, strategy, *case) for case in cases}


@pytest.mark.parametrize(("size", "head_parallel", "strategy"), LAYOUTS)
def test_a_recurrence_equals_that_of_each_document_alone(size, head_parallel, strategy):
    for errors in ranks.run(size, scan_errors, head_parallel, strategy):
        assert all(error < 1e-4 for error in errors.values()), errors


def conv_errors(head_parallel, strategy):
    ring, errors = ringflash.Ring(head_parallel=head_parallel), {}
    for tokens, documents in SEQUENCES:
        for width, dilation in (4, 1), (3, 20):  # The second halo comes from several ranks.
            torch.manual_seed(0)
            tensors = [torch.randn(shape).to(DEVICE) for shape in [(2, tokens, 6), (6, width), (6,)]]

            def theirs(x, weight, bias, documents=documents, dilation=dilation):
                return each_document(lambda part: convolution(part, weight, bias, dilation), documents, x)

            ours = partial(ringflash.causal_conv, dilation=dilation, silu=True, backend="eager")
            got = across(ring.layout(tokens, documents, strategy), ours, 1, tensors)
            errors[tokens, width] = worst_error(got, results(theirs, tensors, torch.float64))
    return errors


@pytest.mark.parametrize(("size", "head_parallel", "strategy"), LAYOUTS)
def test_a_convolution_equals_that_of_each_document_alone(size, head_parallel, strategy):
    for errors in ranks.run(size, conv_errors, head_parallel, strategy):
        assert all(error < 1e-5 for error in errors.values()), errors


def error_without(direction):
    """The error when the scan in one direction gets zeros."""
    stock = getattr(stitching._PrefixScan, direction)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stitching._PrefixScan, direction, lambda self, x, *rest: stock(self, 0 * x, *rest))
        return scan_error(ringflash.Ring(), "contiguous", "gated delta", 140, [140])


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_comparison_sees_a_lost_state(direction):
    assert min(ranks.run(2, error_without, direction)) > 0.1


def refused(strategy, heads):
    ring = ringflash.Ring()
    layout = ring.layout(8, strategy=strategy)
    tensors = scan_inputs("mamba2", 8, heads=(2, heads[ring.rank]))
    with pytest.raises((ValueError, ringflash.RingMismatchError)) as error:
        ringflash.recurrence(*map(layout.shard, tensors), layout=layout, backend="eager")
    return str(error.value)


def test_a_striped_layout_and_ranks_that_differ_are_refused():
    assert all("'striped' layout" in text for text in ranks.run(2, refused, "striped", [2, 2]))
    assert all("rank 1 passed values=[4, 6]" in text for text in ranks.run(2, refused, "balanced", [2, 4]))


def bfloat16_error(rule):
    shapes = {"dims": (128, 128), "dtype": torch.bfloat16, "forgetting": 0.002}
    return scan_error(ringflash.Ring(), "balanced", rule, 700, [500, 1, 190], **shapes)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
def test_the_fastest_back_end_is_right_across_a_ring(rule):
    assert max(ranks.run(3, bfloat16_error, rule)) < 0.02


def bfloat16_error_on_a_tree(rule):
    documents = trees.random_tree(0, longest=150)
    packed = pack(trees.row_of(documents))
    shared = find_prefixes(packed, Thresholds())
    layout = BatchLayout(ringflash.Ring(), packed, {}, shared)
    dims = (128, 128) if torch.cuda.is_available() else (32, 32)  # The reference is slow on CPU.
    tensors = scan_inputs(rule, layout.tokens, dims=dims, dtype=torch.bfloat16, forgetting=0.002)

    def each_path(*tensors):
        paths = (x[:, shared.places] for x in tensors)
        return each_document(scan, map(len, documents), *paths)[:, shared.stored]

    got = across(layout, partial(ringflash.recurrence, normalize=True), len(tensors), tensors)
    return worst_error(got, results(each_path, tensors, torch.float64))


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["gated delta", "mamba2"])
def test_the_fastest_back_end_forks_its_state_on_a_tree(rule):
    assert max(ranks.run(2, bfloat16_error_on_a_tree, rule)) < 0.02
