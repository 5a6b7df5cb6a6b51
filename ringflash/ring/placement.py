"""Where every token of a sequence lies. This is plain host code, the same on every rank."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ringflash.checks import flag, whole_number
from ringflash.masks.spans import is_integer_tensor
from ringflash.ring import deal as deals
from ringflash.ring.balance import Hints, balanced
from ringflash.ring.deal import Deal, even_split

FIXED = {"contiguous": deals.contiguous, "zigzag": deals.zigzag, "striped": deals.striped}
STRATEGIES = ("balanced", *FIXED)
MOST_TOKENS = 2**31 - 1  # spans are int32


class Placement:
    """A deal to teams of `head_parallel` consecutive ranks, each of which splits its share contiguously."""

    def __init__(self, deal: Deal, documents: tuple[int, ...] | None = None, head_parallel: int = 1) -> None:
        self.deal, self.documents, self.head_parallel = deal, documents, head_parallel
        self.tokens = deal.tokens
        self.real_tokens = self.tokens if documents is None else sum(documents)
        self.counts = [count for total in deal.counts() for count in even_split(total, head_parallel)]

    def positions(self, rank: int) -> Tensor:
        team, member = divmod(rank, self.head_parallel)
        start = sum(self.counts[rank - member : rank])
        return self.deal.share(team).numbers()[start : start + self.counts[rank]]

    def filled(self) -> "Placement":
        """With padding at the end for the ranks that would otherwise hold no token."""
        if min(self.counts):
            return self
        documents = (self.tokens,) if self.documents is None else self.documents
        return Placement(self.deal.padded(self.head_parallel), documents, self.head_parallel)


def place(
    tokens: int,
    ranks: int,
    documents: Iterable[int] | Tensor | None = None,
    strategy: str = "balanced",
    causal: bool = True,
    window: int | None = None,
    head_parallel: int = 1,
) -> Placement:
    """Check `Ring.layout`'s arguments, and deal the tokens."""
    tokens, teams = whole_number("tokens", tokens), ranks // head_parallel
    if tokens > MOST_TOKENS:
        raise ValueError(f"tokens must be at most {MOST_TOKENS:,}, not {tokens:,}.")
    lengths = None if documents is None else _checked_lengths(documents, tokens)
    hints = Hints(flag("causal", causal), None if window is None else whole_number("window", window, least=1))
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(STRATEGIES)}, not {strategy!r}.")
    if teams == 1:
        deal = deals.contiguous(tokens, 1)
    elif strategy == "balanced":
        deal = balanced(tokens, teams, (tokens,) if lengths is None else lengths, hints)
    else:
        deal = FIXED[strategy](tokens, teams)
    return Placement(deal, lengths, head_parallel)


def _checked_lengths(documents: Any, tokens: int) -> tuple[int, ...]:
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
