"""One pass over a text with DeepSpeed. The config's "ringflash" section sets the ring.

torchrun --nproc-per-node 8 train/with_deepspeed.py MODEL TEXT --config configs/deepspeed/zero3.json
"""

from itertools import count, islice

import torch
from common import arguments, report, samples
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from ringflash.integrations import hf
from ringflash.integrations.deepspeed import initialize, ring_from

parser = arguments(__doc__)
parser.add_argument("--config", required=True, help="a DeepSpeed JSON file")
args = parser.parse_args()

ring = ring_from(args.config)
dtype = torch.bfloat16 if ring.device.type == "cuda" else torch.float32
model = hf.enable(AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype), checkpointing=True).train()
auto = {"lr": args.lr, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
engine, *_ = initialize(model=model, config=args.config, ring=ring, auto=auto)

micro, accumulation = engine.train_micro_batch_size_per_gpu(), engine.gradient_accumulation_steps()
data = samples(args, least=micro * accumulation * ring.data_size)
batches = iter(DataLoader(data, micro, sampler=ring.sampler(data)))
for step in count(1):
    if len(micro_batches := list(islice(batches, accumulation))) < accumulation:
        break
    total = torch.zeros((), device=ring.device)
    for shard in ring.shard(micro_batches):  # Together, so that every target of the step weighs the same.
        loss = engine(**shard).loss
        engine.backward(loss)
        engine.step()
        total += loss.detach()
    report(step, total / accumulation)

engine.save_checkpoint(args.out)
torch.distributed.destroy_process_group()
