"""`ringflash verify`."""

import contextlib
import io
import json

import pytest
import transformers

from ringflash.commands import main as command_line
from tests import ranks
from tests.integrations.hf.models import build

REMOTE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: {change})
"""


def verdict(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            command_line._run(["verify", "--tokens", "48", "--model", *map(str, flags)])
        except ValueError as error:
            return str(error)
    return out.getvalue()


def verify(*flags):
    return ranks.run(2, verdict, *flags)[0]


def test_a_model_that_fits_is_checked_with_its_own_weights(tmp_path):
    build(device="cpu").save_pretrained(tmp_path)
    assert verify(tmp_path).startswith("LlamaForCausalLM (its own weights) is exact on 2 rank(s)")
    assert "(shrunk, with random weights) is exact" in verify(tmp_path, "--shrink")


def test_the_sample_has_256_tokens_by_default(tmp_path, monkeypatch):
    def errors(model, ring, tokens, **_):
        raise ValueError(f"{tokens} tokens")

    monkeypatch.setattr("ringflash.commands.verify.command.gradient_errors", errors)
    build(device="cpu").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="256 tokens"):
        command_line._run(["verify", "--ranks", "1", "--model", str(tmp_path)])


def test_a_recipes_changes_to_the_model_are_checked_too(tmp_path, monkeypatch):
    def errors(model, *_, **__):
        raise ValueError(
            f"{len(model.model.layers)} layer, theta {model.config.rope_parameters['rope_theta']:g}"
        )

    monkeypatch.setattr("ringflash.commands.verify.command.gradient_errors", errors)
    build(device="cpu").save_pretrained(tmp_path)
    changes = {"model_config": {"num_hidden_layers": 1}, "rope_scaling": {"rope_theta": 123}}
    (tmp_path / "recipe.yaml").write_text(json.dumps({"model": str(tmp_path), **changes}))
    with pytest.raises(ValueError, match="1 layer, theta 123"):
        command_line._run(["verify", str(tmp_path / "recipe.yaml"), "--ranks", "1"])


def test_a_model_too_large_to_hold_is_shrunk_and_its_weights_are_not_read(tmp_path):
    transformers.Qwen3MoeConfig(hidden_size=4096, num_hidden_layers=94).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert "(shrunk, with random weights) is exact" in verify(tmp_path)


def test_a_refused_model_gets_its_reason(tmp_path):
    transformers.BloomConfig().save_pretrained(tmp_path)
    assert "cannot be computed exactly: it builds its ALiBi bias" in verify(tmp_path)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("2 * args[0]", "To train it, pass allow_untested=True"),
        ("args[0].cumsum(1)", "is not exact on 2 rank(s)"),
    ],
)
def test_remote_code_is_judged_by_its_gradients(tmp_path, change, expected):
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = transformers.LlamaConfig().to_dict() | {"model_type": "own", "auto_map": classes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(REMOTE.format(change=change))
    with ranks.Pool(2) as pool:
        pool.run(keep_modules_in, str(tmp_path / "modules"))
        assert expected in pool.run(verdict, tmp_path, "--trust-remote-code")[0]


def keep_modules_in(folder):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = folder
