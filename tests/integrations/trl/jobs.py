"""Tiny training jobs, run by TRL's own trainers in one process or by ringflash's on ranks."""

import copy
import os
import zlib
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import datasets
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate.state import AcceleratorState, DistributedType, PartialState
from torch.distributed.fsdp import FSDPModule

import ringflash
from ringflash.integrations import trl as ours
from tests.integrations.hf.models import DEVICE, VOCABULARY, assert_same, build, documents
from tests.integrations.test_engines import SMALL_BUCKETS, weights

datasets.disable_progress_bars()

KINDS = ["SFT", "DPO", "Reward", "GRPO", "RLOO", "KTO", "Distillation"]
ONLINE = ["GRPO", "RLOO", "Distillation"]
_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}w2 {{ m.content }} w3 {% else %}"
    "{% generation %}{{ m.content | trim }} w1{% endgeneration %} {% endif %}{% endfor %}"
)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="w0",
        chat_template=_TEMPLATE,
        eos_token=tokenizers.AddedToken("w1", single_word=True),
        model_input_names=["input_ids", "attention_mask"],
    )


def texts(*lengths, seed=0):
    return ["".join(f" w{max(i, 4)}" for i in row.tolist()) + " " for row in documents(*lengths, seed=seed)]


def data_for(kind, samples=8):
    prompts = texts(19, 4, 11, 7, 3, 16, 9, 5)[:samples]
    good, bad = (
        texts(3, 12, 6, 2, 9, 4, 7, 5, seed=1)[:samples],
        texts(8, 2, 5, 9, 3, 6, 2, 4, seed=2)[:samples],
    )
    if kind in ONLINE:
        return {"prompt": prompts}
    if kind == "KTO":
        return {"prompt": prompts, "completion": good, "label": [i % 3 > 0 for i in range(samples)]}
    return {"prompt": prompts} | (
        {"completion": good} if kind == "SFT" else {"chosen": good, "rejected": bad}
    )


def fixed_rollouts(prompts, trainer):
    """Two different completions for each prompt, wherever the prompt is."""
    completions = []
    for i, prompt in enumerate(prompts):
        seed = zlib.crc32(prompt.encode()) + i % 2
        completions.append([*documents(2 + seed % 5, seed=seed)[0].clamp(min=4).tolist(), 1])
    return {
        "prompt_ids": trainer.processing_class(prompts).input_ids,
        "completion_ids": completions,
        "logprobs": None,
    }


def reward(completion_ids, **_):
    return [sum(ids) % 11 / 10 for ids in completion_ids]


def save_model(folder, kind, family="llama", **changes):
    head = {"kind": "ForSequenceClassification", "num_labels": 1} if kind == "Reward" else {}
    model = build(family, "cpu", **head, **changes)
    model.save_pretrained(folder / "start")
    tokenizer().save_pretrained(folder / "start")
    if kind == "Distillation":
        build("mistral", "cpu", hidden_size=16).save_pretrained(folder / "teacher")
    return folder


def vary_within_groups(trainer):
    """Every other row's prompt gets another first token, so that a group's likeliest completions differ."""
    stock = trainer._tokenize_prompts

    def tokenize(prompts):
        ids, *rest = stock(prompts)
        return [[5 + row % 2, *x[1:]] for row, x in enumerate(ids)], *rest

    trainer._tokenize_prompts = tokenize


@contextmanager
def clean_state():
    """Ranks live on from one test to the next, and Accelerate keeps its choices in globals."""
    with (
        patch.dict(os.environ, TRL_EXPERIMENTAL_SILENCE="1", TQDM_DISABLE="1"),
        patch("gc.collect"),
    ):  # for speed
        try:
            yield
        finally:
            transformers.integrations.deepspeed.unset_hf_deepspeed_config()
            AcceleratorState._reset_state(reset_partial_state=True)


def start_deepspeed():
    """ZeRO 3 counts the ranks as a model loads, and on CPUs Accelerate has not told it of them by then."""
    import deepspeed

    from ringflash.integrations.deepspeed.internals import avoid_compiling

    if DEVICE.type == "cpu":
        avoid_compiling({})
        deepspeed.init_distributed("gloo")


def dataset_of(data):
    return datasets.Dataset.from_dict(data) if isinstance(data, dict) else datasets.load_from_disk(data)


def engine_arguments(config, folder, engine, ring_size, **settings):
    """The arguments of a Trainer that takes two steps of SGD under this engine."""
    defaults = {
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "max_steps": 2,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": False,
        "use_cpu": DEVICE.type == "cpu",
        "ddp_backend": "gloo" if DEVICE.type == "cpu" and dist.is_initialized() else None,
    }
    if engine == "zero3":
        start_deepspeed()
        automatic = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
        defaults["deepspeed"] = dict.fromkeys([*automatic, "gradient_clipping"], "auto") | {
            "ringflash": {"ring_size": ring_size},
            "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, **SMALL_BUCKETS},
        }
    args = config(str(folder / "run"), **defaults | ({"fsdp": True} if engine == "fsdp" else {}) | settings)
    if engine == "fsdp":  # Accelerate offers FSDP only to GPUs, though it runs on CPUs too.
        PartialState().distributed_type = DistributedType.MULTI_GPU
    return args


def trainer_of(
    folder,
    kind,
    engine,
    ring_size=2,
    data=None,
    held_out=None,
    prepare=None,
    given=None,
    varies=None,
    **settings,
):
    """With no engine, TRL's own trainer. `given` are further arguments of the trainer."""
    library, given = ours if engine else trl, copy.deepcopy(given or {})
    loading = {"dtype": torch.float32, "attn_implementation": "eager"}
    if kind in ONLINE:
        settings = {"shuffle_dataset": False, "temperature": 0.8} | settings
    if kind in ("GRPO", "RLOO"):
        settings = {"num_generations": 2, "beta": 0.1} | settings
        given = (
            {"reward_funcs": reward} | ({"rollout_func": fixed_rollouts} if kind == "GRPO" else {}) | given
        )
    if kind in ("RLOO", "Distillation"):  # They have no rollout_func, so they sample the likeliest tokens.
        settings = {"top_k": 1, "max_completion_length": 4} | settings
    if kind == "Distillation":
        given = {"teacher_model": str(folder / "teacher")} | given
    args = engine_arguments(
        getattr(library, f"{kind}Config"), folder, engine, ring_size, model_init_kwargs=loading, **settings
    )
    if engine and engine != "zero3":
        given["ring"] = ringflash.Ring(size=ring_size)
    model = str(folder / "start")
    trainer = getattr(library, f"{kind}Trainer")(
        prepare(transformers.AutoModelForCausalLM.from_pretrained(model, **loading)) if prepare else model,
        args=args,
        train_dataset=dataset_of(data or data_for(kind)),
        eval_dataset=held_out and dataset_of(held_out),
        **given,
    )
    if kind == "RLOO" if varies is None else varies:
        vary_within_groups(trainer)
    return trainer


class Result(NamedTuple):
    update: dict
    logs: list


def finish(trainer, engine, **options):
    before = weights(trainer.model)
    trainer.train(**options)
    if trainer.eval_dataset is not None:
        trainer.evaluate()
    assert isinstance(trainer.model, FSDPModule) == (engine == "fsdp")
    assert hasattr(next(trainer.model.parameters()), "ds_id") == (engine == "zero3")
    timed = ("_time", "_runtime", "_per_second", "grad_norm")
    logs = [{k: x for k, x in line.items() if not k.endswith(timed)} for line in trainer.state.log_history]
    return Result({name: x - before[name] for name, x in weights(trainer.model).items()}, logs)


def trained(folder, kind, engine=None, **settings):
    with clean_state():
        return finish(trainer_of(folder, kind, engine, **settings), engine)


def assert_same_run(got, want, compared=None, but=()):
    """The updates are equal to 1e-4, and so is everything that was logged, or only what is `compared`."""
    assert any(x.any() for x in want.update.values())
    assert_same(got.update, want.update)
    for line, expected in zip(got.logs, want.logs, strict=True):
        assert line.keys() == expected.keys()
        for name in expected.keys() & (compared or expected.keys() - set(but)):
            assert line[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-5), name
