"""DPO, on records that hold `prompt`, `chosen` and `rejected`. The model as it starts is the reference.

torchrun --nproc-per-node 8 train/trl_dpo.py MODEL RECORDS.jsonl
"""

import torch
from common import trl_arguments, trl_settings
from datasets import Dataset

import ringflash
from ringflash.integrations.trl import DPOConfig, DPOTrainer

args = trl_arguments(__doc__, lr=1e-6).parse_args()
ring = ringflash.Ring(size=args.ring_size)
trainer = DPOTrainer(
    args.model,
    args=DPOConfig(**trl_settings(args, ring), per_device_train_batch_size=1, max_length=args.tokens),
    train_dataset=Dataset.from_json(args.records),
    ring=ring,
)
trainer.train()
trainer.save_model()
torch.distributed.destroy_process_group()
