"""Recurrent layers in plain PyTorch, in fp32 and linear memory.

The scan works on chunks of tokens. Inside a chunk, all tokens are computed at once from the state that the
chunk starts with, so only the states are carried by a loop. Each step takes one chunk of every sequence.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ringflash.kernels.recurrent.contract import Offsets, ScanInputs

_CHUNK = 64
_CHANNEL_CHUNK = 16  # A decay for each channel takes chunk * key_dim numbers a token.
_SHORT_CHUNKS = (4, 16)  # for sequences that fit in one, so that padding stays in step with the tokens


def scan_refusal(v: Tensor, key_dim: int) -> str | None:
    return None


def scan(
    inputs: ScanInputs, offsets: Offsets, first: Tensor | None, scale: float, normalize: bool
) -> tuple[Tensor, Tensor | None]:
    q, k, v, decay, beta = inputs
    q, k = (unit_length(x.float()) if normalize else x.float() for x in (q, k))
    inputs, lengths = ScanInputs(q * scale, k, v, decay, beta), offsets.host.diff()
    longest = _CHUNK if decay.ndim == 3 else _CHANNEL_CHUNK
    sizes = torch.full_like(lengths, longest)
    for size in reversed(_SHORT_CHUNKS):
        sizes[lengths <= size] = size

    out, last = torch.zeros_like(v), first
    for size in sizes.unique().tolist():
        sequences = (sizes == size).nonzero()[:, 0]
        sequences = sequences[lengths[sequences].argsort(descending=True, stable=True)]
        active, tokens, slots = _chunk_slots(offsets.host[sequences], lengths[sequences], size)
        sequences, tokens, slots = (x.to(v.device) for x in (sequences, tokens, slots))
        grid = partial(_chunked, v.shape[2], (sum(active), size), tokens, slots)
        chunks = ScanInputs._make(None if x is None else grid(x) for x in inputs)
        outs, states = _scan_chunks(chunks, None if first is None else first[sequences], active)
        out = out.index_copy(1, tokens, outs.transpose(1, 2).flatten(0, 1)[None, slots].to(v.dtype))
        last = None if last is None else last.index_copy(0, sequences, torch.cat(states[::-1]))
    return out, last


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, silu: bool) -> Tensor:
    history = functional.pad(x, (0, 0, (weight.shape[1] - 1) * dilation, 0))
    return convolve_after(history, weight, bias, dilation, silu)


def convolve_after(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, silu: bool) -> Tensor:
    """The convolution of (rows, tokens, channels), for the tokens that have their whole window in `x`."""
    tokens = x.shape[1] - (weight.shape[1] - 1) * dilation
    out = torch.zeros((), device=x.device) if bias is None else bias.float()
    for tap, factors in enumerate(weight.float().unbind(1)):
        out = torch.addcmul(out, x.narrow(1, tap * dilation, tokens), factors)
    return (functional.silu(out) if silu else out).to(x.dtype)


def unit_length(x: Tensor) -> Tensor:
    return (x * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def _chunk_slots(starts: Tensor, lengths: Tensor, size: int) -> tuple[list[int], Tensor, Tensor]:
    """Lay out a grid with every sequence's first chunk, then every second one, and so on. Longer ones lead.

    Returns how many sequences are active in each of these steps, their tokens, and those tokens' slots.
    """
    counts = ((lengths + size - 1) // size).clamp(min=1)
    active = len(counts) - counts.bincount().cumsum(0)[:-1]
    sequences = torch.repeat_interleave(lengths)
    places = torch.arange(len(sequences), device="cpu") - (lengths.cumsum(0) - lengths)[sequences]
    chunks = (active.cumsum(0) - active)[places // size] + sequences
    return active.tolist(), starts[sequences] + places, chunks * size + places % size


def _chunked(heads: int, grid: tuple[int, int], tokens: Tensor, slots: Tensor, x: Tensor) -> Tensor:
    """Reshape to (chunks, heads, size, width). Unused slots hold zeros, which do not change the state."""
    x = torch.atleast_3d(x[0].index_select(0, tokens).float()).repeat_interleave(heads // x.shape[2], 1)
    filled = x.new_zeros(math.prod(grid), *x.shape[1:]).index_copy(0, slots, x)
    return filled.unflatten(0, grid).transpose(1, 2)


def _scan_chunks(chunks: ScanInputs, first: Tensor | None, active: list[int]) -> tuple[Tensor, list[Tensor]]:
    """Return the output and, given `first`, the last states of the sequences that end in each step.

    Without it, a sequence of one chunk gets no state, which may be far larger than its tokens.
    """
    q, k, v, decay, beta = chunks
    decayed = decay.cumsum(2)  # from the chunk's start up to each token, as a logarithm
    reads = None  # Under the delta rule, a token writes its value minus reads @ (the chunk's first state).
    if beta is not None:
        # The delta rule writes what the state does not predict yet, so a write depends on the earlier ones.
        system, terms = beta * _scores(k, k, decayed), beta * torch.cat([v, k * decayed.exp()], 3)
        solved = torch.linalg.solve_triangular(system, terms, upper=False, unitriangular=True)
        v, reads = solved.split([v.shape[3], k.shape[3]], 3)
    keys_at_end = (k * (decayed[:, :, -1:] - decayed).exp()).mT
    kept = decayed[:, :, -1, :, None].exp()

    by_step = ([None] * len(active) if x is None else x.split(active) for x in (v, reads, keys_at_end, kept))
    state, states, writes, last = first, [], [], []
    for going_on, values, read, keys, factor in zip([*active[1:], 0], *by_step, strict=True):
        assert values is not None and keys is not None
        if state is None:
            writes.append(values)
            state = keys[:going_on] @ values[:going_on]
            continue
        states.append(state)
        writes.append(values if read is None else values - read @ state)
        state = factor * state + keys @ writes[-1]
        if going_on < len(state):
            state, ended = state.split([going_on, len(state) - going_on])
            last.append(ended)
    out = _scores(q, k, decayed) @ torch.cat(writes)
    if states:
        stateless = 0 if first is not None else active[0]
        out[stateless:] += (q * decayed.exp())[stateless:] @ torch.cat(states)
    return out, last


def _scores(a: Tensor, b: Tensor, decayed: Tensor) -> Tensor:
    """`a[i] . b[j]`, with the decay between the two tokens, for `j <= i` of each chunk; else 0."""
    size = a.shape[2]
    later = torch.ones(size, size, dtype=torch.bool, device=a.device).triu(1)
    between = (decayed[:, :, :, None] - decayed[:, :, None]).masked_fill(later[..., None], -math.inf).exp()
    if decayed.shape[3] == 1:
        return (a @ b.mT) * between[..., 0]
    return ((between * b[:, :, None]) @ a[..., None])[..., 0]
