"""Each benchmark runs, checks what it times, and reports. No time is held to a limit."""

import json
import statistics
from unittest.mock import patch

import pytest
import torch

import ringflash
from ringflash.commands import main as command_line
from ringflash.commands.bench import baselines, decode, kernels, models
from ringflash.commands.bench.cases import Case
from ringflash.commands.data.tokenizer import Tokenizer
from ringflash.integrations.hf import split
from ringflash.ring.batch.prefixes import Thresholds, find_prefixes
from tests import ranks
from tests.integrations.hf.models import build, config_of
from tests.reference import DEVICE, GPU

SMALL = "heads=4:2,dim=64" + ("" if GPU else ",float32")


def figures(tmp_path, *arguments, size=None):
    """The command's figures, by (case, entrant, metric)."""
    arguments = ["bench", *arguments, "--json", str(tmp_path / "figures.json")]
    ranks.run(size, run_in_a_rank, arguments) if size else command_line.main(arguments)
    record = json.loads((tmp_path / "figures.json").read_text())
    assert record["format_version"] == 1 and record["environment"]["torch"] == torch.__version__
    return {(row["case"], row["entrant"], row["metric"]): row["value"] for row in record["figures"]}


def run_in_a_rank(arguments):
    command_line._run(arguments)


def entrants(found):
    return {entrant for _, entrant, _ in found}


def test_a_case_counts_unmasked_pairs():
    assert Case.parse("2x4,heads=3:1,dim=8:16,window=2").flops == {
        "forward": 2 * 42 * 24,
        "backward": 2 * 42 * 56,
    }


def test_a_seed_chooses_the_documents():
    plain, zero, one = (Case.parse(f"32K,documents{seed}").options(DEVICE) for seed in ("", "=0", "=1"))
    assert plain["documents"].tolist() == zero["documents"].tolist() != one["documents"].tolist()


def test_a_median_sets_the_documents_lengths():
    assert 350 < statistics.median(Case.parse("1M,median=400").mask.documents[0]) < 450


def test_kernels_reports_to_json_a_plot_and_wandb(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = [f"300,{SMALL}", f"300,documents,alibi,softcap,{SMALL},eager"]
    outputs = ["--plot", "plots/a.png", "--wandb-project", "speed"]
    found = figures(
        tmp_path, "kernels", "--cases", *cases, "--seconds", "0.001", "--peers", "flash", "unfused", *outputs
    )
    assert entrants(found) == {"ringflash", "FlashAttention 2", "unfused"}
    assert (cases[1], "FlashAttention 2", kernels.BOTH) not in found and (
        cases[1],
        "unfused",
        kernels.BOTH,
    ) in found
    assert (tmp_path / "plots/a.png").read_bytes().startswith(b"\x89PNG")
    [run] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"ringflash/forward TFLOP/s" in run.read_bytes()


@pytest.mark.parametrize("wrong", ["out", "dk"])
def test_a_wrong_result_is_not_timed(wrong):
    case = Case.parse(f"100,{SMALL}")
    right = kernels.ours(case, DEVICE)["ringflash"]

    def attend(q, k, v):
        return 1.1 * right(q, k, v) if wrong == "out" else right(q, k + 0.1 * (k - k.detach()), v)

    with pytest.raises(FloatingPointError, match=f"{wrong} is off by"):
        list(kernels.figures(case, {"ringflash": attend}, DEVICE, 1, 0.001))


def test_ring_times_real_ranks_and_one_rank_of_many(tmp_path):
    case = ["ring", "--cases", f"600,documents,{SMALL}", "--rounds", "1"]
    found = figures(tmp_path, *case, "--link-speed", "1", size=2)
    assert entrants(found) == {"ring", "compute alone", "all-gather", "transfers alone"}
    found = figures(tmp_path, *case, "--one-of", "4", "--head-parallel", "2", "--seconds", "0.01", size=1)
    assert entrants(found) == {"busiest of 4", "one device"}


def test_one_rank_of_many_is_timed_in_whole_layers_too(tmp_path):
    one_rank = ["ring", "--one-of", "4", "--layers", "2", "--rounds", "1", "--seconds", "0.01", "--cases"]
    found = figures(tmp_path, *one_rank, f"600,documents,{SMALL}", size=1)
    assert {who for _, who, metric in found if "one layer" in metric} == {"busiest of 4", "one device"}
    with pytest.raises(ValueError, match="--layers cannot run 600,window=9"):
        figures(tmp_path, *one_rank, "600,window=9", size=1)


@pytest.mark.gpu
def test_one_rank_of_many_is_timed_in_a_graph_too(tmp_path):
    one_rank = ["ring", "--one-of", "4", "--graphs", "--rounds", "1", "--seconds", "0.01", "--cases"]
    found = figures(tmp_path, *one_rank, f"600,documents,{SMALL}", size=1)
    assert {who for _, who, metric in found if "graph" in metric} == {"busiest of 4", "one device"}


def test_decode_times_every_kind_of_cache(tmp_path):
    found = figures(
        tmp_path, "decode", "--shapes", "2x65536x4x2x64" if GPU else "2x256x4x2x64", "--seconds", "0.001"
    )
    assert entrants(found) >= {"ringflash", "paged", "unfused", "copy"}


@pytest.mark.large
def test_decode_times_all_of_its_default_shapes(tmp_path):
    found = figures(tmp_path, "decode", "--seconds", "0.001")
    assert {case for case, _, _ in found} == {str(decode.Shape.parse(text)) for text in decode.SHAPES}


def test_the_memory_efficient_peer_is_kept_from_keys_past_its_offsets():
    q, k = (torch.empty(1, *shape, 128, device="meta") for shape in [(1, 32), (2**19 + 1, 1)])
    with pytest.raises(RuntimeError, match="32-bit offsets"):
        baselines.sdpa(baselines.SDPA_KERNELS["efficient"], 0.0, False, q, k, k)


def test_whole_models_are_timed_beside_stock(tmp_path):
    config_of(head_dim=64, initializer_range=0.02).save_pretrained(tmp_path)
    model = ["--model", str(tmp_path)]
    found = figures(tmp_path, "train", *model, "--tokens", "128", "--medians", "0", "20", "--peers", "flash")
    assert entrants(found) == {"ringflash", "stock, flash"}
    assert {case for case, _, _ in found} == {"128 tokens", "128 tokens, documents of 20"}
    cache = "dynamic" if GPU else "static"  # With a static one on a GPU, stock compiles for a minute.
    found = figures(tmp_path, "generate", *model, "--cases", "2x40", "--new-tokens", "4", "--cache", cache)
    assert entrants(found) == {"ringflash", "stock, eager", "stock, sdpa"}


def test_a_model_without_sdpa_is_timed_without_the_stock_peers(tmp_path, capsys):
    config_of("gpt_oss", head_dim=64, initializer_range=0.02).save_pretrained(tmp_path)
    options = ["--tokens", "32", "--steps", "1", "--peers", "flash"]
    assert entrants(figures(tmp_path, "train", "--model", str(tmp_path), *options)) == {"ringflash"}
    assert "Left out flash" in capsys.readouterr().err


def test_a_step_with_adapters_shows_where_its_time_goes(tmp_path, monkeypatch):
    config_of(head_dim=64, initializer_range=0.02).save_pretrained(tmp_path)
    trained, step = set(), models.step

    def watched(model, *others):
        trained.update(
            (name.split(".")[-3], x.dtype) for name, x in model.named_parameters() if x.requires_grad
        )
        return step(model, *others)

    monkeypatch.setattr(models, "step", watched)
    options = ["--tokens", "64", "--vocabulary", "50", "--lora-rank", "8", "--steps", "1", "--peers", "flash"]
    found = figures(tmp_path, "train", "--model", str(tmp_path), *options, "--breakdown")
    assert trained == {("lora_A", torch.float32), ("lora_B", torch.float32)}
    for entrant in "ringflash", "stock, flash":
        kinds = "matmuls", "attention", "the optimizer", "the rest"
        assert sum(found["64 tokens", entrant, f"% of the time in {x}"] for x in kinds) == pytest.approx(100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "billions"),
    [
        *[("8b", 8.0), ("qwen3-4b", 4.0), ("qwen3-30b-a3b", 30.5), ("qwen3.5-9b", 9.0)],
        *[("qwen3.5-35b-a3b", 34.7), ("gpt-oss-20b", 20.9), ("gemma3-4b", 3.9), ("moonlight-16b-a3b", 16.0)],
    ],
)
def test_a_built_in_shape_has_its_models_number_of_weights(monkeypatch, name, billions):
    monkeypatch.setattr(models, "default_device", lambda: torch.device("meta"))
    assert round(models.random_model({}, name, None, "eager").num_parameters() / 1e9, 1) == billions


def varlen_on_cpu(q, k, v, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    outs, sizes = [], [x.diff().tolist() for x in (cu_seqlens_q, cu_seqlens_k, cu_seqlens_k)]
    for parts in zip(*map(torch.split, (q, k, v), sizes), strict=True):
        outs.append(ringflash.attention(*(x[None] for x in parts), causal=True, scale=softmax_scale)[0])
    return torch.cat(outs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "peers", "tree"),
    [
        (["dpo", "--peers", "flash"], set(), 100 + 2 * 8),
        (
            ["grpo", "--turns", "3", "--peers", "flash", "packing", "unshared"],
            {"TRL's packing", "ringflash"},
            100 + (2 + 4 + 8) * 8,
        ),
    ],
)
def test_trainers_compute_a_tree_and_are_timed_beside_stock(tmp_path, monkeypatch, arguments, peers, tree):
    config_of(head_dim=64, initializer_range=0.05).save_pretrained(tmp_path)
    stored = []

    def find(packed, _):
        shared = find_prefixes(packed, Thresholds())
        stored.append(len(shared.stored))
        return shared

    monkeypatch.setattr(split, "find_prefixes", find)
    if not GPU:
        monkeypatch.setattr("ringflash.commands.bench.tree_packing._varlen", varlen_on_cpu)
    sizes = ["--prompt", "100", "--answer", "8", "--steps", "2"]
    found = entrants(figures(tmp_path, *arguments, "--model", str(tmp_path), *sizes))
    assert {name.partition(",")[0] for name in found} == {"ringflash", "stock TRL", *peers}
    assert len(found) == 2 + len(peers) and len(stored) >= 3 and set(stored) == {tree}


def time_the_interfaces(arguments):
    """The tokens of each call of attention."""
    with patch.object(ringflash, "attention", wraps=ringflash.attention) as attention:
        run_in_a_rank(arguments)
    return [call.args[0].shape[:2].numel() for call in attention.call_args_list]


@pytest.mark.slow
def test_every_interface_is_timed_on_the_same_tokens(tmp_path):
    config_of(head_dim=64, num_hidden_layers=1).save_pretrained(tmp_path)
    options = [
        "--model",
        str(tmp_path),
        "--tokens",
        "64",
        "--document",
        "16",
        "--lora-rank",
        "2",
        "--steps",
        "1",
    ]
    options += ["--interfaces", "sft", "ddp", "--json", str(tmp_path / "figures.json")]
    [tokens] = ranks.run(1, time_the_interfaces, ["bench", "interfaces", *options])
    found = {row["entrant"] for row in json.loads((tmp_path / "figures.json").read_text())["figures"]}
    assert found == {"own loop", "TRL's SFT", "train, ddp"} and set(tokens) == {64} and len(tokens) >= 10


def test_a_plans_wait_is_timed_with_and_without_a_step_to_make_it_in(tmp_path):
    sizes = ["--tokens", "4096", "--ring-size", "8", "--medians", "300", "--steps", "2", "--seconds", "0.01"]
    found = entrants(figures(tmp_path, "plan", *sizes, "--leaves", "20"))
    assert found == {"made ahead", "made in the step", "in all", "finding", "partitioning", "planning"}


def test_accuracy_is_the_same_from_a_model_and_from_its_saved_tensors(tmp_path):
    build(device="cpu", vocab_size=256, head_dim=64).save_pretrained(tmp_path)
    Tokenizer("bytes", 256).save(tmp_path, 256)
    saved = str(tmp_path / "qkv.safetensors")
    found = figures(tmp_path, "accuracy", "--model", str(tmp_path), "--tokens", "90", "--save", saved)
    assert figures(tmp_path, "accuracy", "--tensors", saved) == pytest.approx(found, rel=0.01)
    assert 0.05 < found["layer 1", "bfloat16", "out, % in L2"] < 0.5


@pytest.mark.slow
def test_monitoring_is_timed_beside_none(tmp_path):
    config_of(head_dim=64).save_pretrained(tmp_path)
    found = figures(tmp_path, "monitor", "--model", str(tmp_path), "--tokens", "64", "--rounds", "1")
    assert entrants(found) == {"monitored", "unmonitored"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench kernels --cases 4K,casual", "unknown key 'casual'"),
        ("bench kernels --cases 4K,heads=4", "Write heads=32:8"),
        ("bench kernels --cases many", "must start with TOKENS"),
        ("bench kernels --plot a.txt", "must end in .png"),
        ("bench ring --cases 4K,fp8", "cannot compare fp8"),
        ("tune --sizes 48", "--sizes takes any of"),
    ],
)
def test_a_bad_option_is_named(capsys, arguments, message):
    with pytest.raises(SystemExit):
        command_line.main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.skipif(GPU, reason="on a GPU it needs fla, whose first call tunes for minutes")
def test_recurrence_counts_what_a_rank_sends(tmp_path):
    cases = [f"{tokens},heads=2:1,dim=8,float32" for tokens in (64, 256)]
    found = figures(tmp_path, "recurrence", "--cases", *cases, "--ring-size", "2", "--seconds", "0.001")
    assert entrants(found) == {"stitched", "unsplit"}
    short, long = (found[case, "stitched", "most MiB that a rank sends"] for case in cases)
    assert short == long > 0


@pytest.mark.slow
def test_a_ranks_memory_follows_its_share_of_a_whole_batch(tmp_path):
    config_of(hidden_size=64, intermediate_size=512, num_hidden_layers=8).save_pretrained(tmp_path)
    found = figures(tmp_path, "memory", "--model", str(tmp_path), "--tokens", "1024", size=4)
    ring, whole, share = found.values()
    assert ring < 0.4 * whole and ring < 1.3 * share
