# wandb sweep configs/sweep.yaml, then on each machine the `wandb agent` command that it prints.
method: bayes
run_cap: 12
metric: {name: eval_loss, goal: minimize}
command: [ringflash, train, configs/recipes/llama3-8b-32k.yaml, --steps=100, "${args}"]
parameters:
  lr: {distribution: log_uniform_values, min: 2.0e-6, max: 1.0e-4}
  warmup: {values: [5, 20]}
  weight-decay: {values: [0.0, 0.1]}
