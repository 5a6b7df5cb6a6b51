"""`eval` and `generate` refuse weights that Transformers or PEFT would replace or ignore with a warning."""

from pathlib import Path

import peft
import pytest
import transformers
from safetensors.torch import load_file, save_file

from ringflash.commands.loading import Pretrained
from tests.commands.train import published


def test_a_model_that_lacks_a_weight_is_refused_unless_text_does_not_use_it(tmp_path):
    config, tensors = published.checkpoint("qwen3_vl")
    del tensors["model.visual.pos_embed.weight"]
    Pretrained(published.write(tmp_path / "blind", config, tensors)["model"]).model("float32")
    del tensors["lm_head.weight"]
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight, which would be random"):
        Pretrained(published.write(tmp_path, config, tensors)["model"]).model("float32")


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_whose_weights_fit_no_layer_is_refused(tmp_path):
    """Qwen3.5's causal class names its layers otherwise than the class with the tower."""
    base = published.write(tmp_path, *published.checkpoint("qwen3_5"))["model"]
    causal = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(causal, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    with pytest.raises(ValueError, match=r"holds .*q_proj.* that Qwen3_5ForConditionalGeneration lacks"):
        Pretrained(str(tmp_path / "lora")).model("float32")


def test_an_adapter_that_lacks_a_weight_is_refused(tmp_path):
    base = published.write(tmp_path, *published.checkpoint("llama"))["model"]
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    file = tmp_path / "lora" / "adapter_model.safetensors"
    save_file(dict(sorted(load_file(file).items())[:-1]), file)
    with pytest.raises(ValueError, match=r"lacks .*q_proj.lora_B.* would be untrained"):
        Pretrained(str(tmp_path / "lora")).model("float32")


def test_weights_that_are_cut_short_are_called_damaged(tmp_path):
    base = published.write(tmp_path, *published.checkpoint("llama"))["model"]
    file = min(Path(base).glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"weights in .* are damaged"):
        Pretrained(base).model("float32")


def test_a_folder_without_a_tokenizer_does_not_get_an_empty_one(tmp_path):
    transformers.Qwen2Config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds no tokenizer"):
        Pretrained(str(tmp_path)).tokenizer()
