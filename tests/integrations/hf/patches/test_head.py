import pytest
import torch

import ringflash
from ringflash.integrations import hf
from tests import ranks
from tests.integrations.hf.models import build, documents, packed, padded, stock_logits

TEXTS = documents(30, 1, 17)


def sharded(batch):
    return hf.log_probs(hf.enable(build("gemma2")), batch, ringflash.Ring()).detach().cpu()


def by_document():
    model = build("gemma2")
    tables = [stock_logits(model, text)[:-1].log_softmax(-1).detach().cpu() for text in TEXTS]
    return [
        torch.cat([torch.zeros(1), x.gather(1, text[1:, None])[:, 0]])
        for x, text in zip(tables, TEXTS, strict=True)
    ]


@pytest.mark.parametrize("side", ["left", "right"])
def test_every_rank_gets_each_tokens_log_probability_in_its_place(side):
    expected = torch.nn.utils.rnn.pad_sequence(by_document(), batch_first=True, padding_side=side)
    for got in ranks.run(2, sharded, padded(TEXTS, side)):
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def test_a_documents_first_token_and_an_ignored_label_give_zero():
    batch, expected = packed(TEXTS), torch.cat(by_document())[None]
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][0, :12], expected[0, :12] = -100, 0
    for got in (sharded(batch), ranks.run(2, sharded, batch)[1]):
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def test_it_needs_an_enabled_model():
    with pytest.raises(ValueError, match=r"Call hf.enable\(model\) first"):
        hf.log_probs(build(), packed(TEXTS), ringflash.Ring())
