"""Carries rows of keys to the ranks that see them, and their gradients home.

A cargo is a tuple of (batch, tokens, heads, width) tensors of any dtypes. In transit tokens come
first, so that each peer's rows are one contiguous message. The buffers do not grow with the ring.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ringflash.ring.channels import Messages
from ringflash.ring.facts import Facts, Topic
from ringflash.ring.link import Link
from ringflash.ring.route import Parcel, Route
from ringflash.timing import timed

Cargo = tuple[Tensor, ...]


class Mail(NamedTuple):
    sends: Messages = ()
    receives: Messages = ()


class Line(NamedTuple):
    """Some ranks of a link, numbered from 0, and the call that they are making."""

    link: Link
    members: range
    facts: Facts

    @contextmanager
    def overlapping(self, purpose: str, *mails: Mail) -> Iterator[None]:
        """Start the transfers as one batch, and wait for them when the block ends."""
        sends = [(self.members[peer], x) for mail in mails for peer, x in mail.sends]
        receives = [(self.members[peer], x) for mail in mails for peer, x in mail.receives]
        with timed("ringflash.ring.step"), self.link.during(sends, receives, Topic.of(purpose, self.facts)):
            yield


class Outbound:
    """Brings each step's block while the step before it is computed."""

    def __init__(self, route: Route, cargo: Cargo) -> None:
        self._route, self._cargo = route, cargo
        self._outbox = _buffers(cargo, route.most_sent)
        self._inboxes = [_buffers(cargo, route.most_received) for _ in route.steps[1:3]]

    def mail(self, number: int) -> Mail:
        """The transfers that bring the block of this step."""
        if not self._route.travels(number):
            return Mail()
        step = self._route.steps[number]
        sends = [
            (parcel.peer, _packed(x.transpose(0, 1), parcel.rows, outbox[parcel.place]))
            for x, outbox in zip(self._cargo, self._outbox, strict=True)
            for parcel in step.sends
        ]
        return Mail(sends, _messages(self._inbox(number), step.receives))

    def block(self, number: int) -> Cargo:
        """The keys of this step, once its mail has arrived."""
        if not self._route.travels(number):
            return self._cargo
        step = self._route.steps[number]
        rows = slice(len(step.positions)) if step.order is None else step.order
        return tuple(_rows(x, rows).transpose(0, 1) for x in self._inbox(number))

    def _inbox(self, number: int) -> Cargo:
        return self._inboxes[(number - 1) % 2]


class Homebound:
    """Takes each step's fp32 gradients to their owners while the step after it is computed."""

    def __init__(self, route: Route, like: Cargo) -> None:
        self.totals = tuple(x.new_zeros(x.shape, dtype=torch.float32) for x in like)
        self._route = route
        self._outbox = _buffers(self.totals, route.most_received)
        self._inbox = _buffers(self.totals, route.most_sent)
        self._sums: Cargo = ()

    def sums(self, number: int) -> Cargo:
        """Where the gradients of this step's block are to be added."""
        if not self._route.travels(number):
            return self.totals
        rows = len(self._route.steps[number].positions)
        self._sums = tuple(x.new_zeros(len(x), rows, *x.shape[2:]) for x in self.totals)
        return self._sums

    def mail(self, number: int) -> Mail:
        """The transfers that take this step's gradients home: those that brought its block, reversed."""
        if not self._route.travels(number):
            return Mail()
        step, sums, self._sums = self._route.steps[number], self._sums, ()
        for x, outbox in zip(sums, self._outbox, strict=True):
            rows = slice(None) if step.reverse is None else step.reverse
            _copy_rows(x.transpose(0, 1), rows, outbox[: x.shape[1]])
        return Mail(_messages(self._outbox, step.receives), _messages(self._inbox, step.sends))

    def collect(self, number: int) -> None:
        """Add the gradients that this step's mail has brought, in a fixed order."""
        for parcel in self._route.steps[number].sends if self._route.travels(number) else ():
            for total, inbox in zip(self.totals, self._inbox, strict=True):
                if isinstance(parcel.rows, slice):
                    total.transpose(0, 1)[parcel.rows].add_(inbox[parcel.place])
                else:
                    total.transpose(0, 1).index_add_(0, parcel.rows, inbox[parcel.place])


def _buffers(cargo: Cargo, rows: int) -> Cargo:
    return tuple(x.new_empty(rows, len(x), *x.shape[2:]) for x in cargo)


def _messages(buffers: Cargo, parcels: Sequence[Parcel]) -> Messages:
    return [(parcel.peer, x[parcel.place]) for x in buffers for parcel in parcels]


def _rows(x: Tensor, rows: slice | Tensor) -> Tensor:
    return x[rows] if isinstance(rows, slice) else x.index_select(0, rows)


def _copy_rows(x: Tensor, rows: slice | Tensor, out: Tensor) -> Tensor:
    return out.copy_(x[rows]) if isinstance(rows, slice) else torch.index_select(x, 0, rows, out=out)


def _packed(x: Tensor, rows: slice | Tensor, spare: Tensor) -> Tensor:
    """The rows as a contiguous tensor: where they lie, or else in `spare`."""
    return x[rows] if isinstance(rows, slice) and x[rows].is_contiguous() else _copy_rows(x, rows, spare)
