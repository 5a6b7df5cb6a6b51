"""`RingTrainer`: Transformers' Trainer, with each batch shared by a ring."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import Trainer

from ringflash.integrations.hf.record import required_record
from ringflash.integrations.hf.split import document_targets
from ringflash.integrations.hf.trainer import options
from ringflash.integrations.hf.trainer.mixin import RingMixin
from ringflash.ring import Ring
from ringflash.ring.batch.packing import IGNORED, TARGET_MASKS, masked_labels


class RingTrainer(RingMixin):
    """A Trainer whose `per_device_*_batch_size` counts the sequences of one ring.

    `compute_loss` gets whole batches, as in Trainer, and the model splits them. A model that is not enabled
    yet is enabled with the default options.

    Args:
        ring: by default the model's, that of the DeepSpeed config's "ringflash" section, or else all ranks.
        sampled_backward: as for `hf.enable`. By default the model keeps its own setting.
    """

    _signature_columns: list[str]

    def __init__(self, *args: Any, ring: Ring | None = None, **kwargs: Any) -> None:
        if of_trl := [base for base in type(self).__mro__ if base.__module__.startswith("trl.")]:
            raise TypeError(
                f"RingTrainer cannot be mixed into TRL's {of_trl[0].__name__}, whose head it does not split. "
                "Import the trainer from ringflash.integrations.trl instead."
            )
        super().__init__(*args, ring=ring, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        return super().get_batch_samples(map(self._with_labels, epoch_iterator), num_batches, device)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().prediction_step(model, self._with_labels(inputs), *args, **kwargs)

    @contextmanager
    def _ring_step(self) -> Iterator[None]:
        """The tiled loss returns no logits, so it is off for a `compute_loss` that names them."""
        record = required_record(self.model, "RingTrainer")
        code: Any = getattr(self.compute_loss, "__code__", None)
        is_own = code is not None and code is not Trainer.compute_loss.__code__
        needs_logits = is_own and "logits" in (*code.co_names, *code.co_consts, *code.co_varnames)
        chosen = replace(record.options, tiled_loss=record.options.tiled_loss and not needs_logits)
        with super()._ring_step(), patch.object(record, "options", chosen):
            yield

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with patch.object(self, "data_collator", partial(_collate, self.data_collator)):
            return super()._get_dataloader(*args, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        """Trainer drops the dataset's columns that the model does not name. These decide the targets."""
        super()._set_signature_columns_if_needed()
        if options.trains_language_model(self):
            self._signature_columns = list(dict.fromkeys([*self._signature_columns, *TARGET_MASKS]))

    def _with_labels(self, batch: Any) -> Any:
        """Give the batch the labels that the model will learn, so that Trainer counts the same targets."""
        if not options.trains_language_model(self) or "shift_labels" in batch:
            return batch
        labels = masked_labels({"labels": batch.get("input_ids"), **batch})
        targets = document_targets({**batch, "labels": labels})
        # A row's first label counts only if something is put before it, as in prompt tuning.
        return {**batch, "labels": torch.cat([labels[:, :1], targets[:, :-1]], 1)}


def _collate(collator: Any, samples: list[Any]) -> Any:
    """Refuse a collator that drops a mask of targets without applying it to the labels."""
    batch = collator(samples)
    for name in TARGET_MASKS:
        if isinstance(samples[0], Mapping) and name in samples[0] and name not in batch:
            masks = [torch.as_tensor(sample[name]) for sample in samples]
            labels = batch.get("labels", batch.get("input_ids"))
            if masks[0].ndim and (labels != IGNORED).sum() > sum(mask.count_nonzero() for mask in masks):
                raise ValueError(
                    f"The collator drops {name}, so tokens that it leaves out would be targets. Give each "
                    f"sample labels that are {IGNORED} there, or use a collator that keeps it."
                )
    return batch
