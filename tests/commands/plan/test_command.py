"""`ringflash plan`."""

import re
import shlex
from collections import Counter
from pathlib import Path

import pytest
import transformers

from ringflash.base.model_shape import AttentionShape
from ringflash.commands.main import main
from ringflash.commands.options import parse
from ringflash.commands.plan.choices import choices_for
from ringflash.commands.plan.model import read_model
from ringflash.commands.plan.options import Options
from ringflash.commands.train.options import Options as TrainOptions
from ringflash.ring.plan import buffers

LLAMA_3_8B = read_model(Options())
ROOT = Path(__file__).parents[3]


def test_plan_recommends_a_ring_that_fits_and_draws_it(tmp_path, capsys):
    main(["plan", "--tokens", "524288", "--gpus", "16", "--plot", str(tmp_path / "plan.svg")])
    output = capsys.readouterr().out
    assert "Projected, not measured" in output and re.search(r"\d +no *\n", output)
    assert "Recommended: --ring-size 16 " in output
    drawing = (tmp_path / "plan.svg").read_text()
    assert all(x in drawing for x in ("weights", "optimizer", "activations", "buffers", "the card: 79 GiB"))


def test_a_projection_is_the_compute_on_quick_links_and_the_transfers_on_slow_ones():
    def seconds(speed):
        rates = {"forward_tflops": 500, "backward_tflops": 500, "node_speed": speed}
        [choice] = choices_for(Options(ring_size=8, head_parallel=1, **rates), LLAMA_3_8B)
        return choice.attention_seconds

    assert seconds(1e9) == pytest.approx(32 * 3.5 * 4 * 128 * 32 * 2**35 / 8 / 500e12, rel=0.001)
    assert seconds(1e-3) == pytest.approx(32 * 4 * 7 * 32768 * 4096 / 1e6, rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--gpus 6 --ring-size 4", "No such ring"), ("--tokens 99999999999", "at most 16,777,216")],
)
def test_a_bad_option_is_named(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(["plan", *arguments.split()])
    assert message in capsys.readouterr().err


def model_of(config, folder):
    config.save_pretrained(folder)
    return read_model(Options(model=str(folder), tokens=4096))


def projected(model, **options):
    [choice] = choices_for(Options(ring_size=8, head_parallel=1, **options), model)
    return choice


def test_the_default_model_is_what_llama_3s_config_gives(tmp_path):
    config = transformers.LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8)
    assert model_of(config, tmp_path) == LLAMA_3_8B and LLAMA_3_8B.weights == 8_030_261_248


def test_a_hybrid_pays_for_attention_in_its_attention_layers_alone(tmp_path, capsys):
    model = model_of(transformers.Qwen3_5Config(), tmp_path)
    assert model.attention == {AttentionShape(16, 4, 256, 256): 8} and len(model.recurrences) == 24
    assert model.frozen_weights > 0
    ours, llamas = projected(model), projected(LLAMA_3_8B)
    assert ours.attention_seconds == pytest.approx(llamas.attention_seconds / 4)
    longer = projected(model, tokens=2 * 262_144)
    assert longer.seconds - longer.attention_seconds == pytest.approx(
        2 * (ours.seconds - ours.attention_seconds)
    )
    assert projected(model, recurrent_tflops=1).seconds > ours.seconds
    main(["plan", "--model", str(tmp_path)])
    assert "8 have attention and 24 a recurrence" in capsys.readouterr().out


def test_experts_take_time_when_active_and_memory_always(tmp_path):
    few, many = (model_of(transformers.MixtralConfig(num_local_experts=n), tmp_path) for n in (8, 16))
    assert (few.weights, few.active_weights) == pytest.approx((46.7e9, 12.75e9), rel=0.001)
    assert projected(many).seconds == pytest.approx(projected(few).seconds, rel=0.001)
    more_bytes = projected(many).memory.most - projected(few).memory.most
    assert more_bytes > 16 * (many.weights - few.weights) / 8 > 0


@pytest.mark.parametrize("mask", [{}, {"window": 4096}, {"chunk": 8192}])
def test_each_layer_is_projected_with_its_own_mask_and_head_sizes(mask):
    shapes = [AttentionShape(16, 16, 192, 128), AttentionShape(8, 2, 64, 64, **mask)]
    rates = {"forward_tflops": 1, "backward_tflops": 1, "node_speed": 1e9}
    seconds = projected(LLAMA_3_8B._replace(attention=Counter(shapes)), **rates).attention_seconds
    flops = sum(2 * x.pairs(262_144) * x.heads * (4 * x.dim + 3 * x.value_dim) for x in shapes)
    assert seconds == pytest.approx(flops / 8 / 1e12, rel=0.001)


def test_the_command_for_several_nodes_asks_slurm_for_their_gpus(capsys):
    main(["plan", "--gpus", "8", "--gpus-per-node", "4", "--ring-size", "1", "--tokens", "2048"])
    command = capsys.readouterr().out.splitlines()[-1]
    assert command.startswith("srun --nodes 2 --ntasks 8 --ntasks-per-node 4 --gpus-per-node 4 ringflash ")


def test_plan_prints_a_train_command_that_train_takes(tmp_path, capsys):
    folder = tmp_path / "my model's $(folder)"
    transformers.LlamaConfig(num_hidden_layers=2).save_pretrained(folder)
    flags = "--gpus 4 --ring-size 2 --tokens 2048 --batch 6 --offload"
    main(["plan", "--model", str(folder), *flags.split()])
    output = capsys.readouterr().out
    words = shlex.split(output.splitlines()[-1])
    given = TrainOptions(**parse(TrainOptions, words[2:], "train"))
    assert words[:2] == ["ringflash", "train"] and "of host memory" in output
    assert (given.model, given.ranks, given.ring_size, given.tokens, given.batch) == (
        str(folder),
        4,
        2,
        2048,
        6,
    )
    assert given.engine == "fsdp" and given.checkpointing and given.tiled_mlp and given.offload


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.GPT2Config(), "only 1,024 positions"),
        (transformers.FalconConfig(alibi=True, max_position_embeddings=4096), "cannot be computed exactly"),
    ],
)
def test_plan_refuses_the_models_that_train_refuses(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        model_of(config, tmp_path)


def test_a_ring_that_spans_nodes_has_few_channels_also_within_a_node():
    def choice(gpus_per_node, **options):
        return projected(
            LLAMA_3_8B, node_speed=1e-3, network_speed=1e9, gpus_per_node=gpus_per_node, **options
        )

    one_node, two_nodes = choice(8), choice(4)
    assert two_nodes.attention_seconds == pytest.approx(
        8 * choice(4, network_channels=32).attention_seconds, rel=0.01
    )
    assert (
        one_node.memory.nccl == (32 + 7 * 32) * 12 * 2**20
        and two_nodes.memory.nccl == (32 + 3 * 4) * 12 * 2**20
    )


def test_packed_documents_are_given_the_whole_cap_for_their_buffers():
    def buffer_bytes(**options):
        [choice] = choices_for(
            Options(tokens=1 << 20, gpus=64, ring_size=64, head_parallel=1, **options), LLAMA_3_8B
        )
        return choice.memory.ring_buffers

    assert buffer_bytes() == 16384 * buffers.bytes_per_row(2048, 2)
    assert buffer_bytes(median=64, samples=1) == pytest.approx(buffers.MOST_BYTES, rel=0.001)


def test_offloading_moves_what_checkpointing_keeps_to_the_host():
    kept, offloaded = (projected(LLAMA_3_8B, batch=2, offload=offload).memory for offload in (False, True))
    each_layer = 32768 * (2 * 4096 + 2 * 4096 + 4 * 32)
    assert float((kept.tensors - offloaded.tensors)[0]) == pytest.approx(30 * each_layer, rel=0.05)
    assert 32 * each_layer <= (offloaded.pinned - kept.pinned)[0] <= 1.1 * 32 * each_layer


def test_a_sampled_backward_pass_keeps_a_byte_for_each_tile_of_each_layer(capsys):
    def pinned(**options):
        return float(projected(LLAMA_3_8B, tokens=2**17, offload=True, **options).memory.pinned.sum())

    tiles = 32 * 32 * (2**17 // 64) * (2**17 // 128)
    assert pinned(sampled_backward=True) - pinned() == pytest.approx(tiles * 17 / 16, rel=0.1)
    assert "--sampled-backward 0.01" in output_of(capsys, "--tokens", "32768", "--sampled-backward", "0.01")


def test_a_model_without_attention_sends_no_keys():
    choice = projected(LLAMA_3_8B._replace(attention=Counter()))
    assert choice.attention_seconds == 0 and not choice.first.sent_bytes.any() and choice.imbalance == 1


def output_of(capsys, *arguments):
    main(["plan", *map(str, arguments)])
    return capsys.readouterr().out


def test_a_job_that_would_fill_the_card_leaves_too_little_headroom():
    gib = projected(LLAMA_3_8B).memory.most / 2**30
    assert [projected(LLAMA_3_8B, gpu_memory=gib / share).fits for share in (0.89, 0.91)] == [True, False]


@pytest.mark.parametrize(
    ("engine", "weights", "optimizer"), [("fsdp", 4 / 8, 12 / 8), ("deepspeed", 2, 20 / 8), ("ddp", 2, 16)]
)
def test_memory_is_split_into_parts_that_depend_on_the_engine(engine, weights, optimizer):
    memory, gib = projected(LLAMA_3_8B, engine=engine, tokens=4096).memory, LLAMA_3_8B.weights / 2**30
    assert memory.parts()[:2] == pytest.approx([weights * gib, optimizer * gib], rel=0.01)
    assert sum(memory.parts()) == pytest.approx(memory.most / 2**30)


def test_lora_has_the_optimizer_of_its_adapters_alone_and_a_quarter_less_dense_work():
    adapted = read_model(Options(lora_rank=16))
    assert adapted.adapter_weights == 41_943_040  # as PEFT prints it for this model
    lora, full = projected(adapted), projected(LLAMA_3_8B)
    assert lora.memory.parts()[1] <= 12 * adapted.adapter_weights / 8 / 2**30
    dense = [x.seconds - x.attention_seconds for x in (lora, full)]
    assert dense[0] / dense[1] == pytest.approx(0.75, rel=0.01)


def test_on_slow_links_a_step_takes_as_long_as_the_engines_transfers():
    assert projected(LLAMA_3_8B, gpu="24GB", tokens=2048).seconds == pytest.approx(
        8 * LLAMA_3_8B.weights * 7 / 8 / 20e9
    )


@pytest.mark.parametrize(("gpu", "source"), [("H200", "measured"), ("A100", "assumed")])
def test_each_rate_is_called_measured_assumed_or_given(capsys, gpu, source):
    output = output_of(capsys, "--gpu", gpu, "--ring-size", 8, "--backward-tflops", 123)
    sources = dict(re.findall(r"--(\S+) .*/s +(\w+)", output))
    assert sources == {
        "forward-tflops": source,
        "backward-tflops": "given",
        "dense-tflops": "assumed",
        "node-speed": "assumed",
    }


def test_only_remedies_that_fit_are_offered(capsys):
    job = ["--gpu", "24GB", "--gpus", 1, "--tokens", 32768, "--engine", "ddp"]
    output = output_of(capsys, *job)
    offered = re.findall(r"(--.*--head-parallel 1) ", output.partition("None fits")[2])
    assert [flags.split()[0] for flags in offered] == [
        "--gpus",
        "--lora-rank",
    ] and "ringflash train" not in output
    assert all("Recommended" in output_of(capsys, *job, *flags.split()) for flags in offered)


def test_a_recipe_is_planned_as_its_run_and_flags_win_over_it(tmp_path, capsys):
    transformers.LlamaConfig(num_hidden_layers=8).save_pretrained(tmp_path / "model")
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        f"model: {tmp_path}/model\nmodel_config: {{num_hidden_layers: 2}}\ndata: books\nlr: 1e-4\n"
        "tokens: 2048\nranks: 4\nring_size: 2\nlora_rank: 8\noffload: true\n"
        f"deepspeed: {ROOT}/configs/deepspeed/zero3.json\n"
    )
    output = output_of(capsys, recipe, "--batch", 6, "--no-offload")
    assert all(x in output for x in ("2,048 tokens on 4 x H100, under ZeRO 3", "LoRA trains", "Of 2 layers"))
    words = shlex.split(output.splitlines()[-1])
    run = TrainOptions(**parse(TrainOptions, words[2:], "train", takes_recipe=True))
    assert (run.data, run.batch, run.ring_size, run.lora_rank, run.tiled_mlp) == (("books",), 6, 2, 8, True)
    assert not run.offload


def test_a_model_and_a_deepspeed_file_replace_the_recipes_before_those_are_read(tmp_path, capsys):
    transformers.LlamaConfig(num_hidden_layers=2, max_position_embeddings=512).save_pretrained(tmp_path)
    (tmp_path / "recipe.yaml").write_text(f"model: {tmp_path}/gone\ndeepspeed: gone.json\nranks: 1")
    flags = ["--model", tmp_path, "--deepspeed", ROOT / "configs/deepspeed/zero3.json"]
    assert "512 tokens on 1 x H100, under ZeRO 3" in output_of(capsys, tmp_path / "recipe.yaml", *flags)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dtype: float32", "plan cannot count"),
        ("deepspeed: ds.json", "sets zero_optimization.offload_optimizer"),
    ],
)
def test_what_plan_cannot_count_is_refused(tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    Path("ds.json").write_text('{"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}')
    Path("recipe.yaml").write_text(line)
    with pytest.raises(SystemExit):
        main(["plan", "recipe.yaml"])
    assert message in capsys.readouterr().err
