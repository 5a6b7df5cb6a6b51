"""How much each tile adds to the gradients, as a fraction of their norms. It is an estimate.

A tile's part of dV is about its share of the weight times the size of its queries' dO. Its parts of dQ and
dK also grow with the values, and with the keys or the queries.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringflash.kernels.contract import SHARE_UNIT, TILE_QUERIES, WHOLE_SHARE, BackwardInputs
from ringflash.kernels.sampling.record import CODES_PER_OCTAVE, WHOLE_CODE

CODES = 512
CODE_OF_ONE = 2 * WHOLE_CODE  # the importance of a tile whose part is as large as the whole gradient
_HALF_OF_ONE_QUERY = CODES_PER_OCTAVE * round(math.log2(SHARE_UNIT / 2))

# A gradient's squared norm is this fraction of what it would be if each query had all its weight in one tile.
# Flat attention has less: _FLAT over the number of tiles that the weight is spread across. Both are fitted to
# the layers of SmolLM2, trained and untrained, so that the worst layer's error is within twice the tolerance.
_PEAKED, _FLAT = 0.18, 15.0
_NEGLIGIBLE = 1e-5  # a query's part of its tile's squared size


def importance_of(
    shares: Tensor, inputs: BackwardInputs, delta: Tensor, ring_sum: Callable[[Tensor], Tensor]
) -> Tensor:
    """The code of each tile's importance, as int16, from that of its share. The largest of the three counts.

    A tile that holds half of any query's weight so far gets the highest code, as the diagonal always does.
    """
    sizes, of_gradient = _squared_sizes(inputs, delta, shares.shape[2])
    norms = ring_sum((of_gradient * _concentration(shares)).sum((1, 2, 3)))
    dq, dk, dv = sizes / norms[:, None, None, None]
    codes = dq.fmax(dk).fmax(dv).log2() * (CODES_PER_OCTAVE / 2) + (CODE_OF_ONE - WHOLE_CODE)
    codes = codes.nan_to_num(255).clamp(0, 255).short()  # Without an estimate, every tile matters.
    return (shares + codes[..., None]).masked_fill_(shares >= _HALF_OF_ONE_QUERY, CODES - 1)


def _squared_sizes(inputs: BackwardInputs, delta: Tensor, tiles: int) -> tuple[Tensor, Tensor]:
    """What each tile of queries adds to dQ, dK and dV for a share of 1, as (3, batch, heads, tiles).

    The first result is for a sample's error, and the second for the gradient. They differ in two ways. A row
    of dS sums to zero, so what all keys have in common cancels in the whole dQ, but not in a sample. And a
    share is a mean over the tile's queries. If few of them have a gradient, their own may be far larger.
    """
    heads, queries = delta.shape[1:]
    (q_square, _), (k_square, k_variance), (_, v_variance) = (_moments(x, heads) for x in inputs[:3])
    dout = torch.linalg.vector_norm(inputs.dout, dim=3, dtype=torch.float32).transpose(1, 2).square()
    rows = torch.stack([delta.square().addcmul_(dout, v_variance), dout])  # delta has the LSE's gradient.
    rows = pad(rows, (0, tiles * TILE_QUERIES - queries)).unflatten(3, (tiles, TILE_QUERIES))
    ds, dv = rows.sum(4)
    counted = (rows[0] > _NEGLIGIBLE * ds[..., None]).sum(3)
    sparsity = (TILE_QUERIES / counted).clamp(max=WHOLE_SHARE / SHARE_UNIT).square()
    dk = ds * q_square
    return torch.stack([ds * k_square, dk, dv]) * sparsity, torch.stack([ds * k_variance, dk, dv])


def _moments(x: Tensor, heads: int) -> Tensor:
    """The mean square and the variance of each head's elements, as (2, batch, heads, 1), from some tokens."""
    stride = x.shape[1] // 256 + 1
    some = x[:, stride // 2 :: stride].float()
    if not some.shape[1]:
        return some.new_zeros(2, len(x), heads, 1)
    variance, mean = torch.var_mean(some, 1, correction=0)
    moments = torch.stack([variance.addcmul(mean, mean), variance]).mean(3, keepdim=True)
    return moments.repeat_interleave(heads // x.shape[2], 2)


def _concentration(shares: Tensor) -> Tensor:
    """Each head's `_PEAKED` or less, as (batch, heads, 1), from some of its tiles of queries.

    A share is relative to the keys so far. So under flat attention the n-th tile has 1 / n, and the sum of
    the shares is the logarithm of the number of tiles. Its mean is weighted by itself, to leave out padding.
    """
    stride = shares.shape[2] // 32 + 1
    sums = (shares[:, :, stride // 2 :: stride] / CODES_PER_OCTAVE).exp2().sum(3)
    sums = sums * 2 ** -(WHOLE_CODE / CODES_PER_OCTAVE)
    log_tiles = sums.square().sum(2, keepdim=True) / sums.sum(2, keepdim=True).clamp(min=1e-9)
    return (_FLAT * (-log_tiles).exp()).clamp(1e-4, _PEAKED)
