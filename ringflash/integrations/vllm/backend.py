"""The three classes that make an attention back end in vLLM. Only this package knows vLLM's names."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

from ringflash.integrations.vllm import NAME
from ringflash.kernels.decode.contract import FP8
from ringflash.ops.decode import Cache
from ringflash.ops.decode.varlen import Group, decode_groups, groups_of


@dataclass
class Batch:
    """The requests of one model call. The tensors are views of vLLM's buffers, for CUDA graphs to read."""

    groups: list[Group]
    seq_lens: Tensor
    block_table: Tensor
    causal: bool


class RingflashBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # Decoding requests come first, so that one launch serves them all.
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        common = common_attn_metadata
        if isinstance(common.causal, Tensor):
            raise ValueError(
                "ringflash cannot mix causal and other requests. Use another attention back end."
            )
        lengths = common.seq_lens_cpu_upper_bound  # Exact for prompts, which alone need it.
        lengths = common.seq_lens if lengths is None else lengths
        queries = common.query_start_loc_cpu[: common.num_reqs + 1].diff()
        groups = groups_of(queries.tolist(), lengths[: common.num_reqs].tolist())
        return Batch(groups, common.seq_lens, common.block_table_tensor, bool(common.causal))


class RingflashAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if attn_type != AttentionType.DECODER:
            raise ValueError(f"ringflash serves decoders, not {attn_type} attention. Use another back end.")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self.window, self.softcap = sliding_window, logits_soft_cap or None
        self.slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Separate from `forward`, since a request may read pages that another writes in the same call."""
        keys, values, *_ = self._cache(layer, kv_cache)
        scales = layer._k_scale, layer._v_scale
        triton_reshape_and_cache_flash(key, value, keys, values, slot_mapping, self.kv_cache_dtype, *scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("ringflash does not quantise its output. Turn off vLLM's fuse_attn_quant.")
        if (batch := attn_metadata) is None:  # vLLM is measuring the model's memory.
            return output.zero_()
        if self.slopes is not None:
            self.slopes = self.slopes.to(query.device)
        cache = self._cache(layer, kv_cache)._replace(table=batch.block_table)
        for tokens, out, _ in decode_groups(
            query, cache, batch.seq_lens, batch.groups, self.slopes,
            causal=batch.causal, window=self.window, scale=self.scale, softcap=self.softcap, sinks=self.sinks,
        ):  # fmt: skip
            output[tokens] = out
        return output

    def _cache(self, layer: Any, pages: Tensor) -> Cache:
        """Views of (pages, heads, slots, key and value), whatever its order in memory."""
        if not self.kv_cache_dtype.startswith("fp8"):
            return Cache(*pages.transpose(1, 2).chunk(2, 3))
        keys, values = pages.view(FP8).transpose(1, 2).chunk(2, 3)
        return Cache(keys, values, None, layer._k_scale.squeeze(), layer._v_scale.squeeze())


class RingflashBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[RingflashAttention]:
        return RingflashAttention

    @staticmethod
    def get_builder_cls() -> type[RingflashBuilder]:
        return RingflashBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 512

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False
