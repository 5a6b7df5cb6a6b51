"""A trainer's ring, and the options that it refuses because they would not be exact on one."""

from typing import Any

from transformers import Trainer

from ringflash.base.checks import instance_of
from ringflash.integrations.hf import internals
from ringflash.integrations.hf.parts import transformer_in
from ringflash.ring import Ring

_NEEDS_LOGITS = "it needs the whole logits, which are never stored"


def refuse(trainer: Trainer, options: dict[str, tuple[Any, str]]) -> None:
    """Raise for the first option that is used. Each name has its value, and the reason to refuse it."""
    for name, (used, reason) in options.items():
        if used:
            raise ValueError(f"{type(trainer).__name__} cannot use {name} on a ring: {reason}.")


def trains_language_model(trainer: Trainer) -> bool:
    return transformer_in(trainer.model).can_generate()


def check_arguments(trainer: Trainer) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    adapter = getattr(getattr(trainer.model, "active_peft_config", None), "peft_type", None)
    refuse(
        trainer,
        {
            "neftune_noise_alpha": (args.neftune_noise_alpha, "its noise would follow a shard's length"),
            "auto_find_batch_size": (args.auto_find_batch_size, "ranks would find different sizes"),
            "parallelism_config": (accelerator.parallelism_config, "the ring splits the sequence itself"),
            "dispatch_batches": (
                accelerator.dataloader_config.dispatch_batches,
                "each ring reads its own batches",
            ),
            "dataloader_in_order=False": (
                args.dataloader_num_workers > 1 and not args.dataloader_in_order,
                "a ring's ranks would get their batches in different orders",
            ),
            "batch_rebalance": (
                args.train_sampling_strategy == "batch_rebalance",
                "it gives a ring's ranks different samples",
            ),
            "prefix tuning": (adapter == "PREFIX_TUNING", "its prefix is a cache of keys and values"),
            "DataParallel": (args.n_gpu > 1, "start one process for each GPU with torchrun"),
        },
    )


def check_metrics(trainer: Trainer) -> None:
    """Refuse what needs a language model's logits. A classifier's are small, and every rank has them."""
    if trains_language_model(trainer):
        refused = {
            "compute_metrics": (trainer.compute_metrics, _NEEDS_LOGITS),
            "compute_loss_func": (callable(trainer.compute_loss_func), _NEEDS_LOGITS),
            "label_smoothing_factor": (trainer.args.label_smoothing_factor, _NEEDS_LOGITS),
        }
    else:
        per_batch = trainer.compute_metrics and trainer.args.batch_eval_metrics
        reason = "rings finish on different batches, so compute_result cannot be signalled once"
        refused = {"batch_eval_metrics": (per_batch, reason)}
    refuse(trainer, refused)


def check_prediction(trainer: Trainer) -> None:
    if trains_language_model(trainer):
        raise ValueError(
            f"{type(trainer).__name__} cannot predict: {_NEEDS_LOGITS}. Use evaluate() or hf.log_probs."
        )


def checked_ring(trainer: Trainer, ring: Ring | None) -> Ring:
    """Return `ring` or, by default, that of the DeepSpeed config's "ringflash" section, or else all ranks."""
    if ring is not None:
        instance_of("ring", ring, Ring)
    if trainer.is_deepspeed_enabled:
        ring = _ring_under_deepspeed(trainer, ring)
    ring, args = Ring() if ring is None else ring, trainer.args
    if args.world_size != ring.size * ring.data_size or args.device.type != ring.device.type:
        raise ValueError(
            f"Trainer runs {args.world_size} process(es) on {args.device.type}, but the "
            f"rings have {ring.size * ring.data_size} on {ring.device.type}, so gradients would not "
            'be averaged. On CPUs, pass use_cpu=True and ddp_backend="gloo" to TrainingArguments.'
        )
    return ring


def _ring_under_deepspeed(trainer: Trainer, ring: Ring | None) -> Ring:
    from ringflash.integrations import deepspeed

    args, hf_config = trainer.args, trainer.accelerator.state.deepspeed_plugin.hf_ds_config
    settings = deepspeed.read_config(hf_config.config)
    ring = deepspeed.ring_from(settings) if ring is None else ring
    deepspeed.config.check_ring(settings, ring)
    replicated = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    if settings.get("train_batch_size") == replicated // ring.size:  # It counts real sequences.
        internals.set_deepspeed_batch(hf_config, replicated)
    if ring.device.type == "cpu":
        deepspeed.internals.avoid_compiling(hf_config.config)
    return ring
