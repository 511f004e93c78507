# The demo with steps so small that a CPU can train many seeds for 300 of them, and with more to unlearn.
extends: tiny
model_overrides:
  num_attention_heads: 2  # of 32 columns, which a quantized KV cache does not pad
  num_key_value_heads: 1
  num_experts: 3
  moe_intermediate_size: 64
steps: 300
sorting:
  digits: 3
  warmup_noise: 0.4
rollout:
  prompts_per_step: 4
  samples_per_prompt: 4
  max_new_tokens: 4
optimizer:
  lr: 4.0e-5
  max_idle_steps: 0
checkpoints:
  save: false
tracking:
  tensorboard: false
