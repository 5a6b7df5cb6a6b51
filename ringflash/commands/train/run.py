"""One run of `ringflash train`, from its options to its exported model."""

import dataclasses
import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ringflash.commands import launch, storage
from ringflash.commands.data.tokenizer import Tokenizer
from ringflash.commands.out_of_memory import explaining_memory
from ringflash.commands.train import (
    context,
    dataset,
    engines,
    folder,
    lora,
    messages,
    model,
    router_loss,
    settings,
)
from ringflash.commands.train.checkpoint import migrate
from ringflash.commands.train.checkpoint.load import Checkpoint, latest
from ringflash.commands.train.engines import zero_config
from ringflash.commands.train.export import room
from ringflash.commands.train.export.config import described
from ringflash.commands.train.export.exporter import Exporter
from ringflash.commands.train.loop import Loop
from ringflash.commands.train.options import Options
from ringflash.commands.train.weights.loader import Loader
from ringflash.distributed import bootstrap, job
from ringflash.integrations.hf.configs import context_of
from ringflash.integrations.hf.record import required_record
from ringflash.monitor import Monitor
from ringflash.ring import Ring

_PROFILED_STEP = 3  # The first two compile kernels and allocate the optimizer's state.

log = logging.getLogger(__name__)


def main(options: Options) -> None:
    """All checks come before the first write to the run's folder, so a refused run changes nothing."""
    launch.warn_if_a_last_save_may_be_cut_short()
    with messages.shown(), ExitStack() as held:
        zero_file = zero_config.read(options)
        options = zero_config.merged(options, zero_file)
        zero_config.export_wandb_settings(zero_file)
        ring = _ring(options)
        options = zero_config.with_batch(options, zero_file, ring.data_size)
        config = model.read_config(options)
        out = job.on_first(lambda: folder.claim(options.out, options.resume, held))
        folder.check_shared(out)
        checkpoint = job.on_first(lambda: _checkpoint_in(out))
        if checkpoint:
            options = model.with_runs_tokenizer(options, checkpoint.identity["origin"])
        chosen = _settings(options, config, ring, checkpoint)
        chosen = zero_config.with_sections(chosen, options, zero_file, is_resumed=checkpoint is not None)
        if not (checkpoint and options.rope_scaling and migrate.restore_rope(config, checkpoint.identity)):
            context.extend(config, chosen.tokens, options.rope_scaling)
        if checkpoint:
            checkpoint.check_model(described(config))
        tokenizer = model.tokenizer_of(options, config, is_resumed=checkpoint is not None)
        log.info("Reading the data.")
        data = dataset.load(options, chosen, tokenizer, out, checkpoint.identity if checkpoint else None)
        job.wait_for_all()  # One node may have had the tokens in its cache, and another not.
        if options.epochs:
            steps = data.steps_in(options.epochs, chosen.batch)
            in_steps = dataclasses.replace(options, epochs=None, steps=steps)
            chosen = dataclasses.replace(chosen, steps=_settings(in_steps, config, ring, checkpoint).steps)
        identity: dict[str, Any] = data.identity | {"model": described(config)}

        advice = partial(messages.out_of_memory, options, chosen, ring)
        held.enter_context(explaining_memory(advice, (RuntimeError, MemoryError)))
        log.info("Loading the model.")
        routed = router_loss.configured(config, chosen.router_loss)
        loader = model.build(options, routed, chosen, checkpoint.shapes if checkpoint else ())
        network = loader.model
        job.wait_for_all()  # One node may have had the model's files, and another not.
        exporter = _exporter(options, chosen, config, loader, tokenizer, out)
        job.on_first(lambda: _check_export(exporter, network, options, checkpoint), patiently=True)
        if chosen.lora_rank and not checkpoint and any(x.corpus.longest_example for x in data.parts):
            job.on_first(lambda: lora.check_stop_tokens(loader.base, chosen, tokenizer))
        engine = engines.create(options.engine, loader, chosen, ring, zero_file)
        job.wait_for_all()
        identity["frozen"] = loader.frozen_fingerprint()
        identity["origin"] = model.origin(options, loader.base, tokenizer)
        if checkpoint:
            checkpoint.check_frozen(identity["frozen"], loader.base.missing())
        shape = required_record(network, "train").shape
        messages.describe(options, shape, engine, ring, out)
        loop = Loop(options, ring, engine, data, out, identity, shape.window)
        if checkpoint:
            loop.restore(checkpoint)
            log.info("Resuming from %s.", checkpoint.folder)
        if loop.progress.step < chosen.steps:
            with _monitor(loop, network) as monitor:
                loop.train(monitor)
        job.on_first(
            lambda: exporter.write(Checkpoint(storage.checkpoints_of(out)[chosen.steps])), patiently=True
        )


def _ring(options: Options) -> Ring:
    given: dict[str, Any] = {
        "size": options.ring_size,
        "head_parallel": options.head_parallel,
        "timeout": options.timeout,
    }
    ring = Ring(**{name: value for name, value in given.items() if value is not None})
    bootstrap.initialize_single_process(ring.device)
    return ring


def _checkpoint_in(run: Path) -> Checkpoint | None:
    checkpoint = latest(run)
    if checkpoint is None:
        folder.check_unfinished(run)
    return checkpoint


def _settings(options: Options, config: Any, ring: Ring, checkpoint: Checkpoint | None) -> settings.Settings:
    saved, on_gpu = checkpoint.settings if checkpoint else None, ring.device.type == "cuda"
    if checkpoint is None and options.router_loss is None:
        options = dataclasses.replace(options, router_loss=router_loss.default(options, config))
    chosen = settings.resolve(options, saved, on_gpu, model.is_pretrained(options.model), context_of(config))
    if checkpoint and checkpoint.progress.step > chosen.steps:
        raise ValueError(f"steps is {chosen.steps}, but {checkpoint.folder} is further on. Raise it.")
    return chosen


def _exporter(
    options: Options, chosen: settings.Settings, config: Any, loader: Loader, tokenizer: Tokenizer, out: Path
) -> Exporter:
    trained = [name for name, x in loader.model.named_parameters() if x.requires_grad]
    has_new_template = options.chat_template is not None
    return Exporter(
        loader.base, config, chosen, tokenizer, trained, out, has_new_template, options.lora_merge
    )


def _check_export(
    exporter: Exporter, network: torch.nn.Module, options: Options, checkpoint: Checkpoint | None
) -> None:
    exporter.rehearse()
    is_finished = checkpoint is not None and checkpoint.progress.step >= exporter.settings.steps
    to_save = 0 if is_finished else sum(x.numel() for x in network.parameters() if x.requires_grad)
    room.check(exporter.out, to_save, options.keep, exporter.size())


def _monitor(loop: Loop, network: torch.nn.Module) -> Monitor:
    options, chosen, done = loop.options, loop.engine.settings, loop.progress.step
    shown = {"ranks": job.size(), "ring_size": loop.ring.size, **dataclasses.asdict(chosen)}
    return Monitor(
        loop.ring,
        network,
        folder=loop.folder,
        run_id=job.on_first(lambda: folder.begin(loop.folder)),
        config=dataclasses.asdict(options) | shown,
        first_step=done + 1,
        last_step=chosen.steps,
        wandb_project=options.wandb_project,
        prometheus=options.prometheus,
        profile=min(done + _PROFILED_STEP, chosen.steps) if options.profile else None,
        check_attention=options.check_attention,
        watchdog=options.watchdog,
    )
