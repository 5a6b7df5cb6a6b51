"""The options of TRL's trainers, on rings."""

import dataclasses
from contextlib import nullcontext

import numpy
import peft
import PIL.Image
import pytest
import torch
import transformers
import trl

import ringflash
from ringflash.integrations import hf
from ringflash.integrations.hf import internals
from ringflash.integrations.trl import fused_head
from ringflash.integrations.trl.internals import check_interface
from ringflash.ops.memory import offload
from tests import ranks
from tests.integrations.hf import models
from tests.integrations.hf.models import assert_same, build, documents, gradients, on_device, padded
from tests.integrations.test_engines import weights
from tests.integrations.trl import jobs
from tests.integrations.trl.jobs import (
    assert_same_run,
    clean_state,
    data_for,
    save_model,
    texts,
    trained,
    trainer_of,
)
from tests.kernels.sampling import peaked

slow = pytest.mark.slow
FOUR_ROWS = {"per_device_train_batch_size": 4}
LORA = {"peft_config": peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")}
PREFIX = peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
PROMPT = peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
CHATS = {
    "messages": [
        [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, turns, strict=True)]
        for turns in (texts(7, 3, 2, 5, seed=seed) for seed in range(4))
    ]
}


def mean_score(predictions):
    return {"score": predictions.predictions.mean(), "rows": len(predictions.predictions)}


OPTIONS = {
    "packed and padded rows": ("SFT", {"packing": True, "max_length": 35}),
    "padding-free": ("SFT", {"padding_free": True, "max_length": None}),
    "assistant-only loss": ("SFT", {"data": CHATS, "assistant_only_loss": True}),
    "dft, counting tokens": ("SFT", {"loss_type": "dft", "include_num_input_tokens_seen": "non_padding"}),
    "stock checkpointing": ("SFT", {"gradient_checkpointing_kwargs": {"use_reentrant": False}}),
    "lora": ("SFT", {"given": LORA}),
    "prompt tuning": ("DPO", {"given": {"peft_config": PROMPT}}),
    "weighted losses": ("DPO", {"loss_type": ["ipo", "sft"], "use_weighting": True, "learning_rate": 1e-3}),
    "a synchronised reference": ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "unpaired APO": ("KTO", {"loss_type": "apo_zero_unpaired", "given": LORA}),
    "a student with adapters": ("Distillation", {"beta": 0.3, "given": LORA}),
    "margins": ("Reward", {"data": data_for("Reward") | {"margin": [0.5] * 8}}),
}


@slow
@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_gives_the_updates_and_logs_of_one_process(tmp_path, option):
    kind, settings = OPTIONS[option]
    got = ranks.run(2, trained, save_model(tmp_path, kind), kind, "ddp", **FOUR_ROWS, **settings)[0]
    assert_same_run(got, trained(tmp_path, kind, **FOUR_ROWS, **settings))


@slow
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO", "RLOO", "KTO"])
def test_the_experts_balancing_loss_is_that_of_one_process(tmp_path, kind):
    save_model(tmp_path, kind, "mixtral", router_aux_loss_coef=0.5)
    got = ranks.run(2, trained, tmp_path, kind, "ddp", **FOUR_ROWS)[0]
    assert got.logs[0]["aux_loss"] > 1
    assert_same_run(got, trained(tmp_path, kind, **FOUR_ROWS))


@slow
@pytest.mark.parametrize("engine", ["ddp", "zero3", "fsdp"])
@pytest.mark.parametrize(
    "reference", [{"given": LORA}, {"precompute_ref_log_probs": True}], ids=["lora", "precomputed"]
)
def test_the_reference_may_be_a_disabled_adapter_or_precomputed(tmp_path, engine, reference):
    def settings(run):
        """Ranks share what is precomputed through a dataset's folder, and the two runs must not."""
        folders = {"data": tmp_path / run / "data", "held_out": tmp_path / run / "held_out"}
        for folder, samples in zip(folders.values(), (8, 5), strict=True):
            jobs.dataset_of(data_for("DPO", samples)).save_to_disk(folder)
        return reference | folders | {"per_device_eval_batch_size": 2}

    save_model(tmp_path, "DPO")
    got = ranks.run(4, trained, tmp_path, "DPO", engine, per_device_train_batch_size=2, **settings("ours"))[0]
    assert_same_run(got, trained(tmp_path, "DPO", **FOUR_ROWS, **settings("stock")), but=["total_flos"])


@slow
def test_kto_precomputes_its_reference_on_a_ring(tmp_path):
    def settings(run):
        jobs.dataset_of(data_for("KTO")).save_to_disk(tmp_path / run)
        return FOUR_ROWS | {"precompute_ref_log_probs": True, "data": tmp_path / run}

    got = ranks.run(2, trained, save_model(tmp_path, "KTO"), "KTO", "ddp", **settings("ours"))[0]
    assert_same_run(got, trained(tmp_path, "KTO", **settings("stock")))


@slow
def test_a_reward_models_own_metrics_count_each_pair_once(tmp_path):
    settings = {"held_out": data_for("Reward", 6), "per_device_eval_batch_size": 2}
    settings |= {"given": {"compute_metrics": mean_score}}
    save_model(tmp_path, "Reward")
    got = ranks.run(4, trained, tmp_path, "Reward", "ddp", per_device_train_batch_size=2, **settings)[0]
    assert "eval_score" in got.logs[-1]
    assert_same_run(got, trained(tmp_path, "Reward", **FOUR_ROWS, **settings), but=["total_flos"])


def streamed(folder, engine, rows):
    with clean_state():
        trainer = trainer_of(
            folder,
            "SFT",
            engine,
            held_out=data_for("SFT", 6),
            per_device_train_batch_size=rows,
            per_device_eval_batch_size=2,
        )
        trainer.train_dataset = trainer.train_dataset.to_iterable_dataset()
        trainer.eval_dataset = trainer.eval_dataset.to_iterable_dataset()
        return jobs.finish(trainer, engine)


@slow
def test_streams_train_and_evaluate_as_in_one_process(tmp_path):
    got = ranks.run(4, streamed, save_model(tmp_path, "SFT"), "ddp", rows=2)[0]
    assert_same_run(got, streamed(tmp_path, None, rows=4), but=["total_flos"])


def resumed(folder, kind, engine):
    settings = {
        "per_device_train_batch_size": 2,
        "max_steps": 3,
        "optim": "adamw_torch",
        "learning_rate": 0.01,
    }
    with clean_state():
        (first := trainer_of(folder, kind, engine, save_strategy="steps", save_steps=1, **settings)).train()
        unbroken = weights(first.model)
    with clean_state():
        (second := trainer_of(folder, kind, engine, **settings)).train(str(folder / "run/checkpoint-1"))
        assert_same(weights(second.model), unbroken, 1e-6)


@slow
@pytest.mark.parametrize(("kind", "engine"), [("SFT", "zero3"), ("DPO", "fsdp"), ("GRPO", "ddp")])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, kind, engine):
    ranks.run(4, resumed, save_model(tmp_path, kind), kind, engine)


def save_llava(folder):
    tower = {
        "model_type": "clip_vision_model",
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
    }
    tower |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        text_config=models.config_of(vocab_size=68),
        vision_config=tower,
        image_token_index=67,
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    for name in ("start", "teacher"):
        transformers.LlavaForConditionalGeneration(config).save_pretrained(folder / name)
    (tokenizer := jobs.tokenizer()).add_special_tokens({"extra_special_tokens": ["<image>"]})
    parts = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }} {% endfor %}"
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="{% for m in messages %}" + parts + "{% endfor %}",
    ).save_pretrained(folder / "start")


def with_images(kind):
    noise = numpy.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=numpy.uint8)
    chats = {
        column: [[{"role": "user" if column == "prompt" else "assistant", "content": text}] for text in rows]
        for column, rows in data_for(kind, 4).items()
    }
    return chats | {"images": [[PIL.Image.fromarray(x)] for x in noise]}


# The likeliest tokens are the same in both runs, and their entropy has a gradient.
LIKELIEST = {"given": {"rollout_func": None}, "top_k": 1, "max_completion_length": 4, "entropy_coef": 0.5}


@slow
@pytest.mark.parametrize(
    ("kind", "engine"),
    [("SFT", "ddp"), ("DPO", "ddp"), ("GRPO", "ddp"), ("GRPO", "fsdp"), ("Distillation", "ddp")],
)
def test_images_train_as_in_one_process(tmp_path, kind, engine):
    save_llava(tmp_path)
    settings = {"data": with_images(kind), "per_device_train_batch_size": 2}
    settings |= LIKELIEST if kind == "GRPO" else {}
    got = ranks.run(2, trained, tmp_path, kind, engine, **settings)[0]
    assert any(x.any() for name, x in got.update.items() if "vision_tower" in name)
    assert_same_run(got, trained(tmp_path, kind, **settings))


@slow
def test_where_only_one_ring_has_an_image_grpo_trains_as_stock_on_two_devices(tmp_path):
    """Stock needs log_multimodal=False for that."""
    save_llava(tmp_path)
    data = with_images("GRPO")
    data["images"][1] = data["images"][2] = []  # The rings take turns.
    settings = LIKELIEST | {"data": data, "per_device_train_batch_size": 2}
    want = ranks.run(2, trained, tmp_path, "GRPO", log_multimodal=False, **settings)[0]
    assert any(x.any() for name, x in want.update.items() if "vision_tower" in name)
    for logs_images in (False, True):
        got = ranks.run(4, trained, tmp_path, "GRPO", "ddp", log_multimodal=logs_images, **settings)[0]
        assert_same_run(got, want)


def fused_call():
    """Returns how many tokens' hidden states the backbone gave, in each of its calls."""
    batch, seen = on_device(padded(documents(23, 9))), []
    others = torch.stack([batch["input_ids"], batch["input_ids"] // 2], -1)
    others[..., 1] = others[..., 1].where(others[..., 0] > 0, -1)
    batch |= {"support_ids": others, "score_ids": others.flip(-1), "fused_lm_head": True}
    stock, model = build("mixtral"), hf.enable(build("mixtral"))
    model.model.register_forward_hook(lambda _, __, outputs: seen.append(outputs.last_hidden_state.shape[1]))
    results = []
    for each in (stock, model):
        fields = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
        trl.trainer.utils.add_fused_lm_head(each, temperature=0.7, outputs=fields)
        with fused_head.on_ring(each, ringflash.Ring()) if each is model else nullcontext():
            results.append(result := each(**batch, output_router_logits=True, router_aux_loss_coef=0.3))
        (result.loss + result.entropy.mean() + result.score_log_probs.mean()).backward()
    torch.testing.assert_close(dict(results[1]), dict(results[0]), rtol=1e-4, atol=1e-5)
    assert_same(models.mean_gradients(model), gradients(stock))
    return seen


def test_every_field_of_the_fused_head_is_stocks_and_comes_from_a_shard():
    assert sum(tokens for (tokens,) in ranks.run(2, fused_call)) == 32


def lean(model):
    return hf.enable(model, checkpointing=True, offload=True, tiled_mlp=True)


@pytest.mark.parametrize("engine", [None, "ddp"], ids=["TRL's trainer", "ours"])
def test_dpo_keeps_the_options_of_enable(tmp_path, monkeypatch, engine):
    offloaded, stock = [], offload.LayerOffload.offload
    monkeypatch.setattr(offload.LayerOffload, "offload", lambda *args: offloaded.append(1) or stock(*args))
    with clean_state():
        trainer = trainer_of(save_model(tmp_path, "DPO"), "DPO", engine, 1, prepare=lean, max_steps=1)
        kept = [internals.checkpointing_of(layer) for layer in hf.layers(trainer.model)]
        trainer.train()
    assert all(kept) and [internals.checkpointing_of(layer) for layer in hf.layers(trainer.model)] == kept
    assert offloaded


@pytest.mark.parametrize("kind", jobs.KINDS)
def test_every_trainer_takes_sampled_backward(tmp_path, kind, however_small):
    settings = {"given": {"sampled_backward": True}, "max_steps": 1, "per_device_train_batch_size": 2}
    with clean_state(), peaked.kept_shares() as kept:
        (trainer := trainer_of(save_model(tmp_path, kind), kind, "ddp", 1, **settings)).train()
    assert len(kept) == len(hf.layers(trainer.model))


def call_between_steps(folder):
    """One rank alone calls the model, which would wait for ever if it were split."""
    with clean_state():
        trainer = trainer_of(folder, "SFT", "ddp", max_steps=1)
        trainer.train()
        if trainer.ring.rank == 0:
            return trainer.model(input_ids=documents(5)[0][None].to(models.DEVICE)).logits.shape


@slow
def test_outside_a_step_the_model_is_local(tmp_path):
    assert ranks.run(2, call_between_steps, save_model(tmp_path, "SFT"))[0] == (1, 5, models.VOCABULARY)


@pytest.mark.parametrize(
    ("kind", "settings", "name"),
    [
        ("SFT", {"neftune_noise_alpha": 5.0}, "neftune_noise_alpha"),
        ("SFT", {"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ("DPO", {"given": {"compute_metrics": len}}, "compute_metrics"),
        ("DPO", {"given": {"peft_config": PREFIX}, "gradient_checkpointing": False}, "prefix tuning"),
        ("GRPO", {"use_transformers_continuous_batching": True}, "use_transformers_continuous_batching"),
    ],
)
def test_an_option_that_cannot_be_exact_is_refused_by_name(tmp_path, kind, settings, name):
    with clean_state(), pytest.raises(ValueError, match=f"{kind}Trainer cannot use {name} on a ring"):
        trainer_of(save_model(tmp_path, kind), kind, "ddp", 1, **settings)


def test_ringtrainer_mixed_into_a_trl_trainer_is_refused():
    class Mixed(hf.RingTrainer, trl.SFTTrainer):
        pass

    with pytest.raises(TypeError, match=r"cannot be mixed into TRL's SFTTrainer.*ringflash.integrations.trl"):
        Mixed(build())


@pytest.mark.parametrize(
    ("name", "value", "change"),
    [
        ("utils.FusedCausalLMOutput", dataclasses.make_dataclass("Output", ["logps"]), "has other fields"),
        (
            "grpo_trainer.GRPOTrainer._generate",
            lambda self, batch: None,
            "_generate is missing or takes other",
        ),
        ("dpo_trainer.gather_object", list, "DPOTrainer has changed its use of gather_object"),
    ],
)
def test_a_trl_whose_interface_has_changed_is_refused(monkeypatch, name, value, change):
    monkeypatch.setattr(f"trl.trainer.{name}", value, raising=False)
    with pytest.raises(ImportError, match=f"TRL {trl.__version__} exactly: .*{change}"):
        check_interface()


def test_any_other_name_is_trls_own_unless_it_is_a_trainer():
    from ringflash.integrations.trl import ModelConfig, TrlParser, rewards

    assert (ModelConfig, TrlParser, rewards.__name__) == (trl.ModelConfig, trl.TrlParser, "trl.rewards")
    others = {name for name in trl.__all__ if name.endswith("Trainer")} - set(jobs.ours.__all__)
    assert "AsyncGRPOTrainer" in others
    for name in others:
        with pytest.raises(ImportError, match=f"TRL's {name} would be wrong on a ring.*RLOOTrainer"):
            exec(f"from ringflash.integrations.trl import {name}")
    assert not hasattr(jobs.ours, "NoSuchTrainer")
