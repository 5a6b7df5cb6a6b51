"""A collator's batch as one packed row: without padding, its documents found and its labels shifted."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringflash.base.masks.spans import is_integer_tensor

IGNORED = -100  # the label of a token that has no target
_READ = ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids")
# What a flattening collator adds for other kernels. It says no more than position_ids does.
IMPLIED = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
# A 0 in one of these means that the token is no target.
TARGET_MASKS = (
    "completion_mask",
    "assistant_masks",
    "assistant_mask",
    "loss_mask",
    "label_mask",
    "loss_weights",
    "weights",
)


class Packed(NamedTuple):
    columns: dict[str, Tensor]  # each (tokens, ...): input_ids, position_ids, shift_labels and any others
    documents: list[int]
    kept: Tensor  # bool (rows, width): where the tokens stood in the batch

    @property
    def targets(self) -> int:
        return int((self.columns["shift_labels"] != IGNORED).sum())


def pack(batch: Any) -> Packed:
    given, others = _checked(batch)
    ids = given["input_ids"]
    kept = given.get("attention_mask", torch.ones_like(ids)).bool()
    positions = given["position_ids"] if "position_ids" in given else kept.cumsum(1) - 1
    real = partial(_selected, kept)
    begins = real(document_starts(positions, kept))
    labels = masked_labels({"labels": ids, **given, **others})
    if "shift_labels" in given:
        targets = real(given["shift_labels"])
    else:
        targets = real(labels).masked_fill(begins, IGNORED).roll(-1)
    columns = {"input_ids": real(ids), "position_ids": real(positions), "shift_labels": targets}
    for name, x in columns.items():
        wrong = (x < 0) & (x != IGNORED) if name == "shift_labels" else x < 0
        if wrong.any():
            hint = f" A token without a target has the label {IGNORED}." if name == "shift_labels" else ""
            raise ValueError(f"The batch's {name.removeprefix('shift_')} hold {int(x[wrong][0])}.{hint}")
    documents = begins.nonzero()[:, 0].diff(append=torch.tensor([len(begins)], device="cpu")).tolist()
    return Packed(columns | {name: real(x) for name, x in others.items()}, documents, kept)


def document_starts(positions: Tensor, real: Tensor) -> Tensor:
    """Mark the tokens that start a document: a row's first, and any whose position does not increase.

    All three are (rows, tokens). Tokens that are not `real` are padding, and are passed over.
    """
    kept = _selected(real, positions)
    starts = _selected(real, real.cumsum(1) == 1) | (kept <= kept.roll(1))
    return torch.zeros(real.shape, dtype=torch.bool, device=real.device).masked_scatter(real, starts)


def masked_labels(batch: Mapping[str, Any]) -> Tensor:
    """The batch's labels, with `IGNORED` wherever one of its `TARGET_MASKS` is 0."""
    labels: Any = batch.get("labels")
    for name, mask in target_masks(batch).items():
        if batch.get("shift_labels") is not None:
            raise ValueError(
                f"The batch has both shift_labels and {name}, which may or may not be shifted too. "
                f"Set the labels that it leaves out to {IGNORED}, and remove or rename it."
            )
        if mask.shape != labels.shape:
            raise ValueError(f"{name} has shape {tuple(mask.shape)}, but the labels {tuple(labels.shape)}.")
        labels = labels.masked_fill(mask.to(labels.device) == 0, IGNORED)
    return labels


def target_masks(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those of `TARGET_MASKS` that the batch has, with a value for each token."""
    masks = {name: batch.get(name) for name in TARGET_MASKS}
    return {name: x for name, x in masks.items() if isinstance(x, Tensor) and x.ndim == 2}


def refuse_implied(batch: Mapping[str, Any]) -> None:
    """Refuse documents that are given only in the form that other kernels take."""
    implied = [name for name in IMPLIED if batch.get(name) is not None]
    if implied and batch.get("position_ids") is None:
        raise ValueError(f"{implied[0]} is not read. Pass position_ids that restart in each document.")


def _selected(mask: Tensor, x: Tensor) -> Tensor:
    """`x[mask]`. Indexing is slow, and a packed batch needs none."""
    return x.flatten(0, 1) if mask.all() else x[mask.to(x.device)]


def _checked(batch: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The entries that are read, as int64 CPU tensors of one shape, and the other per-token tensors."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"A batch is a dict with input_ids, not a {type(batch).__name__}.")
    entries = {name: value for name, value in batch.items() if value is not None}
    if "layout" in entries:
        raise ValueError("This batch is a shard already. Call ring.shard once, on the whole batch.")
    if "input_ids" not in entries:
        raise ValueError(f"A batch needs input_ids, but this one has only {list(entries)}.")
    refuse_implied(entries)
    given = {name: _integers(name, entries[name]) for name in _READ if name in entries}
    shape = given["input_ids"].shape
    for name, x in given.items():
        if x.shape != shape and not (name == "position_ids" and x.shape == (1, shape[1])):
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but input_ids {tuple(shape)}.")
    mask = given.get("attention_mask")
    if mask is not None and not torch.equal(mask, mask.clamp(0, 1)):
        raise ValueError("attention_mask must hold only 0 and 1. To pack documents, pass position_ids.")
    others = {name: x for name, x in entries.items() if name not in _READ + IMPLIED}
    if entries["input_ids"].ndim == 1:  # one row, without a dimension for the batch
        others = {name: x[None] if getattr(x, "shape", ()) == shape[1:] else x for name, x in others.items()}
    for name, x in others.items():
        if not isinstance(x, Tensor) or x.shape[:2] != shape:
            raise ValueError(
                f"The batch's {name!r} cannot be sharded: it is no tensor whose shape starts with that of "
                f"input_ids, {tuple(shape)}. Remove it from the batch. Images need whole batches: "
                "hf.enable(model, ring=ring)."
            )
    return {name: x.expand(shape) for name, x in given.items()}, others


def _integers(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(value).__name__}. Give the loader a collator.")
    if value.ndim not in (1, 2):
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but must be (rows, tokens).")
    whole = value.to("cpu", torch.int64)
    if not is_integer_tensor(value) and not (name == "attention_mask" and (whole == value.cpu()).all()):
        raise TypeError(f"{name} must hold integers, not {value.dtype}.")
    return torch.atleast_2d(whole)
