"""LoRA, through PEFT: which layers get adapters, and what the export needs of them."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ringflash.base import textfiles
from ringflash.commands import loading
from ringflash.commands.data.tokenizer import Tokenizer
from ringflash.commands.train.settings import Settings
from ringflash.commands.train.weights.base import Base
from ringflash.integrations.hf.parts import ModelParts

_ROUTERS = ("gate", "router")
# Of a row's usual length. In SmolLM2-135M, <|im_end|> is 0.018 from 16 unused tokens, and LoRA gets its
# probability no higher than 0.16. In the instruction-tuned model it is 0.17 from the nearest.
_SAME_ROW = 0.05
_ON_EXPERTS = (
    " To adapt experts, use PEFT's target_parameters with "
    "`from ringflash.integrations.trl import SFTTrainer`. See docs/trl.md."
)


def add_adapters(model: Any, settings: Settings) -> None:
    """Freeze the model and add the adapters, in place. It stays a Transformers model."""
    import peft

    torch.manual_seed(settings.seed)
    peft.inject_adapter_in_model(_config(model, settings), model)


def adapted(trained: Iterable[str]) -> list[str]:
    """The names of the base's weights that the adapters with these parameters change."""
    return list(dict.fromkeys(f"{name.partition('.lora_')[0]}.weight" for name in trained))


def check_stop_tokens(base: Base, settings: Settings, tokenizer: Tokenizer) -> None:
    """Refuse to teach answers that end in a token which the frozen head cannot tell from another.

    A base model's head often has nearly the same row for all the tokens that pretraining never used.
    """
    head = base.model.get_output_embeddings()
    name = next(name for name, x in base.model.named_modules() if x is head)
    if not tokenizer.stop_tokens() or name in layers_to_adapt(base.model, settings.lora_targets):
        return
    rows = base.read(base.names[f"{name}.weight"])
    for token in tokenizer.stop_tokens():
        distances = torch.cat([(part.float() - rows[token].float()).norm(dim=1) for part in rows.split(4096)])
        if (distances <= _SAME_ROW * rows[:4096].float().norm(dim=1).median()).sum() > 1:
            raise ValueError(
                f"answers end in {tokenizer.decode([token])}, which {base.name} cannot tell from other "
                "tokens. LoRA leaves its head frozen, so it would never learn to stop reliably. Start "
                "from the instruction-tuned model, train without --lora-rank, or pass a --chat-template that "
                "ends answers with a token that the model knows."
            )


class Adapter:
    """A trained adapter, attached to a model without weights, ready to save or merge."""

    def __init__(self, base: Base, settings: Settings, weights: dict[str, Tensor]) -> None:
        import peft

        self._base, empty = base, copy.deepcopy(base.model)
        self._targets, config = layers_to_adapt(empty, settings.lora_targets), _config(empty, settings)
        if loading.model_class(empty.config) is not transformers.AutoModelForCausalLM:
            config.task_type = None  # PEFT then records the class, whose layers' names the adapter uses.
        self._model = peft.get_peft_model(empty, config)
        empty.load_state_dict(weights, strict=False, assign=True)

    def save(self, folder: Path, base: str) -> None:
        config = self._model.peft_config["default"]
        # Save the full names. PEFT shortens them, and on loading a short name also matches the experts.
        config.base_model_name_or_path, config.target_modules = base, self._targets
        self._model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an empty model card

    @torch.no_grad()
    def merged(self, name: str) -> Tensor:
        """An adapted weight of the base, with the adapter added in fp32."""
        layer = self._model.get_base_model().get_submodule(name.removesuffix(".weight"))
        return layer.get_delta_weight("default").add_(self._base.read(name))


def _config(model: Any, settings: Settings) -> Any:
    import peft

    targets = layers_to_adapt(model, settings.lora_targets)
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank or 0,
        lora_alpha=settings.lora_alpha,  # type: ignore[arg-type]
        target_modules=targets,
        fan_in_fan_out=isinstance(model.get_submodule(targets[0]), Conv1D),
    )


def layers_to_adapt(model: Any, wanted: tuple[str, ...] | None = None) -> list[str]:
    """The full names of the layers to adapt. A wanted name is the end of one, as in PEFT."""
    parts = ModelParts(model)
    inside = {module for layer in parts.layers or [parts.decoder] for module in layer.modules()}
    linear = {name: x for name, x in model.named_modules() if isinstance(x, nn.Linear | Conv1D)}
    names = [name for name, x in linear.items() if x in inside and not _is_in_a_kernel(model, name)]
    if not wanted:
        return [name for name in names if name.rpartition(".")[2] not in _ROUTERS]
    head = model.get_output_embeddings()
    if head.weight is not model.get_input_embeddings().weight:  # Merging would change the embeddings too.
        names += [name for name, x in linear.items() if x is head]
    for target in wanted:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            known = sorted({name.rpartition(".")[2] for name in names})
            has_experts = any("experts" in name and x.ndim == 3 for name, x in model.named_parameters())
            raise ValueError(
                f"lora_targets: {target!r} is no linear layer that can be adapted, which leaves out towers, "
                f"stacked experts and a tied head. {textfiles.suggestion(target, known)}"
                + (_ON_EXPERTS if has_experts else "")
            )
    return [name for name in names if f".{name}".endswith(tuple(f".{target}" for target in wanted))]


def _is_in_a_kernel(model: Any, name: str) -> bool:
    """Mamba's kernels read the weight of `out_proj` themselves, so they would ignore its adapter."""
    parent, _, last = name.rpartition(".")
    return last == "out_proj" and hasattr(model.get_submodule(parent), "D")
