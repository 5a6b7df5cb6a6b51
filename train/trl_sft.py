"""SFT with LoRA, on packed records that hold `messages`, `prompt` and `completion`, or `text`.

torchrun --nproc-per-node 8 train/trl_sft.py MODEL RECORDS.jsonl
"""

import torch
from common import trl_arguments, trl_settings
from datasets import Dataset
from peft import LoraConfig

import ringflash
from ringflash.integrations.trl import SFTConfig, SFTTrainer

args = trl_arguments(__doc__, lr=2e-4).parse_args()
ring = ringflash.Ring(size=args.ring_size)
trainer = SFTTrainer(
    args.model,
    args=SFTConfig(
        **trl_settings(args, ring), per_device_train_batch_size=1, packing=True, max_length=args.tokens
    ),
    train_dataset=Dataset.from_json(args.records),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    ring=ring,
)
trainer.train()
trainer.save_model()
torch.distributed.destroy_process_group()
