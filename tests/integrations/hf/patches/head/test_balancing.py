"""The experts' balancing loss counts the whole batch, as in stock."""

import pytest
import torch

import ringflash
from ringflash.integrations import hf
from tests import ranks
from tests.integrations.hf.models import (
    assert_same,
    build,
    documents,
    gradients,
    mean_gradients,
    on_device,
    padded,
)

_EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager", "output_router_logits": True}
_STRONG = _EXPERTS | {"router_aux_loss_coef": 0.7}
MIXTURES = {
    "gpt_oss": _STRONG,
    "granitemoe": _STRONG | {"num_local_experts": 4, "logits_scaling": 3.0},
    "jetmoe": _EXPERTS | {"aux_loss_coef": 0.7, "num_local_experts": 4, "kv_channels": 8},
    "mixtral": _STRONG,
    "olmoe": _STRONG | {"num_experts": 4},
    "qwen3_moe": _STRONG | {"num_experts": 4, "moe_intermediate_size": 8},
}


def compare(family):
    ring, batch = ringflash.Ring(), on_device(padded(documents(19, 6)))
    stock = build(family, **MIXTURES[family])
    want = stock(**batch)
    want.loss.backward()
    for whole in (False, True):
        ours = hf.enable(build(family, **MIXTURES[family]), ring=ring if whole else None, allow_untested=True)
        got = ours(**batch if whole else ring.shard(batch))
        got.loss.backward()
        assert_same(mean_gradients(ours), gradients(stock))
    torch.testing.assert_close((got.loss, got.aux_loss), (want.loss, want.aux_loss))


@pytest.mark.parametrize("family", MIXTURES)
def test_shards_and_whole_batches_have_stocks_balancing_loss(family):
    ranks.run(2, compare, family)


def test_padding_does_not_count_without_a_ring_either():
    batch = on_device(padded(documents(19, 6)))
    ours, stock = hf.enable(build("mixtral", **_STRONG))(**batch), build("mixtral", **_STRONG)(**batch)
    torch.testing.assert_close((ours.loss, ours.aux_loss), (stock.loss, stock.aux_loss))


def test_a_balancing_loss_of_another_form_is_refused(monkeypatch):
    name = "transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func"
    monkeypatch.setattr(name, lambda routers, *_: routers[0].square().mean())
    with pytest.raises(ValueError, match="balances its experts with a loss of its own"):
        hf.enable(build("mixtral", **_STRONG))(**on_device(padded(documents(9))))
