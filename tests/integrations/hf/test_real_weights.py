"""Pretrained models give stock Transformers' perplexity and tokens."""

import inspect
import json
import math

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringflash
from ringflash.integrations import hf
from tests import ranks
from tests.reference import DEVICE

pytestmark = [pytest.mark.hub, pytest.mark.slow]

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
QUESTIONS = ["Why is the sky blue?", "Name three rivers in Europe, and say which of them is the longest."]


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").to(
        DEVICE
    )


@torch.no_grad()
def sharded_perplexity(name, ids):
    ring = ringflash.Ring()
    loss = hf.enable(load(name))(**ring.shard({"input_ids": ids})).loss
    dist.all_reduce(loss)
    return math.exp(loss / ring.size)


@pytest.mark.parametrize("name", [SMOL, GPT2])
@torch.no_grad()
def test_perplexity_over_a_ring_is_within_a_thousandth_of_stock(name):
    ids = AutoTokenizer.from_pretrained(name)(inspect.getsource(json), return_tensors="pt").input_ids[
        :, :1000
    ]
    stock = math.exp(load(name)(ids.to(DEVICE), labels=ids.to(DEVICE)).loss)
    sharded = ranks.run(2, sharded_perplexity, name, ids)[0]
    print(f"{name}: stock {stock:.6f}, sharded {sharded:.6f}")
    assert stock < 30 and sharded == pytest.approx(stock, rel=1e-3)


def answers(model, **settings):
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    return model.generate(**batch.to(DEVICE), max_new_tokens=32, do_sample=False, **settings).tolist()


def answers_across_a_ring():
    return answers(hf.enable(load(SMOL)), ring=ringflash.Ring())


def test_greedy_tokens_equal_stock_on_one_rank_and_on_two():
    model = load(SMOL)
    stock = answers(model)
    assert answers(hf.enable(model)) == stock
    assert answers(model, cache_implementation="static") == stock
    assert ranks.run(2, answers_across_a_ring) == [stock, stock]
