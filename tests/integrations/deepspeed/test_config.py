"""DeepSpeed configs: how they are read, checked and completed. Updates are in test_engines.py."""

import json

import pytest
import torch

import ringflash
from ringflash.integrations import deepspeed
from tests import ranks
from tests.integrations.hf.models import build

CONFIG = {"ringflash": {"ring_size": 2}, "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e3}}
TEXT = json.dumps(CONFIG, indent=2)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace('"stage": 2,', '"stage": 2, // shard the gradients').replace(": 2\n", ": 2,\n").encode(),
    ],
    ids=["clean", "byte-order mark", "UTF-16", "CRLF", "comments and trailing commas"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "ds.json").write_bytes(content)
    assert deepspeed.read_config(path) == deepspeed.read_config(str(path)) == CONFIG


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        ("[1]", "holds no settings"),
        (TEXT[:-9], "not valid JSON"),
        ('{"bf16": {}, "bf16": {}}', "'bf16' appears twice"),
        ('{"a":' * 100_000, "nested deeper than the limit"),
        (" " * 2_000_000, "the limit for such a file"),
    ],
    ids=["empty", "a list", "cut short", "repeated key", "deep", "huge"],
)
def test_a_broken_file_is_named(tmp_path, text, message):
    (path := tmp_path / "ds.json").write_text(text)
    with pytest.raises(ValueError, match=f"ds.json.*{message}"):
        deepspeed.read_config(path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"ringflash": {"ringsize": 2}}, "Did you mean 'ring_size'"),
        ({"ring_flash": {}}, "Did you mean 'ringflash'"),
        ({"zero_optimisation": {}}, "Did you mean 'zero_optimization'"),
        ({"gradient_cliping": 1.0}, "Did you mean 'gradient_clipping'"),
        ({"zero_optimization": {"offload_optimizer": {"devise": "cpu"}}}, "Did you mean 'device'"),
        ({"offload_optimizer": {"device": "cpu"}}, "Move it into zero_optimization"),
        ({"ring_size": 2}, "Move it into ringflash"),
        ({"ringflash": 8}, "must be a section"),
        ({"ringflash": {"ring_size": "8"}}, "positive whole number"),
        ({"ringflash": {"ring_size": True}}, "positive whole number"),
        ({"ringflash": {"ring_size": {}}}, "positive whole number"),
        ({"ringflash": {"timeout": -1}}, "positive number"),
        ({"train_batch_size": 0}, "positive whole number"),
        ({"sequence_parallel_size": 2}, "must average gradients over all ranks"),
        ({"tensor_parallel": {"autotp_size": 2}}, "must average gradients over all ranks"),
    ],
    ids=str,
)
def test_a_wrong_key_or_value_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        deepspeed.ring_from(config)


def test_keys_that_deepspeed_ignores_are_taken_and_named(caplog):
    published = CONFIG | {
        "comms_config": {"enabled": False},
        "monitor_config": {"enabled": True},
        "_note": "",
    }
    assert deepspeed.read_config(published) == CONFIG
    assert "does not read 'comms_config', 'monitor_config', '_note'" in caplog.text


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({}, {"mpu": object()}, "mpu cannot be used"),
        ({}, {"training_data": []}, "use ring.sampler"),
        (CONFIG, {}, "has ring_size 2, but the ring has 1"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}, {}, "pass auto={'lr'"),
        ({"train_batch_size": 6, "gradient_accumulation_steps": 4}, {}, "train_batch_size is 6"),
    ],
)
def test_initialize_refuses_before_it_starts(config, arguments, message):
    with pytest.raises(ValueError, match=message):
        deepspeed.initialize(model=build(), config=config, ring=ringflash.Ring(), **arguments)


def test_a_timeout_that_the_ring_does_not_have_is_named(caplog):
    config = {"ringflash": {"timeout": 900}}
    deepspeed.config.check_ring(config, deepspeed.ring_from(config))
    assert not caplog.text
    deepspeed.config.check_ring(config, ringflash.Ring())
    assert "timeout of 900 s is not used" in caplog.text


AUTO = {
    "ringflash": {"ring_size": 2, "timeout": 600},
    "train_batch_size": 12,
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "zero_optimization": {"stage": 1, "reduce_bucket_size": "auto", "allgather_bucket_size": 65536},
}


def completed():
    from ringflash.integrations import deepspeed, hf

    config = json.loads(json.dumps(AUTO))
    ring, model = deepspeed.ring_from(config), hf.enable(build().bfloat16())
    engine, optimizer, *_ = deepspeed.initialize(model=model, config=config, ring=ring, auto={"lr": 0.25})
    return {
        "untouched": config == AUTO,
        "rings": (ring.data_size, ring.size),
        "accumulation": engine.gradient_accumulation_steps(),
        "bf16": engine.bfloat16_enabled(),
        "bucket": engine.zero_reduce_bucket_size(),
        "lr": optimizer.param_groups[0]["lr"],
    }


def test_the_batch_counts_real_sequences_and_auto_values_are_filled_in():
    expected = {
        "untouched": True,
        "rings": (2, 2),
        "accumulation": 3,
        "bf16": True,
        "bucket": 32 * 32,
        "lr": 0.25,
    }
    assert ranks.run(4, completed) == [expected] * 4


def step_without_torchrun():
    import os

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    from ringflash.integrations import deepspeed, hf

    config = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}}
    ring = deepspeed.ring_from(config)
    engine, *_ = deepspeed.initialize(model=hf.enable(build()), config=config, ring=ring)
    losses = []
    for _ in range(2):
        losses.append(engine(**ring.shard({"input_ids": torch.arange(1, 30)[None]})).loss)
        engine.backward(losses[-1])
        engine.step()
    return [loss.item() for loss in losses]


@pytest.mark.slow
def test_it_trains_in_a_plain_python_process():
    with ranks.Pool(1, start=False) as pool:
        first, second = pool.run(step_without_torchrun)[0]
    assert second < first
