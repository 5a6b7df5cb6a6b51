"""The strategies of `Ring.layout`, and the checks on its arguments."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from ringflash.base.checks import flag, whole_number
from ringflash.base.masks.spans import is_integer_tensor
from ringflash.base.masks.spec import MaskSpec
from ringflash.ring.partition.balance import balanced
from ringflash.ring.partition.partition import Partition, even_split, integers
from ringflash.ring.partition.tree import Tree


def contiguous(tokens: int, size: int) -> Partition:
    return Partition.of_chunks(integers(even_split(tokens, size)), integers(range(size)), size)


def zigzag(tokens: int, size: int) -> Partition:
    """Owner r holds chunks r and 2 * size - 1 - r."""
    owners = integers([*range(size), *reversed(range(size))])
    return Partition.of_chunks(integers(even_split(tokens, 2 * size)), owners, size)


def striped(tokens: int, size: int) -> Partition:
    owners = torch.arange(tokens, device="cpu") % size
    return Partition.of_chunks(torch.ones_like(owners), owners, size)


FIXED = {"contiguous": contiguous, "zigzag": zigzag, "striped": striped}
STRATEGIES = ("balanced", *FIXED)
MOST_TOKENS = 2**31 - 1  # spans are int32


def partition_tokens(
    tokens: int,
    ranks: int,
    documents: Iterable[int] | Tensor | None = None,
    strategy: str = "balanced",
    causal: bool = True,
    window: int | None = None,
    head_parallel: int = 1,
    tree: Tree | None = None,
) -> Partition:
    """Check `Ring.layout`'s arguments, and partition the tokens. A `tree` has the documents as branches."""
    tokens, size = whole_number("tokens", tokens), ranks // head_parallel
    if tokens > MOST_TOKENS:
        raise ValueError(f"tokens must be at most {MOST_TOKENS:,}, not {tokens:,}.")
    lengths = None if documents is None else _checked_lengths(documents, tokens)
    window = None if window is None else whole_number("window", window, least=1)
    mask = MaskSpec(flag("causal", causal), window)
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(STRATEGIES)}, not {strategy!r}.")
    if size == 1:
        partition = contiguous(tokens, 1)
    elif strategy == "balanced":
        partition = balanced(tokens, size, (tokens,) if lengths is None else lengths, mask, tree)
    else:
        partition = FIXED[strategy](tokens, size)
    return replace(partition, documents=lengths, head_parallel=head_parallel, tree=tree)


def _checked_lengths(documents: object, tokens: int) -> tuple[int, ...]:
    if isinstance(documents, Tensor) and is_integer_tensor(documents):
        documents = documents.tolist()
    if isinstance(documents, str | Tensor) or not isinstance(documents, Iterable):
        raise TypeError(f"documents must be a list of integer lengths, not {documents!r}.")
    documents = list(documents)
    if any(isinstance(length, list | tuple) for length in documents):
        raise ValueError(
            "In a ring, documents is one list of lengths for every row. "
            "To give rows their own, lay them end to end, as ring.shard does."
        )
    lengths = tuple(whole_number("A document's length", length) for length in documents)
    if sum(lengths) > tokens:
        raise ValueError(
            f"The documents add up to {sum(lengths)} tokens, but the layout has {tokens}. "
            "Pass their lengths, not their offsets."
        )
    return lengths
