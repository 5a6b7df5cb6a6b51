"""What every back end is given and must do: one block of queries against one block of keys.

Tensors are (batch, tokens, heads, dim) with any strides, and never empty. Inside the kernels,
scores, maxima and log-sum-exps are in base 2: multiplied by log2(e).
"""

import math
from typing import Any, Literal, NamedTuple, Protocol, get_args

import torch
from torch import Tensor

from ringflash.base.masks.spec import BlockMask
from ringflash.base.masks.tile_order import TILE

BackendName = Literal["hopper", "cudnn", "portable", "eager"]  # fastest first; each is a module beside this
BACKENDS: tuple[str, ...] = get_args(BackendName)

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
LOG2_E = math.log2(math.e)
LOWEST = -1e30  # the maximum of no scores: finite, so that a query without keys gives no NaN
LARGEST_TILE = TILE  # Positions, dropout's codes and stats are padded so that kernels can read whole tiles

# A sampled backward pass computes or skips tiles of this size, whatever those of the kernels are.
TILE_QUERIES, TILE_KEYS = 64, 128
SKIPPED = 255  # in place of a level
SHARE_GROUP, SHARE_UNIT = 16, 2**20  # See `Keys`.
WHOLE_SHARE = SHARE_UNIT * TILE_QUERIES / SHARE_GROUP**0.5  # of a tile that has all its queries' weight


class AttentionParams(NamedTuple):
    """How a call turns q . k into weights. Scale, softcap, ALiBi, sinks and dropout apply in that order."""

    scale: float
    softcap: float | None = None
    slopes: Tensor | None = None  # fp32 (batch, heads), contiguous
    sinks: Tensor | None = None  # fp32 (heads,), contiguous
    dropout: float = 0.0  # Kernels only drop weights: the caller scales up the output.
    seed: Tensor | None = None  # one int64 on the device, for dropout and for sampling
    deterministic: bool = False
    first_head: int = 0  # the number of this block's first head among all the call's heads
    fp8: bool = False  # the forward kernel gets q, k and v as `fp8.quantize` makes them
    tolerance: float = 0.0  # the relative error of a sampled backward pass, or 0 for an exact one

    def check_length(self, tokens: int) -> None:
        if self.slopes is not None and tokens > 2**24:
            raise ValueError(
                f"ALiBi's positions are fp32, so it takes at most {2**24:,} tokens, not {tokens:,}."
            )

    @property
    def dropout_seed(self) -> Tensor | None:
        return self.seed if self.dropout else None

    @property
    def needs_positions(self) -> bool:
        return self.slopes is not None or self.dropout > 0


class Queries(NamedTuple):
    q: Tensor
    dtype: torch.dtype  # of the result
    positions: Tensor | None  # fp32 (padded queries,), for ALiBi
    codes: Tensor | None  # int32 (batch, heads, padded queries): random numbers; see `common/dropout.py`
    early: "Early | None" = None


class Keys(NamedTuple):
    """A block of keys. For sampling, `shares` and `levels` are (batch, heads, tiles of queries, of keys).

    A query's share in a tile is the tile's weight over that of all its keys so far, going from the last key
    to the first. For each SHARE_GROUP queries, forward adds the L2 norm of their shares, times SHARE_UNIT,
    and 2 more to mark the tile as unmasked. Integers make that sum the same in any order.
    """

    k: Tensor
    v: Tensor
    mask: BlockMask
    positions: Tensor | None  # fp32 (padded keys,), for ALiBi
    codes: Tensor | None  # int32 (padded keys,), for dropout
    shares: Tensor | None = None  # int32, for forward to add to
    levels: Tensor | None = None  # uint8: backward counts a tile 2^level times, unless it is SKIPPED


class State(NamedTuple):
    """The online softmax's (m, l, O) over the keys so far, in contiguous fp32."""

    m: Tensor  # (batch, heads, queries): the score that the weights are relative to
    l: Tensor  # (batch, heads, queries): the sum of the weights
    o: Tensor  # (batch, queries, heads, dim): the weighted sum of the values


class Result(NamedTuple):
    out: Tensor  # (batch, queries, heads, dim), contiguous
    lse: Tensor  # fp32 (batch, heads, queries), a natural logarithm


class Early(NamedTuple):
    """A back end may finish queries in the last block in which they see keys, and skip them from then on."""

    last_blocks: Tensor  # int32: that block's number, for each tile of LARGEST_TILE queries
    block: int  # the current block's number
    result: Result  # where finished queries are written


class Gradients(NamedTuple):
    """The sums so far, in fp32 unless `Backend.writes_key_gradients`. `dq` still lacks the factor `scale`.

    Each is contiguous, except in a ring: there a head's dk and dv lie side by side in one contiguous tensor.
    """

    dq: Any  # what `Backend.new_query_sums` returned
    dk: Tensor
    dv: Tensor

    @property
    def joint_width(self) -> int:
        """The width of the tensor that dk and dv share in a ring, or 0 if they are separate."""
        return 0 if self.dk.is_contiguous() else self.dk.shape[3] + self.dv.shape[3]


class Backend(Protocol):
    """What the module of a back end provides."""

    NAME: str

    def refusal(self, q: Tensor, v: Tensor, params: AttentionParams) -> str | None:
        """Why these inputs and options cannot run here, if they cannot."""

    def forward(
        self,
        queries: Queries,
        keys: Keys,
        params: AttentionParams,
        before: State | None,
        after: State | Result,
    ) -> None:
        """Merge the keys into the state `before` (None at first). `after` is that state, or the result."""

    def row_stats(self, result: Result, dout: Tensor, dlse: Tensor | None) -> Tensor:
        """fp32 (batch, heads, 2, padded queries): lse in base 2, then rowsum(dout * out) - dlse.

        Where a query has no keys or does not exist, its lse is +inf, which makes its weights 0.
        """

    def writes_key_gradients(self, q: Tensor, k: Tensor, mask: BlockMask, params: AttentionParams) -> bool:
        """Whether `backward` also takes dk and dv in the inputs' dtype, which it then overwrites.

        Where a block is the only one, that saves three passes over memory. Keys that no query sees, or
        whose tiles are all skipped, may be left unwritten.
        """

    def backward(
        self,
        queries: Queries,
        keys: Keys,
        params: AttentionParams,
        dout: Tensor,
        stats: Tensor,
        sums: Gradients,
    ) -> None:
        """Add this block's share to the gradients."""

    def new_query_sums(self, q: Tensor) -> Any:
        """Start `Gradients.dq` at zero. The back end chooses its form."""

    def rounded(self, total: Any, factor: float, q: Tensor) -> Tensor:
        """`Gradients.dq` times `factor`, rounded once, in the shape and dtype of `q`."""


class BackwardInputs(NamedTuple):
    """A call's inputs, its result, and that result's gradients."""

    q: Tensor
    k: Tensor
    v: Tensor
    result: Result
    dout: Tensor
    dlse: Tensor | None
    record: Tensor | None = None  # what forward wrote there, if backward is to sample


class InputGradients(NamedTuple):
    """A call's finished gradients. They are contiguous and in the inputs' dtype, but `dsinks` is fp32."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dsinks: Tensor | None


class Attention(Protocol):
    """A whole call. It gives a back end the keys: at once on one device, or block by block in a ring."""

    def pair_count(self, q: Tensor) -> int:
        """How many unmasked (query, key) pairs this process computes, over the whole batch and all heads."""

    def shared_seed(self, seed: Tensor) -> Tensor:
        """The dropout seed to use, given the one that this process drew."""

    def is_worth_sampling(self, q: Tensor) -> bool:
        """Whether a sampled backward pass could be faster. All ranks give the same answer."""

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        params: AttentionParams,
        backend: Backend,
        record: Tensor | None = None,
    ) -> Result:
        """Attend, and fill `record`, which has `sampling.record.record_size` bytes."""

    def backward(
        self, inputs: BackwardInputs, params: AttentionParams, backend: Backend
    ) -> InputGradients: ...


def writes_key_gradients(q: Tensor, k: Tensor, mask: BlockMask, params: AttentionParams) -> bool:
    """The default for a back end: it only adds to fp32 sums."""
    return False


def new_query_sums(q: Tensor) -> Tensor:
    """The default for a back end: dq is summed in the shape of q."""
    return q.new_zeros(q.shape, dtype=torch.float32)


def new_stats(lse: Tensor) -> Tensor:
    """Allocate the result of `Backend.row_stats`."""
    batch, heads, queries = lse.shape
    return torch.empty(batch, heads, 2, queries + -queries % LARGEST_TILE, dtype=lse.dtype, device=lse.device)
