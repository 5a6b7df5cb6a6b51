"""ring-flash-attn's functions, with its names, parameters and defaults.

They take this rank's shards. Masks and ALiBi use the tokens' positions in the whole sequence.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ringflash.compat.options import Options, unbind_qkv
from ringflash.compat.sharded import attend_sharded, attend_sharded_varlen

Function = Callable[..., Any]


def _batched(name: str, strategy: str) -> list[Function]:
    def func(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: Any = None,
    ) -> Any:
        """`flash_attn_func` over the ranks of `group`."""
        options = Options(
            dropout_p, softmax_scale, causal, window_size, 0.0, alibi_slopes, deterministic, return_attn_probs
        )
        return attend_sharded(q, k, v, strategy, group, options)

    def kvpacked_func(
        q: Tensor,
        kv: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: Any = None,
    ) -> Any:
        """`flash_attn_kvpacked_func` over the ranks of `group`."""
        options = Options(
            dropout_p, softmax_scale, causal, window_size, 0.0, alibi_slopes, deterministic, return_attn_probs
        )
        k, v = unbind_qkv("kv", kv, 2)
        return attend_sharded(q, k, v, strategy, group, options)

    def qkvpacked_func(
        qkv: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: Any = None,
    ) -> Any:
        """`flash_attn_qkvpacked_func` over the ranks of `group`."""
        options = Options(
            dropout_p, softmax_scale, causal, window_size, 0.0, alibi_slopes, deterministic, return_attn_probs
        )
        q, k, v = unbind_qkv("qkv", qkv, 3)
        return attend_sharded(q, k, v, strategy, group, options)

    return _named(name, func, kvpacked_func, qkvpacked_func)


def _varlen(name: str, strategy: str) -> list[Function]:
    def func(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens: Tensor,
        max_seqlen: int,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: Any = None,
    ) -> Any:
        """`flash_attn_varlen_func` over the ranks of `group`. The offsets are those of this rank's parts."""
        options = Options(
            dropout_p, softmax_scale, causal, window_size, 0.0, alibi_slopes, deterministic, return_attn_probs
        )
        return attend_sharded_varlen(q, k, v, cu_seqlens, strategy, group, options)

    def kvpacked_func(
        q: Tensor,
        kv: Tensor,
        cu_seqlens: Tensor,
        max_seqlen: int,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: Any = None,
    ) -> Any:
        """`flash_attn_varlen_kvpacked_func` over the ranks of `group`."""
        options = Options(
            dropout_p, softmax_scale, causal, window_size, 0.0, alibi_slopes, deterministic, return_attn_probs
        )
        k, v = unbind_qkv("kv", kv, 2, varlen=True)
        return attend_sharded_varlen(q, k, v, cu_seqlens, strategy, group, options)

    def qkvpacked_func(
        qkv: Tensor,
        cu_seqlens: Tensor,
        max_seqlen: int,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        return_attn_probs: bool = False,
        group: Any = None,
    ) -> Any:
        """`flash_attn_varlen_qkvpacked_func` over the ranks of `group`."""
        options = Options(
            dropout_p, softmax_scale, causal, window_size, 0.0, alibi_slopes, deterministic, return_attn_probs
        )
        q, k, v = unbind_qkv("qkv", qkv, 3, varlen=True)
        return attend_sharded_varlen(q, k, v, cu_seqlens, strategy, group, options)

    return _named(name, func, kvpacked_func, qkvpacked_func)


def _named(prefix: str, *functions: Function) -> list[Function]:
    for function in functions:
        function.__name__ = function.__qualname__ = f"{prefix}_{function.__name__}"
    return list(functions)


ring_flash_attn_func, ring_flash_attn_kvpacked_func, ring_flash_attn_qkvpacked_func = _batched(
    "ring_flash_attn", "contiguous"
)
zigzag_ring_flash_attn_func, zigzag_ring_flash_attn_kvpacked_func, zigzag_ring_flash_attn_qkvpacked_func = (
    _batched("zigzag_ring_flash_attn", "zigzag")
)
stripe_flash_attn_func, stripe_flash_attn_kvpacked_func, stripe_flash_attn_qkvpacked_func = _batched(
    "stripe_flash_attn", "striped"
)
ring_flash_attn_varlen_func, ring_flash_attn_varlen_kvpacked_func, ring_flash_attn_varlen_qkvpacked_func = (
    _varlen("ring_flash_attn_varlen", "contiguous")
)
(
    zigzag_ring_flash_attn_varlen_func,
    zigzag_ring_flash_attn_varlen_kvpacked_func,
    zigzag_ring_flash_attn_varlen_qkvpacked_func,
) = _varlen("zigzag_ring_flash_attn_varlen", "zigzag")
