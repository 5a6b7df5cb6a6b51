# Llama 3 8B at 32,768 tokens.
# GPUs: 8 of 80 GB, on one node, as 4 rings of 2.
model: meta-llama/Meta-Llama-3-8B
rope_scaling: {rope_theta: 4e6}
data: data/long-documents
held_out: 0.001
eval_every: 100

tokens: 32768
batch: 32
steps: 1000
lr: 1e-5
warmup: 20
schedule: cosine
weight_decay: 0.1

ring_size: 2
deepspeed: configs/deepspeed/zero3.json
checkpointing: true
