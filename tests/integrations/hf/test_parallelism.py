"""A ring beside a model's own parallelism: Transformers' for experts and tensors, and torch's for tensors."""

import dataclasses
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

import ringflash
from ringflash.integrations import hf
from ringflash.integrations.hf.patches.fused import grouped
from ringflash.ops.memory import budget
from tests import ranks
from tests.integrations.hf import catalog, formulas
from tests.integrations.hf.models import (
    DEVICE,
    assert_same,
    build,
    documents,
    on_device,
    packed,
    padded,
    stock_loss,
)
from tests.integrations.test_engines import LEAN, small_tiles, weights
from tests.integrations.trl import jobs

pytestmark = pytest.mark.skipif(
    "ep_size" not in {field.name for field in dataclasses.fields(DistributedConfig)},
    reason="this version of Transformers has no ep_size",
)

TEXTS = documents(20, 13)  # On two ranks, 17 and 16 tokens: five tiles and four.


def load(folder, **sizes):
    config = DistributedConfig(**sizes) if sizes else None
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE.type == "cuda":  # Transformers takes the GPU of that number, and ranks may share one.
            patch.setenv("LOCAL_RANK", str(torch.cuda.current_device()))
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder / "start", distributed_config=config, attn_implementation="eager", use_kernels=False
        )
    return (model if sizes else model.to(DEVICE)).train()


def saved(folder, family):
    model = catalog.build(family) if family == "qwen3_5_moe_text" else build(family)
    model.save_pretrained(folder / "start")
    return folder


def whole_gradients(model):
    grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: getattr(x, "full_tensor", x.clone)().cpu() for name, x in grads.items()}


def compare_step(folder, sizes, mesh, options):
    ring, stock = ringflash.Ring(mesh=mesh), load(folder)
    stock_loss(stock, TEXTS).backward()
    batch = on_device(packed(TEXTS))
    for is_whole in (False, True):
        model = hf.enable(load(folder, **sizes), ring=ring, strategy="contiguous", **options)
        inputs = (
            batch | {"labels": batch["input_ids"]} if is_whole else ring.shard(batch, strategy="contiguous")
        )
        with small_tiles(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(budget, "room_on", lambda _: 1e12 * ring.rank)
            with torch.no_grad():
                model(**inputs)
            model(**inputs).loss.backward()
        assert_same(whole_gradients(model), whole_gradients(stock))


@pytest.mark.parametrize("options", [{}, {"tiled_mlp": True}, {"checkpointing": "auto"}], ids=str)
def test_experts_on_the_rings_own_ranks_are_exact_though_the_ranks_differ_in_tiles(tmp_path, options):
    sizes = {"fsdp_size": 2, "ep_size": 2}
    ranks.run(2, compare_step, saved(tmp_path, "mixtral"), sizes, {"cp": 2}, options, timeout=60)


def compare_on_grouped_matmuls(*arguments):
    with formulas.as_kernels(), mock.patch.object(grouped, "mixture", wraps=grouped.mixture) as mixture:
        compare_step(*arguments)
    assert mixture.called


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"fsdp_size": 2, "ep_size": 2}, {"tp_size": 2, "ep_size": 2}], ids=str)
def test_spread_experts_run_on_our_grouped_matmuls(tmp_path, sizes):
    mesh = {"cp": 1, "tp": 2} if "tp_size" in sizes else {"cp": 2}
    ranks.run(2, compare_on_grouped_matmuls, saved(tmp_path, "gpt_oss"), sizes, mesh, LEAN)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ep_size"), [("gpt_oss", 4), ("qwen3_5_moe_text", 2)])
def test_experts_may_be_spread_over_several_rings(tmp_path, family, ep_size):
    sizes = {"fsdp_size": 4, "ep_size": ep_size}
    ranks.run(4, compare_step, saved(tmp_path, family), sizes, {"dp": 2, "cp": 2}, LEAN)


@pytest.mark.parametrize("options", [{}, LEAN], ids=["plain", "lean"])
def test_tensor_parallelism_beside_the_ring_is_exact(tmp_path, options):
    sizes = {"fsdp_size": 2, "tp_size": 2}
    ranks.run(4, compare_step, saved(tmp_path, "llama"), sizes, {"cp": 2, "tp": 2}, options)


def resumed_in_own_loop(folder):
    from transformers.distributed import load_optimizer_distributed, save_optimizer_distributed

    ring, sizes = ringflash.Ring(size=2), {"fsdp_size": 4, "ep_size": 2}

    def start(folder):
        model = hf.enable(load(folder, **sizes), tiled_mlp=True)
        return model, torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)

    def step(model, optimizer):
        model(**ring.shard(packed(documents(20, 13, seed=ring.data_rank)))).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return weights(model)

    step(*(first := start(folder)))
    first[0].save_pretrained(folder / "saved/start")
    save_optimizer_distributed(*first, folder / "saved/optimizer")
    load_optimizer_distributed(*(second := start(folder / "saved")), folder / "saved/optimizer")
    assert_same(step(*second), step(*first), 1e-6)


@pytest.mark.slow
def test_a_loop_of_ones_own_resumes_with_expert_parallelism(tmp_path):
    ranks.run(4, resumed_in_own_loop, saved(tmp_path, "mixtral"))


def refusals(folder):
    ring, by_torch = ringflash.Ring(), hf.enable(load(folder))
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {
        "self_attn.o_proj": RowwiseParallel()
    }
    mesh = torch.distributed.init_device_mesh(DEVICE.type, (2,))
    for layer in hf.layers(by_torch):
        parallelize_module(layer, mesh, plan)
    model, batch = hf.enable(load(folder, tp_size=2)), on_device(packed(TEXTS))
    for call in (
        lambda: hf.enable(load(folder, tp_size=2), ring=ring),
        lambda: model(**ring.shard(batch)),
        lambda: hf.log_probs(model, batch, ring),
        lambda: model.generate(batch["input_ids"], max_new_tokens=1, ring=ring),
        lambda: by_torch(**ring.shard(batch)),
    ):
        with pytest.raises(ValueError, match="ranks 0 and 1 split the model's weights by tensor"):
            call()


def test_tensor_parallelism_on_the_rings_own_ranks_is_refused(tmp_path):
    ranks.run(2, refusals, saved(tmp_path, "llama"))


def collate(items):
    return padded([item["input_ids"] for item in items])


def trainer_of(folder, kind, sizes, lora=False, **settings):
    """Without `sizes`, the stock trainer in one process."""
    engine, model = sizes and "spread", load(folder, **sizes or {})
    settings["per_device_train_batch_size"] = 8 // sizes["fsdp_size"] if sizes else 4
    if lora:
        torch.manual_seed(1)
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        )
    if kind != "Ring":
        return jobs.trainer_of(folder, kind, engine, prepare=lambda _: model, **settings)
    args = jobs.engine_arguments(transformers.TrainingArguments, folder, engine, 2, **settings)
    data = [{"input_ids": text} for text in documents(30, 4, 17, 9, 12, 7, 21, 3)]
    if sizes:
        return hf.RingTrainer(model, args, collate, data, data[:3], ring=ringflash.Ring(size=2))
    return transformers.Trainer(model, args, collate, data, data[:3])


def update_of(folder, kind, sizes, **settings):
    with jobs.clean_state():
        trainer = trainer_of(folder, kind, sizes, **settings)
        before = weights(trainer.model)
        trainer.train()
        return {name: x - before[name] for name, x in weights(trainer.model).items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "lora"), [("Ring", False), ("SFT", False), ("SFT", True), ("DPO", False), ("GRPO", False)]
)
def test_the_trainers_update_as_one_process_with_expert_parallelism(tmp_path, kind, lora):
    jobs.save_model(tmp_path, kind, "mixtral")
    got = ranks.run(2, update_of, tmp_path, kind, {"fsdp_size": 2, "ep_size": 2}, lora=lora)[0]
    assert_same(got, update_of(tmp_path, kind, None, lora=lora))


def resumed(folder, kind, lora):
    sizes = {"fsdp_size": 4, "ep_size": 2}
    settings = {"max_steps": 3, "optim": "adamw_torch", "learning_rate": 0.01, "lr_scheduler_type": "linear"}
    with jobs.clean_state():
        (
            first := trainer_of(folder, kind, sizes, lora, save_strategy="steps", save_steps=1, **settings)
        ).train()
        unbroken = weights(first.model)
    with jobs.clean_state():
        (second := trainer_of(folder, kind, sizes, lora, **settings)).train(str(folder / "run/checkpoint-1"))
        assert_same(weights(second.model), unbroken, 1e-6)
    return unbroken


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lora"), [("Ring", False), ("SFT", False), ("SFT", True)])
def test_a_run_with_expert_parallelism_resumes_and_its_saved_model_loads(tmp_path, kind, lora):
    trained = ranks.run(4, resumed, jobs.save_model(tmp_path, kind, "mixtral"), kind, lora)[0]
    last = tmp_path / "run/checkpoint-3"
    auto = transformers.AutoModelForCausalLM
    loaded = peft.PeftModel.from_pretrained(load(tmp_path), last) if lora else auto.from_pretrained(last)
    assert_same(weights(loaded), trained, 0)
