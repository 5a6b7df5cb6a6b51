"""`sampled_backward` in `hf.enable` and in the trainers."""

import pytest
import torch
import transformers

from ringflash.integrations import hf
from tests.integrations.hf.models import build
from tests.kernels.sampling import peaked
from tests.reference import DEVICE, GPU

pytestmark = pytest.mark.usefixtures("however_small")
IDS = torch.randint(3, 60, (1, 768), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def peaked_model(family="llama"):
    rope = {"rope_type": "default", "rope_theta": 1e4}
    model = build(family, max_position_embeddings=768, attention_bias=True, rope_parameters=rope)
    return peaked.attending_nearby(model)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_every_layer_samples_the_loss_stays_and_a_second_call_turns_it_off(family):
    model = peaked_model(family)

    def step(**options):
        with peaked.kept_shares() as kept:
            loss = hf.enable(model, **options)(input_ids=IDS, labels=IDS).loss
            loss.backward()
        return loss, kept

    (loss, kept), (exact, none) = step(sampled_backward=0.5, checkpointing=True), step(checkpointing=True)
    assert loss == exact and len(kept) == len(hf.layers(model)) and min(kept) < 1 and not none


def test_generation_takes_no_notice_of_it():
    model = peaked_model().eval()
    generate = lambda: model.generate(IDS[:, :20], max_new_tokens=3, do_sample=False)  # noqa: E731
    hf.enable(model)
    expected = generate()
    hf.enable(model, sampled_backward=True)
    assert torch.equal(generate(), expected)


@pytest.mark.parametrize("is_enabled", [False, True])
def test_a_trainer_takes_the_option_and_keeps_the_models_others(is_enabled, tmp_path):
    model = hf.enable(peaked_model(), tiled_mlp=True) if is_enabled else peaked_model()
    args = transformers.TrainingArguments(
        tmp_path, max_steps=1, save_strategy="no", report_to=[], use_cpu=not GPU
    )
    data = [{"input_ids": IDS[0].cpu(), "labels": IDS[0].cpu()}]
    with peaked.kept_shares() as kept:
        hf.RingTrainer(model, args, train_dataset=data, sampled_backward=0.5).train()
    assert len(kept) == len(hf.layers(model)) and model.ringflash.options.tiled_mlp == is_enabled


def test_a_value_that_is_no_tolerance_is_refused_before_the_model_changes():
    model = build()
    with pytest.raises(ValueError, match="sampled_backward is 2"):
        hf.enable(model, sampled_backward=2)
    assert model.config._attn_implementation == "eager"
