# SmolLM2, extended from 8,192 to 32,768 tokens: the model on which docs/sampled-backward.md is measured.
# GPUs: 1.
# `scripts/measure FOLDER sampled` fills src/ with torch's source code, runs this, and goes on to 131,072 tokens.
model: HuggingFaceTB/SmolLM2-135M-Instruct
rope_scaling: {rope_type: yarn, attention_factor: 1.0}
tokens: 32768
data: [src/_inductor, src/_dynamo, src/distributed, src/testing, src/fx, src/nn]
eval_data: [src/_functorch, src/onnx, src/optim, src/utils]
join: true
steps: 200
lr: 2e-4
schedule: cosine
engine: ddp
checkpointing: false
eval_sequences: 16
