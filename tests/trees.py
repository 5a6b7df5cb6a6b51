"""Documents that share prefixes, in the shapes that prefix trees must handle."""

import random

import torch


def random_tree(seed, leaves=7, longest=12, vocabulary=67):
    """Each document continues a prefix of an earlier one."""
    draw = random.Random(seed)
    documents = [[draw.randrange(1, vocabulary) for _ in range(2 * longest)]]
    for _ in range(leaves - 1):
        parent = draw.choice(documents)
        rest = [draw.randrange(1, vocabulary) for _ in range(draw.randint(1, longest))]
        documents.append(parent[: draw.randint(len(parent) // 2, len(parent))] + rest)
    draw.shuffle(documents)
    return documents


def comb(teeth=8, gap=3):
    """One path, from which a short branch forks after every `gap` tokens."""
    spine = [1 + n * 7 % 50 for n in range((teeth + 1) * gap)]
    return [spine, *(spine[: n * gap] + [60, 61, 62][: 1 + n % 3] for n in range(1, teeth + 1))]


def nested():
    """Documents that are prefixes of others, two that are equal, and one that shares nothing."""
    text = [1 + n * 11 % 60 for n in range(30)]
    return [text[:9], text, text[:1], [63, 5, 5], text[:21], text, [*text[:21], 64], text[:10]]


SHAPES = {"random": random_tree(0), "bushy": random_tree(3, 12, 4), "comb": comb(), "nested": nested()}
SHAPES["fan"] = [[*range(1, 11), *[20 + n] * (1 + n % 2)] for n in range(16)]  # short answers to one prompt


def size_of(documents):
    """The tokens of the documents' tree."""
    return len({tuple(text[: n + 1]) for text in documents for n in range(len(text))})


def row_of(documents):
    return {
        "input_ids": torch.tensor([[token for document in documents for token in document]]),
        "position_ids": torch.cat([torch.arange(len(document)) for document in documents])[None],
    }
