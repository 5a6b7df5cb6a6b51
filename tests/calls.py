"""Random calls for property tests: plain data that can be sent to ranks, and the check of each."""

from functools import partial
from typing import NamedTuple

import torch
from hypothesis import strategies as st

import ringflash
from tests import reference
from tests.reference import DEVICE, GPU, HALF

OPTIONS = ("softcap", "alibi", "sinks", "dropout", "deterministic")

# Each of these compiles its own kernels, so they are listed. Everything else is drawn.
KINDS = [
    ((64, 64), HALF, ()),
    ((128, 128), HALF, OPTIONS),
    ((80, 80), torch.float16, ("softcap", "sinks")),
    ((192, 128), HALF, ("alibi", "deterministic")),
    ((256, 256), HALF, ("dropout",)),
    ((24, 40), torch.float32, OPTIONS),
    *[
        ((128, 128), HALF, options)
        for options in [(), ("deterministic",), ("alibi",), ("softcap",), ("dropout",)] * GPU
    ],
    *[(dims, HALF, ()) for dims in [(96, 96), (256, 256), (192, 128), (64, 200), (512, 512)] * GPU],
    *[((328, 400), torch.float16, OPTIONS)] * GPU,
]


def kind_name(kind):
    dims, dtype, options = kind
    return "-".join([*map(str, dims), str(dtype).removeprefix("torch."), *options])


class Call(NamedTuple):
    kind: tuple
    batch: int
    queries: int
    keys: int
    heads: tuple
    mask: dict  # as `reference.visible` takes it
    scale: float | None
    with_dlse: bool
    seed: int


@st.composite
def span_pairs(draw, batch, queries, keys):
    """One or two disjoint sets of spans. Some rows are empty, wherever they lie."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    rows, sets = draw(st.sampled_from([1, batch])), draw(st.integers(1, 2))
    bounds = (
        torch.randint(keys + 1, (2 * sets, rows, queries), generator=generator).sort(0).values.sort(2).values
    )
    empty = torch.rand(sets, rows, queries, generator=generator) < draw(st.sampled_from([0, 0, 0.3]))
    return [
        (lo, torch.where(none, lo, hi)) for lo, hi, none in zip(bounds[::2], bounds[1::2], empty, strict=True)
    ]


def documents(tokens):
    ends = st.lists(st.integers(0, tokens), min_size=1, max_size=4).map(sorted)
    return ends.map(lambda ends: [b - a for a, b in zip([0, *ends], ends, strict=False)])


@st.composite
def masks(draw, batch, queries, keys, in_a_ring=False):
    mask = {"causal": draw(st.booleans()), "window": draw(st.none() | st.integers(1, keys + 2))}
    if queries == keys and draw(st.booleans()):
        per_row = not in_a_ring and draw(st.booleans())
        mask["documents"] = (
            [draw(documents(keys)) for _ in range(batch)] if per_row else draw(documents(keys))
        )
    if draw(st.integers(0, 2)) == 0:
        mask["spans"] = draw(span_pairs(batch, queries, keys))
    return mask


@st.composite
def calls(draw, kind, longest, in_a_ring=False):
    lengths = st.integers(1, longest) | st.integers(longest // 2, longest)
    batch, queries = draw(st.integers(1, 2)), draw(lengths)
    keys = queries if in_a_ring or draw(st.booleans()) else draw(lengths)
    return Call(
        kind,
        batch,
        queries,
        keys,
        heads=draw(st.sampled_from([(2, 2), (2, 1), (4, 2), *[(6, 2), (8, 1)] * GPU])),
        mask=draw(masks(batch, queries, keys, in_a_ring)),
        scale=draw(st.sampled_from([None, None, 0.3])),
        with_dlse=draw(st.booleans()),
        seed=draw(st.integers(0, 2**16)),
    )


def mask_options(mask):
    """`mask`, as `ringflash.attention` takes it."""
    spans = [ringflash.Spans(lo, hi) for lo, hi in mask.get("spans", ())]
    return {**mask, "spans": spans[0] | spans[1] if len(spans) == 2 else next(iter(spans), None)}


def kept_weights(batch, heads, queries, keys, dropout, seed, **options):
    """Dropout's factor on each weight, (batch, heads, queries, keys), read off with V = identity."""
    q, k = (torch.zeros(batch, tokens, heads, 16, device=DEVICE) for tokens in (queries, keys))
    v = torch.eye(keys, device=DEVICE)[None, :, None].expand(batch, -1, heads, -1)
    out = ringflash.attention(q, k, v, dropout=dropout, seed=seed, **{"backend": "eager", **options})
    return (out.transpose(1, 2) > 0).double() / (1 - dropout)


def check(call, backend, run=None):
    """Hold a call to the error rule. `run(q, k, v, dout, dlse, **options)` gives its results by name."""
    (dims, dtype, chosen), (heads, _) = call.kind, call.heads
    shape = {"batch": call.batch, "heads": call.heads, "dims": dims, "dtype": dtype, "seed": call.seed}
    inputs = reference.inputs(call.queries, call.keys, **shape)
    random = partial(torch.rand, generator=torch.Generator().manual_seed(call.seed))
    dlse = random(call.batch, heads, call.queries).to(DEVICE) if call.with_dlse else None
    params = {
        "scale": call.scale,
        "softcap": 4.0 if "softcap" in chosen else None,
        "alibi_slopes": random(call.batch, heads).to(DEVICE) / 8 if "alibi" in chosen else None,
        "sinks": 3 * random(heads).to(DEVICE) if "sinks" in chosen else None,
    }
    dropout = {"dropout": 0.3, "seed": call.seed} if "dropout" in chosen else {}
    run = run or partial(reference.differentiate, partial(ringflash.attention, return_lse=True))
    options = {"deterministic": "deterministic" in chosen, "backend": backend, **mask_options(call.mask)}
    results = run(*inputs, dlse, **params, **dropout, **options)
    kept = kept_weights(call.batch, heads, call.queries, call.keys, **dropout) if dropout else None
    seen = reference.visible(call.queries, call.keys, **call.mask)
    reference.assert_matches(results, *inputs, seen, dlse, kept=kept, **params)


def takes(backend, kind):
    return backend != "hopper" or kind[1] != torch.float32
