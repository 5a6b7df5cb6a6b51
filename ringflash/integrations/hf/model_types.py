"""What the sweep over Transformers' model types, tests/integrations/hf/test_sweep.py, has found."""

# On a ring, their loss and gradients on text equal stock's.
EXACT = frozenset(
    """
    afmoe apertus apertus1p5_text arcee aria aria_text axk1 aya_vision bailing_hybrid bamba beam biogpt bitnet
    codegen cohere cohere2 cohere2_moe cohere2_vision cohere_compass cohere_compass_text cosmos3_edge
    cosmos3_omni ctrl cwm dbrx deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_vl deepseek_vl_hybrid diffllama
    dory dots1 ergo ernie4_5 ernie4_5_moe ernie4_5_vl_moe exaone exaone4 exaone4_5 exaone_moe falcon falcon_h1
    flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified
    gemma4_unified_text glm glm4 glm46v glm4_moe glm4_moe_lite glm4v glm4v_moe glm_ocr glmga gpt2 gpt_bigcode
    gpt_neox gpt_oss gptj granite granite_docling granite_swa granitemoe granitemoe_swa granitemoehybrid
    granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl hy_v3 hyperclovax
    hyperclovax_vision_v2 idefics2 idefics3 internlm3 internvl iquestcoder jais2 janus jetmoe kimi_k25
    kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl lighton_ocr llama llama4
    llama4_text llava llava_next llava_next_video llava_onevision llava_onevision1_5 longcat_flash mamba2
    mellum mimo_v2_flash minicpm3 minicpm5_moe minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m2
    ministral ministral3 mistral mistral3 mistral4 mixtral mllama modernbert-decoder molmo2
    molmo3 moss_transcribe_diarize muse_glimmer muse_spark nanochat nemotron nemotron_h nemotron_h_omni olmo
    olmo2 olmo3 olmo_hybrid olmoe opt ovis2 ovis2_5 paddleocr_vl param2moe persimmon phi phi3 phimoe
    qianfan_ocr qwen2 qwen2_5_omni_thinker qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe sarvam_mla
    sarvam_moe seed_oss shieldgemma2 smollm3 smolvlm solar_open stablelm starcoder2 step3p7 vaultgemma
    video_llama_3 video_llava vipllava youtu zamba2
    """.split()  # noqa: SIM905
)

# They are exact with images too, and with video if they take it.
WITH_IMAGES = frozenset(
    {
        "gemma3",
        "gemma4",
        "llava",
        "qwen2_5_vl",
        "qwen2_vl",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_vl",
        "qwen3_vl_moe",
    }
)

WITH_POSITION_TABLE = frozenset({"biogpt", "codegen", "ctrl", "gpt2", "gpt_bigcode", "gptj", "opt"})
WITH_POSITIONS_FROM_MASK = frozenset({"opt", "qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"})
# Their results change if all of a document's positions move by one amount.
WITH_ABSOLUTE_POSITIONS = WITH_POSITION_TABLE.union(
    {"beam", "ministral3", "mistral4"},  # They scale their queries by position.
    {"dory", "ergo", "hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl"},  # They scale channels after RoPE.
)

ALIBI = "it builds its ALiBi bias from a rank's own tokens, outside attention"

# Reasons to refuse a type that neither its config nor its modules show.
_REFUSED = {
    ALIBI: "bloom mpt",
    "it cuts the bytes into patches and hashes their n-grams, both within a rank's own tokens": "blt",
    "it adds a bias for each pair of tokens, which attention does not take": (
        "inkling2 inkling2_loop inkling2_loop_text inkling2_text inkling_mm_model inkling_text"
    ),
    "its mask leaves out the window that its cache applies, so stock has no one result to match": "moshi",
    "it builds a bias for each key from the values, outside attention": "doge",
    "its recurrent layers are of a kind that cannot be split over ranks": "rwkv xlstm",
    "it joins the images' features to the text outside its decoder": (
        "blip-2 git instructblip instructblipvideo kosmos-2 kosmos-2.5"
    ),
    "its text attends to the images by cross-attention, which is not sharded": "idefics",
    "it predicts a robot's actions, not tokens": "pi0 pi05",
    "it drafts tokens from another model's keys and values": "gemma4_assistant gemma4_unified_assistant",
}
REFUSED = {kind: reason for reason, kinds in _REFUSED.items() for kind in kinds.split()}
