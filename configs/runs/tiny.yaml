# The demo: needs no download and no GPU. A small MoE first imitates careless answers in BF16,
# then RL under the recipe teaches it to sort digits without the mistakes.
version: 1
recipe: nvfp4-rl
model: ../models/tiny.json
steps: 40
sorting:
  warmup_steps: 150
rollout:
  prompts_per_step: 16
  max_new_tokens: 6
optimizer:
  lr: 3.0e-4
  micro_batch_size: 64
