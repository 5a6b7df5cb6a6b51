"""What a sampled backward pass skips and costs, on the first sequence that a run would train on."""

import gc
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ringflash.base import timing
from ringflash.commands.data.packing import collate
from ringflash.commands.loading import Pretrained
from ringflash.commands.train import context, dataset, model, settings
from ringflash.commands.train import options as training
from ringflash.distributed import job
from ringflash.integrations import hf
from ringflash.integrations.hf.configs import context_of
from ringflash.monitor.timeline import Timeline
from ringflash.ring import Ring


class Gradient(NamedTuple):
    parts: list[Tensor]  # one for each weight, on the host
    kept: float  # the share of attention's backward pass that was computed

    def error(self, reference: "Gradient") -> float:
        """The relative L2 error of the whole gradient."""
        pairs = zip(self.parts, reference.parts, strict=True)
        norms = torch.tensor([[(a.float() - b).norm(), b.float().norm()] for a, b in pairs]).norm(dim=0)
        return float(norms[0] / norms[1])


def first_sequence(run: training.Options, device: torch.device) -> tuple[Pretrained, dict[str, Tensor]]:
    """The run's base, with its context extended, and its first sequence as a batch."""
    if run.model is None or not model.is_pretrained(run.model):
        raise ValueError(
            "what a sampled backward pass can skip depends on a model's weights, and these would be random. "
            "Pass a trained --model."
        )
    config = model.read_config(run)
    chosen = settings.resolve(run, None, device.type == "cuda", True, context_of(config))
    context.extend(config, chosen.tokens, run.rope_scaling)
    data = dataset.load(run, chosen, model.tokenizer_of(run, config))
    pretrained = Pretrained(run.model, run.trust_remote_code)
    pretrained.config = config
    return pretrained, {name: x.to(device) for name, x in collate(data.training.take(1)).items()}


def gradient_of(enabled: Any, batch: dict[str, Tensor]) -> Gradient:
    """The gradient of all the weights. On a ring, it is the mean of the ranks'."""
    timeline, device = Timeline(enabled.device), enabled.device
    with timing.listening(timeline.range):
        parts = torch.autograd.grad(
            enabled(**batch, use_cache=False).loss, list(enabled.parameters()), materialize_grads=True
        )
    totals = timeline.end_step()
    sampled, skipped = map(sum, job.columns([totals.sampled_flops, totals.skipped_flops], device))
    return Gradient([_mean_over_ranks(x).cpu() for x in parts], 1 - skipped / max(sampled, 1))


def _mean_over_ranks(x: Tensor) -> Tensor:
    if job.size() == 1:
        return x
    total = x.float().contiguous()
    dist.all_reduce(total)
    return total.div_(job.size())


def comparison(run: training.Options, ring: Ring) -> str:
    """Take the gradient in float32, in bfloat16, and in bfloat16 with sampling, and describe the errors."""
    pretrained, batch = first_sequence(run, ring.device)

    def gradient(dtype: str, sampled_backward: bool | float) -> Gradient:
        gc.collect()  # An enabled model refers to itself, and the last one must go first.
        options: dict[str, Any] = {"ring": ring, "checkpointing": True, "allow_untested": True}
        enabled = hf.enable(pretrained.model(dtype), sampled_backward=sampled_backward, **options)
        torch.manual_seed(0)  # Only a model in training is checkpointed, so its dropout must repeat.
        return gradient_of(enabled.to(ring.device).train(), batch)

    reference, exact = gradient("float32", False), gradient("bfloat16", False)
    sampled = gradient("bfloat16", run.sampled_backward)
    documents = int((batch["position_ids"] == 0).sum())
    why = f" Attention is flat, or its calls on {ring.size} rank(s) are too small to gain by sampling."
    return (
        f"The first sequence has {batch['input_ids'].numel():,} tokens in {documents:,} document(s).\n"
        f"The sampled backward pass computes {sampled.kept:.0%} of attention's tiles."
        f"{why if sampled.kept == 1 else ''}\n"
        "The relative error of the whole gradient:\n"
        f"  from sampling, in bfloat16    {sampled.error(exact):7.2%}\n"
        f"  from bfloat16, against fp32   {exact.error(reference):7.2%}\n"
        f"  from both, against fp32       {sampled.error(reference):7.2%}"
    )
