"""What a model's cost depends on, read from its modules: the decoder, its attention and its recurrences.

The configs of hybrids name their layers in many ways. Their modules have the same few attributes.
"""

from typing import Any, NamedTuple

from torch import nn


class AttentionShape(NamedTuple):
    """One layer's attention call. Latent attention (MLA) counts with its keys expanded, as they are sent."""

    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    window: int | None = None
    chunk: int | None = None

    def pairs(self, tokens: int) -> int:
        """The unmasked pairs of one head, in one causal document."""
        if self.chunk is not None:
            return sum(n * (n + 1) // 2 for n in self.chunks([tokens]))
        reach = min(self.window or tokens, tokens)
        return reach * tokens - reach * (reach - 1) // 2

    def chunks(self, documents: list[int]) -> list[int]:
        """The documents' lengths, cut at this layer's chunks."""
        if (chunk := self.chunk) is None:
            return documents
        return [min(chunk, length - start) for length in documents for start in range(0, length, chunk)]


def config_of(model: nn.Module) -> Any:
    """The Transformers configuration of the text model inside any wrappers, or None."""
    transformer = _transformer_in(model)
    return None if transformer is None else transformer.config.get_text_config()


def text_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that every token passes through: all of them, except a multimodal model's towers."""
    transformer = _transformer_in(model)
    if transformer is None or transformer.config is config_of(model):
        return list(model.modules())
    parts = [transformer.get_decoder(), transformer.get_output_embeddings()]
    return list(dict.fromkeys(module for part in parts if part is not None for module in part.modules()))


def attention_layer_numbers(model: nn.Module) -> list[int]:
    """The layer of each attention call in a forward pass. It is empty for a model without a config."""
    numbers = [number for number, _ in _attention_modules(model)]
    return numbers or list(range(getattr(config_of(model), "num_hidden_layers", 0)))


def attention_shapes(model: nn.Module) -> list[AttentionShape]:
    """Of each attention call in a forward pass of a Transformers model."""
    config = config_of(model)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    shapes = []
    for number, module in _attention_modules(model):
        heads = first_of(module, "num_heads", "num_attention_heads") or config.num_attention_heads
        dim = first_of(module, "qk_head_dim", "head_dim", "head_size") or config.hidden_size // heads
        kind = kinds[number % len(kinds)]
        shapes.append(
            AttentionShape(
                heads,
                heads // (first_of(module, "num_key_value_groups") or 1),
                dim,
                first_of(module, "v_head_dim") or dim,
                first_of(config, "sliding_window") if kind == "sliding_attention" else None,
                first_of(config, "attention_chunk_size") if kind == "chunked_attention" else None,
            )
        )
    return shapes


class Recurrence(NamedTuple):
    """One recurrent layer. It holds no keys, and its work is linear in the tokens."""

    state: int  # the numbers in its state, over all heads
    passes: int  # over the state for each token: a write and a read, and for a delta rule one more read

    @property
    def flops_per_token(self) -> int:
        """Forward and backward."""
        return 6 * self.state * self.passes


def recurrences(model: nn.Module) -> list[Recurrence]:
    """Of the gated delta rule, Kimi delta attention and Mamba-2."""
    modules: list[Any] = text_modules(model)
    found = []
    for module in (module for module in modules if hasattr(module, "A_log")):  # the decay rates
        heads = first_of(module, "num_v_heads", "num_heads") or 0
        key_dim = first_of(module, "ssm_state_size", "head_k_dim", "head_dim") or 0
        value_dim = first_of(module, "head_v_dim", "head_dim") or 0
        found.append(Recurrence(heads * key_dim * value_dim, 2 if hasattr(module, "ssm_state_size") else 3))
    return found


def experts_per_token(config: Any) -> int | None:
    names = "num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk", "moe_top_k"
    return first_of(config, *names) or first_of(getattr(config, "ffn_config", None), *names)


def first_of(owner: Any, *names: str) -> int | None:
    """The first of these attributes that is a positive integer."""
    values = (getattr(owner, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _transformer_in(model: nn.Module) -> Any:
    return next((x for x in model.modules() if hasattr(vars(x).get("config"), "get_text_config")), None)


def _attention_modules(model: nn.Module) -> list[tuple[int, nn.Module]]:
    """Each with its layer's number. Only softmax attention has `is_causal`."""
    modules = [] if config_of(model) is None else [x for x in text_modules(model) if "is_causal" in vars(x)]
    return [(first_of(module, "layer_idx") or number, module) for number, module in enumerate(modules)]
