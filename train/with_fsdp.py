"""One pass over a text with FSDP2.

torchrun --nproc-per-node 8 train/with_fsdp.py MODEL TEXT
"""

import torch
from common import arguments, report, samples
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import ringflash
from ringflash.integrations import hf

parser = arguments(__doc__)
parser.add_argument("--ring-size", type=int, help="the ranks that share a sample; by default all")
args = parser.parse_args()

ring = ringflash.Ring(size=args.ring_size)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
hf.enable(model, checkpointing=True).train()

mesh = init_device_mesh(ring.device.type, (torch.distributed.get_world_size(),))  # All ranks, not one ring.
dtype = torch.bfloat16 if ring.device.type == "cuda" else torch.float32
for module in (*hf.layers(model), model):
    fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32))
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.0)

data = samples(args, least=ring.data_size)
for step, batch in enumerate(DataLoader(data, sampler=ring.sampler(data)), 1):
    loss = model(**ring.shard(batch)).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    report(step, loss)

weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
if torch.distributed.get_rank() == 0:
    model.save_pretrained(args.out, state_dict=weights)
torch.distributed.destroy_process_group()
