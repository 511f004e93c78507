version: 1
extends: qwen3_moe
sizes:
  has_qk_norm: false
  has_qkv_bias: get('qkv_bias', True)
  has_proj_bias: false
  shared_width: shared_expert_intermediate_size
blocks:
  shared_experts: {prefix: mlp.shared_expert}
  shared_expert_gate:
    when: is_moe and shared_width > 0
    prefix: mlp
    linears:
      shared_expert_gate: {shape: [1, hidden]}
training:
  settings: {moe_shared_expert_gate: true}
  refused:
    a gated shared expert with a shared_expert_intermediate_size of 0: shared_width == 0
