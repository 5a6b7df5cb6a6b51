"""ring-flash-attn's functions."""

import inspect
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist

from ringflash import compat
from tests import ranks
from tests.reference import assert_matches, differentiate, inputs, visible

OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False, group=None"
)
LLAMA3 = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, heads_k_stride, local_k_slice, "
FAMILIES = {
    "ring_flash_attn": "",
    "zigzag_ring_flash_attn": "",
    "stripe_flash_attn": "",
    "ring_flash_attn_varlen": "cu_seqlens, max_seqlen, ",
    "zigzag_ring_flash_attn_varlen": "cu_seqlens, max_seqlen, ",
    "llama3_flash_attn_varlen": LLAMA3,
}
FORMS = {"func": "q, k, v", "kvpacked_func": "q, kv", "qkvpacked_func": "qkv"}
DOCUMENTS = [8, 60, 4, 24]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_signatures_are_ring_flash_attns(family):
    for form, tensors in FORMS.items():
        parameters = inspect.signature(getattr(compat, f"{family}_{form}")).parameters.values()
        found = ", ".join(
            str(parameter.replace(annotation=inspect.Parameter.empty)) for parameter in parameters
        )
        assert found == f"{tensors}, {FAMILIES[family]}{OPTIONS}"


def own_positions(family, rank):
    sequences = torch.arange(96).split(DOCUMENTS if family.endswith("ring_flash_attn_varlen") else 96)
    if family.startswith("zigzag"):
        return torch.cat([x.chunk(4)[n] for x in sequences for n in (rank, 3 - rank)])
    return torch.cat([x[rank::2] if family.startswith("stripe") else x.chunk(2)[rank] for x in sequences])


def compare(family, causal, window_size):
    group = [dist.new_group(members) for members in ([0, 2], [1, 3])][dist.get_rank() % 2]
    rank, varlen, tensors = dist.get_rank(group), "varlen" in family, inputs(96, heads=(2, 2))
    offsets, own = torch.tensor([0, *accumulate(DOCUMENTS)], dtype=torch.int32), own_positions(family, rank)
    lengths = (offsets // 2, 30) * varlen
    if family.startswith("llama3"):
        *lengths, keys = compat.llama3_flash_attn_prepare_cu_seqlens(offsets, causal, rank, 2)
        lengths += [1, keys]
    slopes = torch.tensor([0.1, 0.02], device=tensors[0].device)
    behind = torch.arange(96)[:, None] - torch.arange(96)
    seen = visible(96, causal=causal, documents=DOCUMENTS if varlen else None)
    seen &= (behind <= window_size[0] % 999) & (-behind <= window_size[1] % 999)

    for form in FORMS:

        def attend(q, k, v, form=form):
            q, k, v = (x[0, own] if varlen else x[:, own] for x in (q, k, v))
            packed = {"func": (q, k, v), "kvpacked_func": (q, torch.stack([k, v], -3))}.get(
                form, [torch.stack([q, k, v], -3)]
            )
            function = getattr(compat, f"{family}_{form}")
            out, lse, _ = function(
                *packed, *lengths, 0.0, 0.2, causal, window_size, slopes, False, True, group
            )
            return (out[None], lse[None]) if varlen else (out, lse)

        ours = differentiate(attend, *tensors[:3], tensors[3][:, own])
        for name, dim in (("out", 1), ("lse", 2)):
            ours[name] = (
                ours[name]
                .new_zeros(*ours[name].shape[:dim], 96, *ours[name].shape[dim + 1 :])
                .index_copy(dim, own.to(slopes.device), ours[name])
            )
        for x in ours.values():
            dist.all_reduce(x, group=group)
        assert_matches(ours, *tensors, seen, scale=0.2, alibi_slopes=slopes)


@pytest.mark.parametrize("family", FAMILIES)
def test_shards_match_the_whole_sequence(family):
    for causal, window_size in [(True, (-1, -1)), (False, (20, 5))]:
        ranks.run(4, compare, family, causal, window_size)


def test_llama3s_offsets_are_those_of_a_ranks_own_sequences():
    offsets = torch.tensor([0, 7, 14, 16], dtype=torch.int32)
    for causal, keys, longest, place in [
        (True, [0, 7, 8], 7, slice(0, 8)),
        (False, [0, 7, 14], 7, slice(0, 14)),
    ]:
        of_queries, of_keys, *rest = compat.llama3_flash_attn_prepare_cu_seqlens(offsets, causal, 1, 4)
        assert (of_queries.tolist(), of_keys.tolist(), *rest) == ([0, 3, 4], keys, 3, longest, place)
    with pytest.raises(ValueError, match="3 equal shares"):
        compat.llama3_flash_attn_prepare_cu_seqlens(offsets, True, 0, 3)


def test_an_odd_zigzag_shard_is_refused():
    with pytest.raises(ValueError, match="must be even, not 5"):
        compat.zigzag_ring_flash_attn_func(*inputs(5)[:3])
