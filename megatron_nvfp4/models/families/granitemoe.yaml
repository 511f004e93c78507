version: 1
extends: _decoder
sizes:
  expert_width: intermediate_size
blocks:
  router:
    prefix: block_sparse_moe
    linears:
      gate: null
      router.layer: {shape: [experts, hidden], fused: gate}
  routed_experts: {prefix: block_sparse_moe}
stacked_experts:
  - {fc1: block_sparse_moe.input_linear.weight, fc2: block_sparse_moe.output_linear.weight}
  - {fc1: block_sparse_moe.experts.gate_up_proj, fc2: block_sparse_moe.experts.down_proj}
plain_stacks: {fc1: block_sparse_moe.input_linear.weight, fc2: block_sparse_moe.output_linear.weight}
commands: [train, probe]
training:
  settings: {softmax_scale: attention_multiplier}
  embedding_multiplier: embedding_multiplier
  residual_multiplier: residual_multiplier
  logit_divisor: logits_scaling
