# Llama 3 8B at 1,048,576 tokens.
# GPUs: 16 of 80 GB, on two nodes with 512 GB of host memory each, as one ring.
model: meta-llama/Meta-Llama-3-8B
rope_scaling: {rope_theta: 5.12e8}
data: data/long-documents
held_out: 0.001
eval_every: 100

tokens: 1048576
batch: 4
steps: 250
lr: 1e-5
warmup: 20
schedule: cosine
weight_decay: 0.1

ring_size: 16
deepspeed: configs/deepspeed/zero3.json
checkpointing: true
tiled_mlp: true
offload: true
