"""GRPO, on records that hold a `prompt` and an `answer`. A completion is rewarded if it contains the answer.

torchrun --nproc-per-node 8 train/trl_grpo.py MODEL RECORDS.jsonl
"""

import torch
from common import trl_arguments, trl_settings
from datasets import Dataset

import ringflash
from ringflash.integrations.trl import GRPOConfig, GRPOTrainer


def correct(completions: list, answer: list, **_: object) -> list[float]:
    texts = [x if isinstance(x, str) else x[-1]["content"] for x in completions]
    return [float(str(wanted) in text) for wanted, text in zip(answer, texts, strict=True)]


args = trl_arguments(__doc__, lr=1e-6, tokens=1024, of="completion").parse_args()
ring = ringflash.Ring(size=args.ring_size)
config = GRPOConfig(
    **trl_settings(args, ring),
    num_generations=8,
    per_device_train_batch_size=8,  # A prompt's answers are in one micro-batch, so it is computed once.
    max_completion_length=args.tokens,
)
trainer = GRPOTrainer(args.model, correct, config, Dataset.from_json(args.records), ring=ring)
trainer.train()
trainer.save_model()
torch.distributed.destroy_process_group()
