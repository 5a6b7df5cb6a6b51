"""What a run tells its user, apart from the metrics."""

import logging
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

from ringflash.base.checks import checked_tolerance
from ringflash.base.model_shape import ModelShape
from ringflash.commands import launch
from ringflash.commands.train import model
from ringflash.commands.train.engines.base import Engine
from ringflash.commands.train.options import Options
from ringflash.commands.train.settings import Settings
from ringflash.distributed import job
from ringflash.kernels import choice
from ringflash.monitor import guard
from ringflash.ring import Ring

_SIZE = re.compile(r"[Tt]ried to allocate ([\d.]+ \w+)")

log = logging.getLogger(__name__)


class _Stderr(logging.Handler):
    """Looks the stream up for each message, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        # The guard reports from the rank at fault.
        if launch.is_first_rank() or record.name == guard.log.name:
            kind = "warning: " if record.levelno >= logging.WARNING else ""
            launch.say(f"{kind}{record.getMessage()}")


@contextmanager
def shown() -> Iterator[None]:
    """Print ringflash's log on rank 0, and silence the frameworks' progress bars and notices."""
    ours, handler = logging.getLogger("ringflash"), _Stderr()
    ours.setLevel(logging.INFO)
    ours.addHandler(handler)
    transformers.logging.disable_progress_bar()
    # DeepSpeed makes these calls.
    warnings.filterwarnings("ignore", r"`torch\.distributed\..* is deprecated", FutureWarning)
    if not launch.is_first_rank():
        transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        ours.removeHandler(handler)


def describe(options: Options, shape: ModelShape, engine: Engine, ring: Ring, out: Path) -> None:
    settings = engine.settings
    trained, frozen = (sum(map(math.prod, shapes.values())) for shapes in (engine.shapes, engine.frozen))
    weights = frozen if settings.lora_rank else trained + frozen
    origin = "pretrained" if model.is_pretrained(options.model) else "random"
    log.info("Model: %s, with %s %s weights.", options.model or "a small Llama", f"{weights:,}", origin)
    if settings.lora_rank:
        layers = dict.fromkeys(name.split(".")[-4] for name in engine.shapes)
        log.info("LoRA: %s weights of rank %d, in %s.", f"{trained:,}", settings.lora_rank, ", ".join(layers))
    elif frozen:
        log.info("Frozen: %s weights, which text does not use.", f"{frozen:,}")
    if settings.router_loss:
        log.info("Experts: the loss includes %g times their balancing loss, aux_loss.", settings.router_loss)
    elif shape.experts_per_token:
        log.info("Experts: the loss has no balancing term (--router-loss).")
    step = f"{settings.batch} x {settings.tokens:,} tokens"
    log.info("Steps: %d, each of %s, in %s.", settings.steps, step, settings.dtype)
    device = torch.cuda.get_device_name(ring.device) if ring.device.type == "cuda" else "CPU"
    log.info("Ranks: %d on %s, in rings of %d, under %s.", job.size(), device, ring.size, engine.name)
    if settings.batch < ring.data_size:
        log.warning(
            "A batch of %d leaves some of the %d rings idle. Raise --batch.", settings.batch, ring.data_size
        )
    dtype, is_fp8 = getattr(torch, settings.dtype), options.precision == "fp8"
    if shape.attention:
        sizes = max((layer.dim, layer.heads // layer.kv_heads) for layer in shape.attention)
        log.info("Attention: %s.", choice.explain(ring.device, dtype, *sizes, options.backend, is_fp8))
    if tolerance := checked_tolerance(options.sampled_backward):
        log.info("Backward: a sample of attention's tiles, at a tolerance of %g.", tolerance)
    log.info("Folder: %s", out)


def out_of_memory(options: Options, settings: Settings, ring: Ring, error: Exception) -> str:
    """The error's message, which lists the settings that would save memory and are not yet in use."""
    remedies = {
        "--tiled-loss": not options.tiled_loss,
        "--checkpointing": options.checkpointing is not True,
        "--tiled-mlp": not options.tiled_mlp,
        "--offload": not options.offload and ring.device.type == "cuda",
        f"a --ring-size above {ring.size}" + ("" if ring.data_size > 1 else ", on more ranks"): True,
        "--lora-rank 16, which trains adapters alone": not settings.lora_rank,
        "--engine fsdp or ZeRO stage 3 (--deepspeed)": options.engine != "fsdp",
        f"--tokens below {settings.tokens}": True,
    }
    found = _SIZE.search(str(error))
    size = f", asking for {found[1]}" if found else ""
    advice = "; ".join(remedy for remedy, helps in remedies.items() if helps)
    return f"rank {job.rank()} ran out of memory{size}. Try, in this order: {advice}."
