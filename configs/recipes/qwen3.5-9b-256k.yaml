# Qwen3.5 9B, a hybrid, at its own context of 262,144 tokens. It trains on text, and its vision tower stays frozen.
# GPUs: 8 of 80 GB, on one node, as one ring.
model: Qwen/Qwen3.5-9B
data: data/long-documents
held_out: 0.001
eval_every: 100

tokens: 262144
batch: 4
steps: 500
lr: 1e-5
warmup: 20
schedule: cosine
weight_decay: 0.1

ring_size: 8
deepspeed: configs/deepspeed/zero3.json
checkpointing: true
tiled_mlp: true
