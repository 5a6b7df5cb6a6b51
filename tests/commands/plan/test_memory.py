"""`plan`'s count of a rank's tensors, against the peak of real training steps.

On CPU the widths, tiles and sequences are a sixteenth as large, and the GPU's fused kernels are
stood in for by ones that only allocate their results.
"""

import gc
import math
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
import transformers

import ringflash
from ringflash.commands.plan.choices import choices_for
from ringflash.commands.plan.documents import log_normal_documents
from ringflash.commands.plan.model import read_model
from ringflash.commands.plan.options import Options as PlanOptions
from ringflash.commands.train import engines, model, router_loss
from ringflash.commands.train.engines import zero_config
from ringflash.commands.train.engines.base import MicroBatch
from ringflash.commands.train.options import Options
from ringflash.commands.train.settings import Settings
from ringflash.distributed import bootstrap
from ringflash.integrations.hf.patches.fused import conditions
from ringflash.kernels import eager
from ringflash.kernels.tokenwise import ExpertRows
from ringflash.ops.memory import loss, tiles
from tests import ranks
from tests.commands.train.runs import zero
from tests.reference import DEVICE, GPU

SCALE = 1 if GPU else 16
LONG = {"tokens": 131072, "median": 4096}
JOBS = {  # the model's width, layers and vocabulary, any experts, and the plan's options
    "large vocabulary": ((2048, 4, 65536), None, {"tokens": 32768}),
    "long, with accumulation": ((1024, 8, 16384), None, LONG | {"batch": 2}),
    "ring": ((1024, 3, 16384), None, {"tokens": 131072, "gpus": 2}),
    "LoRA": ((2048, 4, 16384), None, {"tokens": 32768, "lora_rank": 32}),
    "LoRA, without tiles": ((2048, 4, 16384), None, {"tokens": 16384, "lora_rank": 32, "tiled_mlp": False}),
    "experts": ((1024, 4, 16384), (32, 8, 384), {"tokens": 16384}),
    "experts, long": ((1024, 4, 16384), (8, 2, 2048), {"tokens": 65536, "median": 4096}),
    "DDP": ((1024, 8, 16384), None, {"tokens": 8192, "engine": "ddp"}),
}
if GPU:
    JOBS["offload"] = ((1024, 16, 16384), None, LONG | {"offload": True})
else:
    JOBS["ZeRO 2"] = ((2048, 8, 4096), None, {"tokens": 4096, "gpus": 2, "stage": 2})
    JOBS["ZeRO 3"] = ((2048, 8, 4096), None, {"tokens": 4096, "stage": 3})


class Fused(torch.autograd.Function):
    """Keeps its inputs for backward, and allocates only its results. The result is shaped as `like`."""

    @staticmethod
    def forward(ctx, like, *inputs):
        ctx.save_for_backward(*inputs)
        return like.new_zeros(like.shape)

    @staticmethod
    def backward(ctx, _):
        return None, *(torch.zeros_like(x) for x in ctx.saved_tensors)


def gated(parts, gating, rows=None):
    return Fused.apply(gating.gate_and_up(parts)[0].detach(), *parts, *([rows.weights] if rows else []))


KERNELS = SimpleNamespace(
    WIDEST_NORM=math.inf,
    ExpertRows=ExpertRows,
    rms_norm=lambda x, weight, *_: Fused.apply(x.detach(), x, weight),
    gated=gated,
    gated_backward_=lambda *_: None,
    rotated=lambda x, *_: -x,
    to_experts=lambda x, places: x.new_zeros(places.numel(), x.shape[1]),
    from_experts=lambda rows, places: rows.new_zeros(len(places), rows.shape[1]),
)


def peak_of(steps):
    gc.collect()  # An earlier job's model, freed meanwhile, would be taken off the peak.
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        steps()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        steps()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def predicted_and_measured(plan):
    ring = ringflash.Ring()
    bootstrap.initialize_single_process(ring.device)
    shared = {name: getattr(plan, name) for name in ("model", "engine", "deepspeed", "tiled_mlp", "offload")}
    options = Options(**shared, checkpointing=True)
    config, file = model.read_config(options), zero_config.read(options)
    settings = Settings(plan.tokens, 0.0, 1e-5, "bfloat16", lora_rank=plan.lora_rank, lora_alpha=1)
    coefficient = router_loss.default(options, config)
    lengths = log_normal_documents(plan.tokens, 0, plan.median) if plan.median else [plan.tokens]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]

    def steps():
        loader = model.build(options, config, settings)
        engine = engines.create(plan.engine, loader, settings, ring, file)
        for _ in range(2):  # The first makes the optimizer's state.
            batch = {"input_ids": positions % 100, "position_ids": positions}
            shards = ring.shard([batch] * (plan.batch or 1))
            engine.step([MicroBatch(shard | router_loss.arguments(coefficient)) for shard in shards], lr=0.0)

    with pytest.MonkeyPatch.context() as patch:
        if not GPU:
            patch.setattr(loss, "TILE_BYTES", loss.TILE_BYTES // SCALE**2)
            patch.setattr(tiles, "TILE_TOKENS", tiles.TILE_TOKENS // SCALE)
            patch.setattr(eager, "forward", lambda *arguments: [x.zero_() for x in arguments[-1]])
            patch.setattr(eager, "backward", lambda *_: None)
            patch.setattr(conditions, "has_kernels", lambda _, dtype: dtype == torch.bfloat16)
            patch.setattr(conditions, "kernels", lambda: KERNELS)
        [choice] = choices_for(plan, read_model(plan))
        return float(choice.memory.tensors[ring.rank]), peak_of(steps)


def config_of(width, layers, vocabulary, experts):
    sizes = {
        "vocab_size": vocabulary // SCALE,
        "hidden_size": width // SCALE,
        "intermediate_size": 7 * width // 2 // SCALE,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 128,
        "num_key_value_heads": width // 512,
        "max_position_embeddings": 1 << 20,
    }
    if experts is None:
        return transformers.LlamaConfig(**sizes)
    count, routed, expert_width = experts
    sizes["intermediate_size"] = expert_width // SCALE
    return transformers.MixtralConfig(**sizes, num_local_experts=count, num_experts_per_tok=routed)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_the_count_is_within_15_per_cent_of_the_measured_peak(job, tmp_path):
    sizes, experts, plan = JOBS[job]
    config = config_of(*sizes, experts)
    config.save_pretrained(tmp_path)
    if "lora_rank" in plan:  # Adapters need stored weights.
        with torch.device(DEVICE):
            base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        base.cpu().save_pretrained(tmp_path)
    plan = {"model": str(tmp_path), "gpus": 1, "engine": "fsdp", "head_parallel": 1, "samples": 1} | plan
    plan |= {name: plan[name] // SCALE for name in ("tokens", "median", "lora_rank") if name in plan}
    if "stage" in plan:
        plan |= zero(tmp_path, plan.pop("stage"))
    plan = PlanOptions(ring_size=plan["gpus"], **plan)
    for predicted, measured in ranks.run(plan.gpus, predicted_and_measured, plan):
        gib = 2**30 / SCALE**2
        print(f"{job}: {predicted / gib:.2f} GiB counted, {measured / gib:.2f} measured")
        assert predicted == pytest.approx(measured, rel=0.15)
