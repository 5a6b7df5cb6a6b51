"""One pass over a text with Transformers' Trainer. The last sample is held out.

torchrun --nproc-per-node 8 train/with_trainer.py MODEL TEXT
"""

import torch
from common import arguments, samples
from transformers import AutoModelForCausalLM, TrainingArguments

import ringflash
from ringflash.integrations import hf

parser = arguments(__doc__)
parser.add_argument("--ring-size", type=int, help="the ranks that share a sample; by default all")
args = parser.parse_args()

ring = ringflash.Ring(size=args.ring_size)
on_gpu = ring.device.type == "cuda"
model = hf.enable(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), checkpointing=True)
settings = TrainingArguments(
    args.out,
    learning_rate=args.lr,
    num_train_epochs=1,
    per_device_train_batch_size=1,
    logging_steps=1,
    bf16=on_gpu,
    use_cpu=not on_gpu,
    ddp_backend="nccl" if on_gpu else "gloo",
)
*data, held_out = samples(args, least=ring.data_size + 1)
trainer = hf.RingTrainer(model, settings, train_dataset=data, eval_dataset=[held_out], ring=ring)
trainer.train()
trainer.log_metrics("eval", trainer.evaluate())
trainer.save_model()
torch.distributed.destroy_process_group()
