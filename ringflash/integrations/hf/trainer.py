"""`RingTrainer`: Transformers' Trainer, with each batch shared by a ring."""

from collections.abc import Iterator
from itertools import islice
from math import ceil
from typing import Any

import torch
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from ringflash.integrations.hf import internals
from ringflash.integrations.hf.enabling import enable, is_checkpointed
from ringflash.integrations.hf.modules import transformer_in
from ringflash.integrations.hf.patches import attention
from ringflash.ring import Ring
from ringflash.ring.batch import IGNORED
from ringflash.ring.batch.sharding import shard_uncounted

_NEEDS_LOGITS = "it needs the whole logits, which are never stored"


class RingTrainer(Trainer):
    """A Trainer whose `per_device_*_batch_size` counts the sequences of one ring.

    Every target token of a step weighs the same, and so does every one of an evaluation. A model that
    is not enabled yet is enabled with the default options.

    Args:
        ring: by default, that of the DeepSpeed config's "ringflash" section, or else all ranks.
    """

    def __init__(self, *args: Any, ring: Ring | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._check_options()
        self.ring = self._checked_ring(ring)
        self._adopt(self.model)
        self.accelerator.prepare_data_loader = self._prepare_loader
        self._evaluating = False
        self._evaluated = torch.zeros(2, dtype=torch.float64)  # the summed loss, and its targets

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._adopt(super().call_model_init(trial))

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.ring.size

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """One step's shards. They carry their own count of targets, so Trainer gets none."""
        batches = list(islice(epoch_iterator, num_batches))
        return self.ring.shard(batches) if batches else [], None

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        self._evaluating = True
        try:
            return _EachOnce(super().get_eval_dataloader(eval_dataset), self.ring)
        finally:
            self._evaluating = False

    def evaluation_loop(
        self, dataloader: Any, description: str, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        self._evaluated = torch.zeros(2, dtype=torch.float64, device=self.args.device)
        output = super().evaluation_loop(
            dataloader, description, *args, metric_key_prefix=metric_key_prefix, **kwargs
        )
        if self.model_wrapped is self.model and not (self.is_in_train or self.is_fsdp_enabled):
            internals.forget_preparation(self.model)
        total, targets = self.accelerator.reduce(self._evaluated, "sum").tolist()
        if not targets:
            raise ValueError("The evaluation data holds no token with a target.")
        output.metrics[f"{metric_key_prefix}_loss"] = total / targets
        return output._replace(num_samples=output.num_samples if dataloader.sized else dataloader.samples)

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: Any, *_: Any, **__: Any) -> tuple[None, None, None]:
        shard = shard_uncounted(self.ring, inputs)
        with self.compute_loss_context_manager():
            summed = model(**shard, num_items_in_batch=1, **_without_routers(self.model)).loss
        self._evaluated += torch.stack([summed.double(), (shard["shift_labels"] != IGNORED).sum()])
        return None, None, None

    def predict(self, *_: Any, **__: Any) -> Any:
        raise ValueError(f"RingTrainer cannot predict: {_NEEDS_LOGITS}. Use evaluate() or hf.log_probs.")

    def _adopt(self, model: nn.Module) -> nn.Module:
        if not attention.is_enabled(transformer_in(model)):
            enable(model)
        if is_checkpointed(model):  # Trainer would replace it by one that runs attention twice.
            internals.turn_off_checkpointing(self.args)
        return model

    def _checked_ring(self, ring: Ring | None) -> Ring:
        if self.is_deepspeed_enabled:
            ring = self._ring_under_deepspeed(ring)
        ring = Ring() if ring is None else ring
        if not isinstance(ring, Ring):
            raise TypeError(f"ring must be a ringflash.Ring, not {type(ring).__name__}.")
        if self.args.world_size != ring.size * ring.data_size or self.args.device.type != ring.device.type:
            raise ValueError(
                f"Trainer runs {self.args.world_size} process(es) on {self.args.device.type}, but the "
                f"rings have {ring.size * ring.data_size} on {ring.device.type}, so gradients would not "
                'be averaged. On CPUs, pass use_cpu=True and ddp_backend="gloo" to TrainingArguments.'
            )
        return ring

    def _ring_under_deepspeed(self, ring: Ring | None) -> Ring:
        from ringflash.integrations import deepspeed

        held = self.accelerator.state.deepspeed_plugin.hf_ds_config
        settings = deepspeed.read_config(held.config)
        ring = deepspeed.ring_from(settings) if ring is None else ring
        deepspeed.config.check_ring(settings, ring)
        replicated = super().get_total_train_batch_size(self.args)
        if settings.get("train_batch_size") == replicated // ring.size:  # It counts real sequences.
            internals.set_deepspeed_batch(held, replicated)
        if ring.device.type == "cpu":
            deepspeed.internals.avoid_compiling(held.config)
        return ring

    def _check_options(self) -> None:
        args, loading = self.args, self.accelerator.dataloader_config
        refused = {
            "compute_metrics": (self.compute_metrics, _NEEDS_LOGITS),
            "compute_loss_func": (self.compute_loss_func, _NEEDS_LOGITS),
            "label_smoothing_factor": (args.label_smoothing_factor, _NEEDS_LOGITS),
            "use_liger_kernel": (args.use_liger_kernel, "it replaces the loss; see hf.enable's options"),
            "neftune_noise_alpha": (args.neftune_noise_alpha, "its noise would follow a shard's length"),
            "auto_find_batch_size": (args.auto_find_batch_size, "ranks would find different sizes"),
            "parallelism_config": (args.parallelism_config, "the ring splits the sequence itself"),
            "dispatch_batches": (loading.dispatch_batches, "each ring reads its own batches"),
            "average_tokens_across_devices=False": (
                not args.average_tokens_across_devices and args.world_size > 1,
                "a shard's own mean is not the sequence's",
            ),
            "batch_rebalance": (
                args.train_sampling_strategy == "batch_rebalance",
                "it gives a ring's ranks different samples",
            ),
            "DataParallel": (args.n_gpu > 1, "start one process for each GPU with torchrun"),
        }
        for name, (used, reason) in refused.items():
            if used:
                raise ValueError(f"RingTrainer cannot use {name}: {reason}.")

    def _prepare_loader(self, loader: DataLoader[Any], **_: Any) -> DataLoader[Any]:
        """Accelerate's preparation, with a batch for each ring, not each rank. Batches stay on the host."""
        if self._evaluating:
            return loader
        loading = self.accelerator.dataloader_config
        return prepare_data_loader(
            loader,
            num_processes=self.ring.data_size,
            process_index=self.ring.data_rank,
            rng_types=list(self.accelerator.rng_types),
            split_batches=loading.split_batches,
            even_batches=loading.even_batches,
            use_seedable_sampler=loading.use_seedable_sampler,
            data_seed=loading.data_seed,
            use_stateful_dataloader=loading.use_stateful_dataloader,
        )


def _without_routers(model: nn.Module) -> dict[str, bool]:
    """Evaluation leaves out the experts' balancing loss, which is no sum over tokens."""
    return {"output_router_logits": False} if hasattr(model.config, "output_router_logits") else {}


class _EachOnce:
    """Gives each batch of a loader to one ring. A ring left without gets a batch with no targets.

    So no sample counts twice, and all ranks make as many calls, which sharded weights need.
    """

    def __init__(self, loader: DataLoader[Any], ring: Ring) -> None:
        self._loader, self._ring = loader, ring
        self.dataset = loader.dataset
        self.sized = hasattr(loader.dataset, "__len__")
        self.samples = 0

    def __len__(self) -> int:
        return ceil(len(self._loader) / self._ring.data_size)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        batches, rank = iter(self._loader), self._ring.data_rank
        self.samples = 0
        while turn := list(islice(batches, self._ring.data_size)):
            self.samples += sum(len(batch["input_ids"]) for batch in turn)
            yield turn[rank] if rank < len(turn) else {"input_ids": turn[0]["input_ids"][:1, :1]}
