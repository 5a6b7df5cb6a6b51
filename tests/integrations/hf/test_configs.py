import transformers

from ringflash.integrations.hf.configs import head_size


def test_the_head_size_of_a_model_with_several_is_the_largest():
    assert head_size(transformers.Gemma4Config()) == 512 and head_size(transformers.LlamaConfig()) == 128
