# A pretrained 1.3B MoE on a CPU, within 20 GB. Layers 18 and 19 are quantized; 20 to 23 are the BF16 tail.
version: 1
recipe: nvfp4-rl
model: ibm-granite/granite-3.1-1b-a400m-instruct
prompts: ../prompts/arithmetic.jsonl
steps: 2
rollout:
  prompts_per_step: 4
  samples_per_prompt: 4
  max_new_tokens: 32
optimizer:
  trainable_layers: last 6
  lr: 1.0e-5
