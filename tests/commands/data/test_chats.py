"""Chats as other trainers store them, with the published templates."""

import json

import pytest

from tests.commands.data.published import TOOLS, answer, call, learnt, source_of, tokenizer_with, user

OSLO, ROME = ({"name": "lookup", "arguments": {"city": city}} for city in ("Oslo", "Rome"))
OPENAI = {
    "tools": TOOLS,
    "messages": [
        {"role": "system", "content": "S"},
        user("Q"),
        answer("Let me see.", tool_calls=[call(city="Oslo"), call(city="Rome")]),
        {"role": "tool", "content": "Cold"},
        answer("A"),
    ],
}


def parts(role, *pairs, weight=0.0):
    return {"role": role, "content": [{"type": x, "value": y} for x, y in pairs], "loss_weight": weight}


def dolci(role, content=None, **more):
    return {"role": role, "content": content, "function_calls": None, "functions": None} | more


SWIFT = {
    "tools": json.dumps(TOOLS),
    "messages": [
        *OPENAI["messages"][:2],
        answer("Let me see."),
        {"role": "tool_call", "content": json.dumps(OSLO)},
        {"role": "tool_call", **ROME},
        {"role": "tool_response", "content": "Cold"},
        answer("A", loss=True),
    ],
}
LLAMA_FACTORY = {
    "messages": [
        parts("system", ("text", "S"), ("tools", json.dumps(TOOLS))),
        parts("user", ("text", "Q")),
        parts(
            "assistant",
            ("text", "Let me see."),
            *(("tool_call", json.dumps(x)) for x in (OSLO, ROME)),
            weight=1.0,
        ),
        parts("tool", ("text", "Cold")),
        parts("assistant", ("text", "A"), weight=1.0),
    ]
}
DOLCI = {
    "messages": [
        dolci("system", "S", functions=json.dumps(TOOLS)),
        dolci("user", "Q"),
        dolci("assistant", "Let me see.", function_calls="lookup(city=\"Oslo\")\nlookup(city='Rome')"),
        dolci("environment", "Cold"),
        dolci("assistant", "A"),
    ]
}


@pytest.mark.parametrize("record", [SWIFT, LLAMA_FACTORY, DOLCI], ids=["ms-swift", "LlamaFactory", "Dolci"])
def test_answers_and_calls_are_the_targets_in_each_trainers_form(record):
    tokenizer = tokenizer_with(source_of("qwen2_5"))
    text, targets = learnt(tokenizer, record)
    calls = "".join(f"\n<tool_call>\n{json.dumps(x)}\n</tool_call>" for x in (OSLO, ROME))
    assert targets == [f"Let me see.{calls}<|im_end|>", "A<|im_end|>"]
    assert text == tokenizer._inner.apply_chat_template(OPENAI["messages"], tools=TOOLS, tokenize=False)


@pytest.mark.parametrize("name", ["olmo3_instruct", "olmo3_think"])
def test_a_template_that_reads_dolcis_fields_gets_them_as_they_are(name):
    tokenizer = tokenizer_with(source_of(name))
    text, targets = learnt(tokenizer, DOLCI)
    calls = DOLCI["messages"][2]["function_calls"]
    assert targets == [f"Let me see.<function_calls>{calls}</function_calls><|im_end|>", "A<EOS>"]
    assert text == tokenizer._inner.apply_chat_template(DOLCI["messages"], tokenize=False)


def test_reasoning_beside_a_bare_call_is_learnt():
    bare_call = {"role": "tool_call", "content": OSLO, "thinking": "THOUGHT"}
    record = {"messages": [user("Q"), answer("Let me see."), bare_call]}
    [target] = learnt(tokenizer_with(source_of("qwen3")), record)[1]
    assert target.startswith("<think>\nTHOUGHT\n</think>\n\nLet me see.")


def test_two_fields_for_one_thing_must_agree():
    tokenizer = tokenizer_with(source_of("qwen2_5"))
    both = {"system": "S", "system_prompt": "S", "tools": TOOLS, "functions": [TOOLS[0]["function"]]}
    record = {"messages": OPENAI["messages"][1:], **both}
    assert learnt(tokenizer, record) == learnt(tokenizer, OPENAI)
    for name, other in (("system_prompt", "Other"), ("functions", [{"name": "other"}])):
        with pytest.raises(ValueError, match=f"and {name} differ"):
            learnt(tokenizer, record | {name: other})


def test_a_call_in_pythons_syntax_keeps_its_name_and_its_values():
    written = 'get-it.now(a=true, b=None, c=[1.5, "x)"], d={"e": null})'
    record = {"messages": [user("Q"), dolci("assistant", function_calls=written)]}
    expected = {"name": "get-it.now", "arguments": {"a": True, "b": None, "c": [1.5, "x)"], "d": {"e": None}}}
    assert json.dumps(expected) in learnt(tokenizer_with(source_of("qwen2_5")), record)[1][0]


def test_a_weight_of_zero_masks_an_answer_on_the_message_or_on_its_parts():
    on_parts = answer([{"type": "text", "value": "no", "loss_weight": 0}])
    last = parts("assistant", ("reasoning", "R"), ("text", "A"), weight=1)
    record = {
        "messages": [user("Q"), parts("assistant", ("text", "no")), user("Q"), on_parts, user("Q"), last]
    }
    assert learnt(tokenizer_with(source_of("qwen3")), record)[1] == ["<think>\nR\n</think>\n\nA<|im_end|>"]


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([answer([{"text": "a", "loss_weight": 0}, {"text": "b"}])], "different weights"),
        ([answer("a"), {"role": "tool_call", "loss": False, **OSLO}], "only one of the two is a target"),
        ([answer("", function_calls="lookup('Oslo')")], r"must look like name\(key=value\)"),
        ([answer("", function_calls="lookup(city=print(1))")], r"must look like name\(key=value\)"),
        ([answer("<think>one</think>A", thinking="another")], "other reasoning in its content"),
        ([answer("A", thinking="one", reasoning="another")], "thinking and reasoning differ"),
        ([parts("assistant", ("reasoning", "R"), ("text", "A")) | {"thinking": "S"}], "content and thinking"),
        ([answer("", tool_calls=[OSLO], function_call=ROME)], "tool_calls and function_call differ"),
        ([answer("", tool_calls=[OSLO], function_calls=[ROME])], "tool_calls and function_calls differ"),
        ([answer("", tool_calls=[OSLO], function_calls="lookup(city='Rome')")], "function_calls differ"),
        ([answer("a", thinking="R"), {"role": "tool_call", "content": OSLO, "thinking": "S"}], "differ"),
    ],
)
def test_what_cannot_be_learnt_as_it_is_marked_is_refused(messages, complaint):
    with pytest.raises(ValueError, match=complaint):
        learnt(tokenizer_with(source_of("qwen2_5")), {"messages": [user("Q"), *messages]})


@pytest.mark.parametrize(
    ("name", "record", "what"),
    [
        ("llama3", {"messages": [user("Q"), answer("A", reasoning_content="R")]}, "reasoning"),
        ("llama3", {"messages": [user("Q"), answer("A")], "tools": TOOLS}, "a list of tools"),
        ("llama3_1", {"messages": [user("Q"), answer("A", tool_calls=[call()])]}, "text beside a tool call"),
    ],
)
def test_what_the_template_cannot_write_is_dropped_only_when_allowed(
    marked, write, caplog, name, record, what
):
    file, tokenizer = write("a.jsonl", [record]), tokenizer_with(source_of(name))
    with pytest.raises(ValueError, match=f"line 1: it has {what}.*--chat-template.*--allow-template-drops"):
        marked(file, tokenizer=tokenizer)
    [document] = marked(file, tokenizer=tokenizer, allow_template_drops=True)
    assert document.endswith("<|eot_id|>⟧") and f"1 record(s) have {what}" in caplog.text
    with pytest.raises(ValueError, match=what):  # The cache does not hide the error.
        marked(file, tokenizer=tokenizer)


def test_an_empty_answer_is_learnt_only_if_it_has_a_weight(marked, write, caplog):
    records = [
        {"question": "Q", "answer": ""},
        {"prompt": "Question", "completion": ""},
        {"messages": [user("a"), answer(""), user("b"), answer("A")]},
        {"messages": [user("c"), answer("", weight=1)]},
    ]
    assert marked(write("a.jsonl", records)) == [
        "<user>a<end><assistant><end><user>b<end><assistant>⟦A<end>⟧",
        "<user>c<end><assistant>⟦<end>⟧",
    ]
    assert "2 record(s) have an empty answer" in caplog.text and "Left out 2 document(s)" in caplog.text
