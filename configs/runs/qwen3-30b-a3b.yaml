# The published experiment's model, length and data, on nodes of 8 B200s: two train, two sample.
# Batch sizes, rate and layout are our choice. This config has been rendered and checked, but never run.
version: 1
recipe: nvfp4-rl
model: Qwen/Qwen3-30B-A3B
prompts: hf://datasets/zhuzilin/dapo-math-17k/dapo-math-17k.jsonl
steps: 1000
recompute: true
evaluation:
  prompts: hf://datasets/zhuzilin/aime-2024/aime-2024.jsonl
  every: 20
  samples_per_prompt: 8
rollout:
  prompts_per_step: 32
  samples_per_prompt: 8
  max_new_tokens: 8192
engine:
  kind: sglang
  start_timeout_seconds: 3600  # the first start downloads and exports the model
optimizer:
  lr: 1.0e-6
  warmup_steps: 10
  updates_per_step: 4  # the clip acts only from a step's second update on
  micro_batch_tokens: 10240  # the longest prompt with the longest response
  distributed: true
parallel:
  expert: 8
checkpoints:
  every: 20
job:
  trainer_nodes: 2
  engine_nodes: 2
  engine_gpus: 1
  config_json: ../models/qwen3-30b-a3b.json
