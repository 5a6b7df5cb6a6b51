# Llama 3 8B at 131,072 tokens.
# GPUs: 8 of 80 GB, on one node, as one ring.
model: meta-llama/Meta-Llama-3-8B
rope_scaling: {rope_theta: 3.2e7}
data: data/long-documents
held_out: 0.001
eval_every: 100

tokens: 131072
batch: 8
steps: 1000
lr: 1e-5
warmup: 20
schedule: cosine
weight_decay: 0.1

ring_size: 8
deepspeed: configs/deepspeed/zero3.json
checkpointing: true
