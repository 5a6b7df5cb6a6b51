"""The models in most demand, on 2, 3 and 4 ranks, against stock run on one document at a time."""

import copy

import pytest

import ringflash
from ringflash.integrations import hf
from tests import ranks
from tests.integrations.hf import catalog, media, models

KINDS = [
    *(
        "qwen3_5_text",
        "qwen3_5_moe_text",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_next",
        "kimi_linear",
        "olmo_hybrid",
    ),
    *("nemotron_h", "granitemoehybrid", "falcon_h1", "lfm2"),
    *("qwen3_moe", "deepseek_v3", "glm4_moe", "llama4_text", "gemma4", "qwen3_vl", "granite", "cohere2"),
]


def compare_with_stock(kind):
    ring, stock = ringflash.Ring(), catalog.build(kind)
    documents, found = media.documents(stock, media.MIXED), []
    batch = media.packed(stock, documents)
    for strategy in ("balanced", "contiguous"):
        model = hf.enable(copy.deepcopy(stock), ring=ring, strategy=strategy)
        loss = model(**batch).loss
        loss.backward()
        found.append({"loss": loss.detach().cpu(), **models.mean_gradients(model)})
    if ring.rank == 0:
        loss = media.stock_loss(stock, documents)
        loss.backward()
        for ours in found:
            models.assert_same(ours, {"loss": loss.detach().cpu(), **models.gradients(stock)})


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_packed_documents_get_stocks_loss_and_gradients(size, kind):
    if kind not in catalog.TYPES:
        pytest.skip(f"this version of Transformers has no {kind}")
    ranks.run(size, compare_with_stock, kind)
