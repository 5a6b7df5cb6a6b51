"""A tiny model that calls tools, and the tools, environments and rewards for it, which count their calls."""

import json
from collections import Counter

import tokenizers
import transformers

from tests.integrations.hf.models import VOCABULARY, build
from tests.integrations.trl.jobs import clean_state, finish, texts, trainer_of

CALLS = range(35, VOCABULARY)  # Each of these tokens is a whole call, and ends a turn.
STOPS = range(28, 35)
_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}w2 {{ m.content }} "
    "{% elif m.role == 'tool' %}w4 {{ m.content }} {% else %}w3 {{ m.content }} "
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }} {% endfor %}w1 {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}w3 {% endif %}"
)
_RESPONSES = {
    "defaults": {"role": "assistant"},
    "start_anchor": "w3",
    "fields": {
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}

calls = Counter()  # in this process


def save_agent(folder, call=lambda token: {"name": "add", "arguments": {"n": token}}):
    words = {f"w{i}": i for i in range(CALLS.start)}
    words |= {f"<call>{json.dumps(call(i), separators=(',', ':'))}</call>": i for i in CALLS}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w5"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain,
        pad_token="w0",
        eos_token=tokenizers.AddedToken("w1", single_word=True),
        chat_template=_TEMPLATE,
        response_template=_RESPONSES,
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder / "start")
    model = build("llama", "cpu")
    model.generation_config.eos_token_id = [1, *STOPS, *CALLS]
    model.save_pretrained(folder / "start")
    build("mistral", "cpu", hidden_size=16).save_pretrained(folder / "teacher")
    return folder


def chats(samples=8):
    prompts = texts(9, 4, 11, 7, 3, 6, 9, 5)[:samples]
    return {"prompt": [[{"role": "user", "content": text}] for text in prompts]}


def add(n: int) -> str:
    """Add to a total that all completions share.

    Args:
        n: What to add.
    """
    calls["tool"] += 1
    calls["total"] += n
    return f"w{6 + calls['total'] % 20}"


def by_rank_in_batch(completion_ids, **_):
    """It depends on the whole batch, and on what the tool has done in this process."""
    calls["reward"] += len(completion_ids)
    order = sorted(map(sum, completion_ids))
    return [order.index(sum(ids)) + calls["total"] % 7 for ids in completion_ids]


class Account:
    def __init__(self):
        calls["made"] += 1

    def reset(self, prompt, **_):
        calls["reset"] += 1
        self.total = len(prompt[0]["content"])
        return f" w{6 + self.total % 20}"

    def add(self, n: int) -> str:
        """Add to this completion's own total.

        Args:
            n: What to add.
        """
        calls["step"] += 1
        if n % 5 == 0:
            raise ValueError("w9")
        self.total += n
        return f"w{6 + self.total % 20}"

    def get_reward(self):
        calls["get_reward"] += 1
        return self.total % 11 / 10


def by_group(environments, prompts, log_extra, log_metric, **_):
    """It compares the two completions of each prompt, and so needs whole groups."""
    calls["reward"] += len(environments)
    totals = [x.total for x in environments]
    log_extra("total", totals)
    for prompt in prompts:
        log_metric("letters", len(prompt[0]["content"]))
    return [float(total > totals[row ^ 1]) for row, total in enumerate(totals)]


def played(folder, kind, engine, prepare_trainer=None, **settings):
    """The run's result, this process's calls, and the table of the last step's completions."""
    calls.clear()
    settings = {"top_k": 1, "max_completion_length": 16, "data": chats(), "varies": True} | settings
    if kind == "GRPO":
        settings["given"] = {"rollout_func": None} | settings["given"]
    with clean_state():
        trainer = trainer_of(folder, kind, engine, **settings)
        if prepare_trainer:
            prepare_trainer(trainer)
        result = finish(trainer, engine)
    table = {name: list(trainer._logs[name]) for name in ("prompt", "completion")}
    return result, +calls, table | {name: list(x) for name, x in trainer._logs.get("extra", {}).items()}
