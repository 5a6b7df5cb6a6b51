"""Dense attention, which shares no code with the product, and the rule that results are held to."""

import math

import torch

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
HOPPER = GPU and torch.cuda.get_device_capability() == (9, 0)
BACKENDS = ["eager", "portable", *["hopper"] * HOPPER]
HALF = torch.bfloat16 if GPU else torch.float16  # Triton's interpreter cannot compute in bfloat16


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


def dense(q, k, v, seen, *, scale=None, softcap=None, alibi_slopes=None, sinks=None, kept=None):
    """(out, lse), computed in the inputs' dtype. `kept` is dropout's factor on each weight."""
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    s = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        s = softcap * torch.tanh(s / softcap)
    if alibi_slopes is not None:
        i, j = (torch.arange(n, device=q.device) for n in s.shape[2:])
        s = s - (alibi_slopes[..., None, None].double() * (i[:, None] + len(j) - len(i) - j).abs()).to(
            s.dtype
        )
    s = s.masked_fill(~seen.to(s.device)[:, None], -math.inf)
    sink = s.new_full((1,), -math.inf) if sinks is None else sinks.to(s.dtype)[:, None, None]
    s = torch.cat([s, sink.expand(*s.shape[:3], 1)], 3)
    empty = (s == -math.inf).all(3, keepdim=True)
    s = s.masked_fill(empty, 0.0)
    p = s.softmax(3).masked_fill(empty, 0.0)[..., :-1]
    out = (p if kept is None else p * kept.to(p.dtype)) @ v
    return out.transpose(1, 2), s.logsumexp(3).masked_fill(empty[..., 0], -math.inf)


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

    The largest error against float64 may be twice that of `dense` in the inputs' dtype (three times
    for gradients), plus four units in the last place at the scale of the terms that are summed.
    """
    exact = differentiate(dense, *(x.double() for x in (q, k, v, dout)), dlse, seen=seen, **options)
    rounded = differentiate(dense, q, k, v, dout, dlse, seen=seen, **options)
    terms = _term_sizes(q, k, v, dout, exact, options)
    for name, result in results.items():
        want, result = exact[name], result.to(q.device)
        assert result.shape == want.shape, f"{name} has shape {result.shape}, not {want.shape}"
        assert torch.equal(result == -math.inf, want == -math.inf), f"{name} has -inf in the wrong places"
        finite = want > -math.inf
        error, usual = (_largest((x.double() - want)[finite]) for x in (result, rounded[name]))
        last_place = torch.finfo(q.dtype).eps / 2 * max(terms[name], _largest(want[finite]))
        allowed = (3 if name.startswith("d") else 2) * usual + 4 * last_place
        assert error <= allowed, f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"


def _term_sizes(q, k, v, dout, exact, options):
    """The root of the summed squares of each result's terms. They may cancel, as in dq for a single key.

    A query's weights add up to 1. Those of a key or a sink can be large for many queries.
    """
    scale = abs(q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"])
    q_size, k_size, v_size, do_size = (_rms(x) for x in (q, k, v, dout))
    dp_size = do_size * v_size * v.shape[3] ** 0.5
    key_weights = max(1, _largest(exact["dv"].square().mean(3)) ** 0.5 / (do_size or 1))
    sinks = options.get("sinks")
    sink_weights = (
        1 if sinks is None else max(1, _largest((sinks[:, None] - exact["lse"]).exp().norm(dim=(0, 2))))
    )
    return {
        "out": v_size,
        "lse": scale * q_size * k_size * q.shape[3] ** 0.5,
        "dq": dp_size * k_size * scale,
        "dk": dp_size * q_size * scale * key_weights,
        "dv": do_size,
        "dsinks": dp_size * sink_weights,
    }


def _rms(x):
    return x.double().square().mean().sqrt().item() if x.numel() else 0.0


def _largest(x):
    return x.abs().max().item() if x.numel() else 0.0
