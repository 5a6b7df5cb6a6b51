"""Extending a context, judged by the frequencies that stock Transformers then computes."""

import logging

import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ringflash.commands.train import context

K = 1024
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8 * K}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32 * K}
LINEAR = {"rope_type": "linear", "factor": 8.0}
LONGROPE = YARN | {"rope_type": "longrope", "short_factor": [1.0] * 64, "long_factor": [4.0] * 64}


def llama(rope, positions=128 * K):
    return transformers.LlamaConfig(
        rope_parameters={"rope_theta": 5e5} | rope, max_position_embeddings=positions
    )


def frequencies(config):
    return ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config, "cpu")[0]


@pytest.mark.parametrize(
    ("rope", "scaling"),
    [
        (LLAMA3, {"rope_type": "llama3"}),
        (LLAMA3, {"rope_type": "yarn", "factor": 16}),
        (YARN, {"rope_type": "yarn"}),
        (LINEAR, {"type": "linear"}),
    ],
)
def test_twice_the_context_halves_the_slowest_frequency_and_speeds_up_none(rope, scaling):
    context.extend(config := llama(rope), 256 * K, scaling)
    ratios = frequencies(config) / frequencies(llama(rope))
    assert ratios[-1] == pytest.approx(0.5) and ratios.max() <= 1 + 1e-6
    assert config.max_position_embeddings == 256 * K


@pytest.mark.parametrize(("positions", "tokens"), [(32 * K, 128 * K), (128 * K, 64 * K)])
def test_yarn_that_already_reaches_the_length_stays(positions, tokens):
    context.extend(config := llama(YARN, positions), tokens, {"rope_type": "yarn"})
    assert config.rope_parameters == llama(YARN).rope_parameters


@pytest.mark.parametrize(
    ("rope", "scaling", "message"),
    [
        (LLAMA3, {"rope_type": "yarn"}, r"already has llama3 scaling.*Write \{rope_type: llama3\}"),
        (LLAMA3, {"rope_type": "yarn", "factor": 2}, "4 times faster"),
        (LLAMA3, {"rope_type": "default"}, "8 times faster"),
        (YARN, {"factor": 2}, "2 times faster"),
        ({"rope_type": "default"}, {"rope_theta": 1e4}, "50 times faster"),
        (LONGROPE, {"rope_type": "longrope"}, "long_factor of your own"),
        (YARN, {"rope_type": "yran"}, "Did you mean 'yarn'"),
        (YARN, {"original_max_position_embeddings": "8k"}, "is '8k', and must be a finite number"),
        (YARN, {"original_max_position_embeddings": -4}, "is -4, and must be .* at least 1"),
        (YARN, {"attention_factor": "a"}, "attention_factor is 'a'"),
        (YARN, {"factor": float("inf")}, "factor is inf"),
        (YARN, {"truncate": "no"}, "must be true or false"),
        (LONGROPE, {"long_factor": 3}, "must be a list of"),
    ],
)
def test_scaling_that_would_damage_the_model_is_refused(rope, scaling, message):
    with pytest.raises(ValueError, match=message):
        context.extend(llama(rope), 256 * K, scaling)


def test_a_text_config_is_extended_in_its_full_layers_and_the_change_is_printed(caplog):
    ropes = {"full_attention": LINEAR | {"rope_theta": 1e6}, "sliding_attention": {"rope_type": "default"}}
    config = transformers.Gemma3Config(text_config={"rope_parameters": ropes})
    windows = dict(config.text_config.rope_parameters["sliding_attention"])
    with caplog.at_level(logging.INFO):
        context.extend(config, 512 * K, {"rope_type": "linear"})
    assert config.text_config.rope_parameters["full_attention"]["factor"] == 32
    assert config.text_config.rope_parameters["sliding_attention"] == windows
    assert "factor from 8.0 to 32.0; max_position_embeddings from 131072 to 524288" in caplog.text


def test_the_sections_of_mrope_stay():
    rope = {
        "rope_type": "default",
        "rope_theta": 5e6,
        "mrope_section": [24, 20, 20],
        "mrope_interleaved": True,
    }
    config = transformers.Qwen3VLConfig(
        text_config={"rope_parameters": dict(rope), "max_position_embeddings": K}
    )
    context.extend(config, 4 * K, {"rope_type": "yarn"})
    assert config.text_config.rope_parameters == rope | YARN | {"original_max_position_embeddings": K}
