"""`RingTrainer`: Transformers' Trainer, with each batch shared by a ring."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from ringflash.integrations.hf.enabling import options_of
from ringflash.integrations.hf.modules import is_classifier, transformer_in, without_balancing
from ringflash.integrations.hf.patches import backbone
from ringflash.integrations.hf.trainer import shifted_labels
from ringflash.integrations.hf.trainer.mixin import RingMixin
from ringflash.ring import Ring
from ringflash.ring.batch import IGNORED
from ringflash.ring.batch.sharding import shard_uncounted


class RingTrainer(RingMixin):
    """A Trainer whose `per_device_*_batch_size` counts the sequences of one ring.

    A classifier, or a model that was enabled with `ring=`, gets whole batches, and everything is as in
    Trainer. Any other gets the shards of `ring.shard`, and every target of an evaluation weighs the same.
    A model that is not enabled yet is enabled with the default options.

    Args:
        ring: by default the model's, that of the DeepSpeed config's "ringflash" section, or else all ranks.
    """

    def __init__(self, *args: Any, ring: Ring | None = None, **kwargs: Any) -> None:
        if of_trl := [base for base in type(self).__mro__ if base.__module__.startswith("trl.")]:
            raise TypeError(
                f"RingTrainer cannot be mixed into TRL's {of_trl[0].__name__}, whose loss needs whole "
                "batches. Import SFTTrainer, DPOTrainer, RewardTrainer or GRPOTrainer from "
                "ringflash.integrations.trl instead."
            )
        self._evaluated = torch.zeros(2, dtype=torch.float64)  # the summed loss, and its targets
        super().__init__(*args, ring=ring, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        if self._whole:
            return super().get_batch_samples(map(self._with_targets, epoch_iterator), num_batches, device)
        batches = list(islice(epoch_iterator, num_batches))
        shards = self.ring.shard(batches) if batches else []
        if self._has_own_loss:
            for shard in shards:
                shard["labels"] = shard["labels"].as_subclass(shifted_labels.ShiftedLabels)
        return shards, None  # Shards carry their own count of targets.

    def evaluation_loop(
        self, dataloader: Any, description: str, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        self._evaluated = torch.zeros(2, dtype=torch.float64, device=self.args.device)
        output = super().evaluation_loop(
            dataloader, description, *args, metric_key_prefix=metric_key_prefix, **kwargs
        )
        if not self._whole:
            total, targets = self.accelerator.reduce(self._evaluated, "sum").tolist()
            if not targets:
                raise ValueError("The evaluation data holds no token with a target.")
            output.metrics[f"{metric_key_prefix}_loss"] = total / targets
        return output

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._whole:
            return super().prediction_step(model, self._with_targets(inputs), *args, **kwargs)
        shard = shard_uncounted(self.ring, inputs)
        with self.compute_loss_context_manager():
            summed = model(**shard, num_items_in_batch=1, **without_balancing(self.model)).loss
        if not self._evaluates_filler:
            self._evaluated += torch.stack([summed.double(), (shard["shift_labels"] != IGNORED).sum()])
        return None, None, None

    @property
    def _has_own_loss(self) -> bool:
        return getattr(self.compute_loss, "__func__", None) is not Trainer.compute_loss

    def _takes_whole_batches(self, model: nn.Module) -> bool:
        return (options_of(model) or {}).get("ring") is not None or is_classifier(transformer_in(model))

    @contextmanager
    def _ring_step(self) -> Iterator[None]:
        if self._whole:
            with super()._ring_step():
                yield
            return
        try:
            yield
        except (AttributeError, TypeError) as error:
            if self._has_own_loss and "NoneType" in str(error):  # It has probably asked for the logits.
                raise ValueError(f"compute_loss failed: {error}. {shifted_labels.WAY_OUT}") from error
            raise

    def _with_targets(self, batch: Any) -> Any:
        """The labels that a shard would have, so that Trainer counts the targets that the model finds."""
        if not transformer_in(self.model).can_generate() or "shift_labels" in batch:
            return batch
        batch = {"labels": batch.get("input_ids"), **batch}
        with backbone.splitting(self.model, self.ring):
            labels = backbone.with_document_labels(transformer_in(self.model), batch)["labels"]
        return batch | {"labels": labels}
