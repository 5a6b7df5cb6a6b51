"""The plugin inside vLLM's own engine, in an environment of its own: see docs/inference.md.

Without a GPU, vLLM's CPU worker runs with its Triton kernels in the interpreter.
"""

import importlib.util
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests import ranks, reference
from tests.ops.decode import caches
from tests.ops.decode.caches import FP8, integers
from tests.reference import DEVICE, GPU, HALF

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    **({} if GPU else {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}),
}
SIZES = {"vocab_size": 128, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 64}
MODELS = {
    "llama": GROUPED,
    "gemma2": {**GROUPED, "sliding_window": 48, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "bloom": {},  # ALiBi
}


def in_a_process(function, *arguments):
    """vLLM reads its environment once, and patches torch."""
    with ranks.Pool(1, start=False, environment=ENVIRONMENT) as pool:
        return pool.run(function, *arguments, timeout=800)[0]


def stand_in_for_a_gpu():
    """vLLM's CPU platform ignores the chosen back end, and its CUDA build lacks one CPU operator."""
    if GPU:
        return
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import DeviceCapability

    def chosen(cls, selected_backend, attn_selector_config, num_heads=None):
        facts = {"device_capability": DeviceCapability(9, 0), **attn_selector_config._asdict()}
        assert selected_backend.get_class().validate_configuration(**facts) == []
        return selected_backend.get_path()

    CpuPlatform.get_attn_backend_cls = classmethod(chosen)
    CpuPlatform.has_device_capability = classmethod(lambda *arguments: True)
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None


def serve(folder, prompts):
    """Each prompt's greedy tokens and their log-probabilities, and every call's queries a row."""
    stand_in_for_a_gpu()
    import vllm

    from ringflash.integrations.vllm import backend

    steps, groups_of = [], backend.groups_of
    backend.groups_of = lambda queries, lengths: steps.append(queries) or groups_of(queries, lengths)
    engine = vllm.LLM(
        folder, attention_backend="RINGFLASH", dtype="float32", skip_tokenizer_init=True, block_size=16,
        max_model_len=512, max_num_batched_tokens=160, max_num_seqs=4, kv_cache_memory_bytes=2**22,
        enforce_eager=not GPU, enable_prefix_caching=True, compilation_config={"custom_ops": ["none"]},
        gpu_memory_utilization=0.1,
    )  # fmt: skip
    sampling = vllm.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, detokenize=False)
    results = engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
    answers = [result.outputs[0] for result in results]
    logs = [[step[n].logprob for n, step in zip(a.token_ids, a.logprobs, strict=True)] for a in answers]
    return [a.token_ids for a in answers], logs, steps


def answers_of_a_real_model(backend):
    """The greedy tokens of two rounds of questions, and how many prompt tokens came from the cache."""
    import vllm

    engine = vllm.LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct", attention_backend=backend, dtype="float16", max_model_len=4096,
        max_num_batched_tokens=512, max_num_seqs=8, kv_cache_memory_bytes=2**30, gpu_memory_utilization=0.1,
        enable_prefix_caching=True,
    )  # fmt: skip
    assert engine.llm_engine.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    table = "".join(f"Locker {n} belongs to guest {n * 37 % 101}.\n" for n in range(150))
    rounds = [
        ["Why is the sky blue?", f"{table}Whose is locker 7?", "Count from one to twenty."],
        [f"{table}Whose is locker 140?", f"{table[:999]}\nWhat is this text about?", "Name three rivers."],
    ]
    sampling, results = vllm.SamplingParams(temperature=0, max_tokens=40), []
    for questions in rounds:
        results += engine.chat(
            [[{"role": "user", "content": x}] for x in questions], sampling, use_tqdm=False
        )
    return [list(x.outputs[0].token_ids) for x in results], sum(x.num_cached_tokens for x in results)


@pytest.mark.gpu
@pytest.mark.hub
def test_a_real_model_answers_as_under_the_default_back_end():
    with ThreadPoolExecutor() as threads:
        ours, default = threads.map(partial(in_a_process, answers_of_a_real_model), ["RINGFLASH", None])
    print(f"{sum(map(len, ours[0]))} tokens, after {ours[1]} from the cache")
    assert ours == default and ours[1] > 1000


@pytest.mark.parametrize("kind", MODELS)
def test_an_engine_generates_what_transformers_does(kind, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, initializer_range=0.15, **SIZES, **MODELS[kind])
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    text = torch.randint(3, 128, (330,)).tolist()
    prompts = [text[320:], text[:310], text[:70] + text[-5:]]  # The last shares pages with the second.
    tokens, logs, steps = in_a_process(serve, str(tmp_path), prompts)

    assert any(1 in step and max(step) >= 128 for step in steps), "no step mixed a prompt with decoding"
    for prompt, answer, found in zip(prompts, tokens, logs, strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        assert answer == expected.argmax(1).tolist()
        torch.testing.assert_close(torch.tensor(found), expected.amax(1), atol=1e-3, rtol=0)


def check_every_layout():
    stand_in_for_a_gpu()
    from vllm.plugins import load_general_plugins
    from vllm.v1.kv_cache_interface import KVCacheLayout

    from ringflash.integrations.vllm import register

    load_general_plugins()
    register()  # A second time.
    for layout in KVCacheLayout:
        for cache_dtype in ("auto", "fp8"):
            check_one_step(layout.stride_order, cache_dtype)
    return len(KVCacheLayout)


def check_one_step(order, cache_dtype):
    """Two decoding requests, a short extension, a prompt's chunk and one of padding, with sinks."""
    from vllm.config import VllmConfig
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    queries, lengths, sinks = [1, 1, 3, 130, 0], [40, 1, 19, 140, 0], torch.arange(4.0, device=DEVICE)
    _, keys, values = caches.sequences(lengths)
    keys, values = ([x.to(FP8).to(HALF) for x in rows] for rows in (keys, values))
    old = ([x[: len(x) - n] for x, n in zip(rows, queries, strict=True)] for rows in (keys, values))
    filled = caches.paged(caches.contiguous(*old, 144), 16)
    scales = [0.5, 0.25] if cache_dtype == "fp8" else [1.0, 1.0]
    content = torch.cat([x / scale for x, scale in zip(filled, scales, strict=False)], 3).transpose(1, 2)
    content = content.to(FP8).view(torch.uint8) if cache_dtype == "fp8" else content
    memory = torch.empty_permuted((2, *content.shape), order, dtype=content.dtype, device=DEVICE)
    pages = memory[1].copy_(content)

    places = [(row, slot) for row, n in enumerate(lengths) for slot in range(n - queries[row], n)]
    slots = torch.stack([filled.table[row, slot // 16].long() * 16 + slot % 16 for row, slot in places])
    k, v = (torch.stack([rows[row][slot] for row, slot in places]) for rows in (keys, values))
    offsets, q = integers([0, *queries]).cumsum(0).int(), reference.inputs(len(places))[0][0]
    common = CommonAttentionMetadata(
        offsets, offsets.cpu(), integers(lengths), 5, len(q), 130, 140, filled.table, slots
    )

    backend = AttentionBackendEnum["RINGFLASH"].get_class()
    batch = backend.get_builder_cls()(None, [], VllmConfig(), DEVICE).build(0, common)
    impl = backend.get_impl_cls()(4, 64, 0.125, 2, None, None, cache_dtype, sinks=sinks)
    key_scale, value_scale = map(partial(torch.tensor, device=DEVICE), scales)
    layer = SimpleNamespace(_k_scale=key_scale, _v_scale=value_scale)
    impl.do_kv_cache_update(layer, k, v, pages, slots)
    out = impl.forward(layer, q, k, v, pages, batch, torch.full_like(q, torch.nan))
    for x, found, k, v in zip(q.split(queries), out.split(queries), keys, values, strict=True):
        seen = caches.band(len(x), len(k), after=0)
        reference.assert_matches({"out": found[None]}, x[None], k[None], v[None], x[None], seen, sinks=sinks)


def test_a_mixed_step_matches_in_every_cache_layout():
    assert in_a_process(check_every_layout) == 6
