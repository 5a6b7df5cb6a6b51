"""Dense attention, which shares no code with the product, and the rule that results are held to."""

import importlib.util
import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
HOPPER = GPU and torch.cuda.get_device_capability() == (9, 0)
CUDNN = (
    GPU
    and torch.cuda.get_device_capability() in [(9, 0), (10, 0), (10, 3)]
    and importlib.util.find_spec("cudnn") is not None
)
BACKENDS = ["eager", "portable", *["hopper"] * HOPPER]  # These take every option.
ALL_BACKENDS = BACKENDS + ["cudnn"] * CUDNN
HALF = torch.bfloat16 if GPU else torch.float16  # Triton's interpreter cannot compute in bfloat16
BLOCK = 128  # rows that are judged together

torch.backends.cudnn.allow_tf32 = False  # By default a vision tower's convolution rounds float32.


def inputs(queries, keys=None, *, batch=1, heads=(4, 2), dims=(64, 64), dtype=HALF, seed=0, device=DEVICE):
    """Random q, k, v and dout: the same on every rank and device."""
    keys = queries if keys is None else keys
    generator = torch.Generator().manual_seed(seed)
    shapes = [
        (queries, heads[0], dims[0]),
        (keys, heads[1], dims[0]),
        (keys, heads[1], dims[1]),
        (queries, heads[0], dims[1]),
    ]
    return [torch.randn(batch, *shape, generator=generator).to(device, dtype) for shape in shapes]


def visible(queries, keys=None, *, causal=False, window=None, documents=None, spans=None):
    """bool (1 or batch, queries, keys). `spans` is a list of (lo, hi) pairs."""
    keys = queries if keys is None else keys
    j = torch.arange(keys)
    behind = (torch.arange(queries)[:, None] + keys - queries - j)[None]
    seen = (behind >= 0) | (not causal)
    if window is not None:
        seen = seen & (behind.abs() < window)
    if documents is not None:
        rows = documents if documents and isinstance(documents[0], list) else [documents]
        ids = [[n for n, length in enumerate(row) for _ in range(length)] for row in rows]
        ids = torch.tensor([row + [-1] * (keys - len(row)) for row in ids])
        seen = seen & (ids[:, :, None] == ids[:, None]) & (ids[:, None] >= 0)
    if spans is not None:
        seen = seen & (sum((lo[..., None] <= j) & (j < hi[..., None]) for lo, hi in spans) > 0)
    return seen


def dense(q, k, v, seen, *, kept=None, **options):
    """(out, lse). `kept` is dropout's factor on each weight.

    The weights and the output are rounded to the inputs' dtype. Scores and sums have at least 32 bits: a
    score of 300 in bfloat16 could be off by 1, and any result would look good beside such a reference.
    """
    p, lse = _softmax(q, k, seen, **options)
    weights = (p if kept is None else p * kept.to(p.dtype)).to(v.dtype).to(p.dtype)
    return (weights @ heads_first(v.to(p.dtype), q)).to(v.dtype).transpose(1, 2), lse


def heads_first(x, q):
    """(batch, heads of q, tokens, dim)"""
    return x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2)


def _softmax(q, k, seen, *, scale=None, softcap=None, alibi_slopes=None, sinks=None):
    """The weights, (batch, heads, queries, keys), and lse. `sinks` is (heads,) or shaped like lse."""
    q, k = (heads_first(x.to(torch.promote_types(x.dtype, torch.float32)), q) for x in (q, k))
    s = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        s = softcap * torch.tanh(s / softcap)
    if alibi_slopes is not None:
        i, j = (torch.arange(n, device=q.device) for n in s.shape[2:])
        s = s - alibi_slopes[..., None, None].to(s.dtype) * (i[:, None] + len(j) - len(i) - j).abs()
    s = s.masked_fill(~seen.to(s.device)[:, None], -math.inf)
    sinks = s.new_full((1,), -math.inf) if sinks is None else sinks.to(s.dtype)
    s = torch.cat([s, _by_row(sinks).expand(s.shape[:3])[..., None]], 3)
    empty = (s == -math.inf).all(3, keepdim=True)
    s = s.masked_fill(empty, 0.0)
    p = s.softmax(3).masked_fill(empty, 0.0)[..., :-1]
    return p, s.logsumexp(3).masked_fill(empty[..., 0], -math.inf)


def _by_row(sinks):
    return sinks[:, None] if sinks.dim() == 1 else sinks


def differentiate(attend, q, k, v, dout, dlse=None, **options):
    """Run `attend(q, k, v, **options) -> (out, lse)` both ways. Returns its results by name."""
    leaves = {"dq": q, "dk": k, "dv": v, "dsinks": options.get("sinks")}
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items() if x is not None}
    if "dsinks" in leaves:
        options["sinks"] = leaves["dsinks"]
    out, lse = attend(leaves["dq"], leaves["dk"], leaves["dv"], **options)
    outputs, upstream = ([out], [dout]) if dlse is None else ([out, lse], [dout, dlse.to(lse.dtype)])
    gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
    return {"out": out.detach(), "lse": lse.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_matches(results, q, k, v, dout, seen, dlse=None, **options):
    """Hold each of `results` (named as by `differentiate`) to the error rule.

    Every block of 128 rows is judged by itself, in each batch row and head, because the first rows of a
    causal result are far larger than the rest. The L2 norm of its error against float64 may be the sum of:

    - Twice that of `dense` in the inputs' dtype, which rounds about as often as a kernel does.
    - The block's rounding noise (`_noise`). It stands for what a kernel rounds and `dense` does not, and for
      blocks in which `dense` happens to be exact.
    - The noise of the block's noisiest row. The norm of many independent errors stays close to its mean,
      but a block may have one row, or one that outweighs the rest. Noise is 2.4 standard deviations, so
      such a row gets nearly 5, and a block of even rows gets little more than before.

    For random inputs in bfloat16 that is about 1% of the block's norm, and in float16 an eighth of that.
    """
    expected = expectations(q, k, v, dout, seen, dlse, **options)
    for name, result in results.items():
        assert_within(name, result, expected[name])


class Expected(NamedTuple):
    exact: torch.Tensor  # in float64
    allowed: torch.Tensor  # the norm of each block's error, (batch, heads, blocks)


def expectations(q, k, v, dout, seen, dlse=None, *, fp8=False, **options):
    """An `Expected` for each result. With `fp8`, q, k and v must be those that precision="fp8" rounds to."""
    doubles = [x.detach().double() for x in (q, k, v, dout)]
    exact = differentiate(dense, *doubles, dlse, seen=seen, **options)
    rounded = differentiate(dense, q, k, v, dout, dlse, seen=seen, **options)
    with torch.no_grad():
        noise = _noise(*doubles, seen, dlse, exact, q.dtype, fp8, **options)
    expected = {}
    for name, want in exact.items():
        rows = _in_blocks(noise[name])
        allowed = 2 * block_errors(name, rounded[name], want) + rows.sum(3).sqrt() + rows.amax(3).sqrt()
        expected[name] = Expected(want, allowed)
    return expected


def assert_within(name, result, expected, first_row=0):
    """Hold one result to its `Expected`. `first_row` is where it starts in the sequence, for the message."""
    want, result = expected.exact, result.detach().to(expected.exact.device)
    assert result.shape == want.shape, f"{name} has shape {result.shape}, not {want.shape}"
    assert torch.equal(result == -math.inf, want == -math.inf), f"{name} has -inf in the wrong places"
    errors = block_errors(name, result, want)
    refused = ~(errors <= expected.allowed)  # NaN is refused too.
    if refused.any():
        ratios = (errors / expected.allowed).nan_to_num(math.inf).masked_fill(~refused, 0)
        worst = batch, head, block = tuple(map(int, torch.unravel_index(ratios.argmax(), ratios.shape)))
        error, allowed, norm = errors[worst], expected.allowed[worst], block_errors(name, 0, want)[worst]
        raise AssertionError(
            f"{name} is off by {error:.3g} ({error / norm:.3%}), where {allowed:.3g} ({allowed / norm:.3%}) "
            f"is allowed, in the block from row {first_row + block * BLOCK} of batch row {batch}, head "
            f"{head}. {int(refused.sum())} of {refused.numel()} blocks are refused."
        )


def block_errors(name, result, exact):
    """The L2 norm of the difference in each block, (batch, heads, blocks). A sink is a block of its own."""
    squares = (result - exact.double()).masked_fill(exact == -math.inf, 0.0).square()
    if name == "dsinks":
        squares = squares[None, :, None] if squares.dim() == 1 else squares
    elif name != "lse":
        squares = squares.sum(3).mT
    return _in_blocks(squares).sum(3).sqrt()


def _in_blocks(rows):
    """(batch, heads, rows) as (batch, heads, blocks, BLOCK)."""
    blocks = -(-rows.shape[2] // BLOCK)
    return pad(rows, (0, blocks * BLOCK - rows.shape[2])).unflatten(2, (blocks, BLOCK))


def _noise(q, k, v, dout, seen, dlse, exact, dtype, fp8, *, kept=None, **options):
    """The square of each row's rounding noise, (batch, heads, rows), for each result.

    Rounding x moves it by at most u |x|, where u is half of the dtype's eps, and by 0.42 u |x| in the root
    mean square. Noise takes every rounding at its largest and their signs as independent, so squares add.
    A kernel cannot avoid these:

    - It rounds P and dS before it multiplies them. Each term of out, dq, dk and dv has that error, even
      where the terms cancel.
    - It takes delta = rowsum(dO * O) from its own output, and so with that output's noise. Where one key
      has all the weight, dS = P (dP - delta) should be zero, and that noise is all that is left.
    - It rounds each result once.

    lse may be off by as much as a typical weight of its row is in proportion, since it scales them all.
    """
    p, lse = _softmax(q, k, seen, **options)
    kv_heads, seen = k.shape[2], seen.to(q.device)[:, None]
    scale = q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
    q, k, v, dout, out = (heads_first(x, q) for x in (q, k, v, dout, exact["out"]))
    q2, k2, v2, dout2 = (x.square().sum(3, keepdim=True) for x in (q, k, v, dout))
    kept, dlse = 1 if kept is None else kept.to(p), 0 if dlse is None else dlse.to(p)

    # Below `least`, float16 has a fixed spacing, and the other dtypes are flushed to zero.
    u = torch.finfo(dtype).eps / 2
    least = max(torch.finfo(dtype).tiny, torch.finfo(torch.float32).tiny / u)
    p_size = p.clamp(min=least) * seen
    # A sum of n terms in fp32 has n roundings. Tensor cores truncate after every 16, and that adds up.
    terms = max(p.shape[2:])
    u2 = u**2 + 2.0**-48 * (terms + (terms / 16) ** 2)
    # A score is such a sum too, and its error is its weight's relative error. `score_size` bounds it.
    score_size = 1 + lse.nan_to_num(neginf=0.0).abs()[..., None] - p_size.clamp(min=least).log()
    p_u2 = u2 + 2.0**-48 * q.shape[3] * score_size.square()
    if options.get("softcap") is not None and dtype != torch.float32:  # A GPU's tanh has 11 bits.
        p_u2 += (2.0**-11 * score_size.clamp(max=options["softcap"])).square()
    if fp8:  # The forward pass has the exact 8-bit q and k, and all else has them rounded to the dtype.
        p_u2 += 2 * (u * scale) ** 2 * (q.square() @ k.square().mT)

    p_noise = p_u2 * (p_size * kept).square()
    forward_noise = p_noise + (2.0**-8 * p * kept).square() if fp8 else p_noise  # It rounds P to bfloat16.
    dp, delta = dout @ v.mT, (dout * out).sum(3) - dlse
    delta_noise = (forward_noise * dp.square()).sum(3) + u2 * ((dout * out).square().sum(3) + dlse**2)
    ds_noise = p_u2 * ((p_size * (dp * kept - delta[..., None])).abs().clamp(min=least) * seen).square()

    def by_kv_head(x):
        return x[..., 0].unflatten(1, (kv_heads, -1)).sum(2)

    noise = {
        "out": (forward_noise @ v2)[..., 0],
        "dq": scale**2 * ((ds_noise @ k2)[..., 0] + delta_noise * (p @ k).square().sum(3)),
        "dk": scale**2 * by_kv_head((ds_noise + delta_noise[..., None] * p.square()).mT @ q2),
        "dv": by_kv_head(p_noise.mT @ dout2),
    }
    noise = {
        name: x + u2 * exact[name].abs().clamp(min=least).square().sum(3).mT for name, x in noise.items()
    }
    noise["lse"] = (p * p_u2).sum(3) + u2 + (2.0**-22 * lse.nan_to_num(neginf=0.0)).square()
    if "dsinks" in exact:
        sink_weights = (_by_row(options["sinks"]) - lse).exp().nan_to_num(0.0)
        rows = sink_weights.square() * (delta_noise + noise["lse"] * delta.square())
        noise["dsinks"] = rows.sum((0, 2))[None, :, None] if options["sinks"].dim() == 1 else rows
    return noise
