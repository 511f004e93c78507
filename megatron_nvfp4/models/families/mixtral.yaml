version: 1
extends: _decoder
sizes:
  expert_width: intermediate_size
  has_qkv_bias: false
  has_proj_bias: false
blocks:
  router: {prefix: block_sparse_moe}
  routed_experts:
    prefix: block_sparse_moe
    linears:
      experts.{expert}.gate_proj: null
      experts.{expert}.up_proj: null
      experts.{expert}.down_proj: null
      experts.{expert}.w1: {shape: [expert_width, hidden], module: routed_experts.fc1}
      experts.{expert}.w3: {shape: [expert_width, hidden], module: routed_experts.fc1}
      experts.{expert}.w2: {shape: [hidden, expert_width], module: routed_experts.fc2}
commands: [train, probe]
training:
  refused:
    a sliding_window: get('sliding_window', max_position_embeddings) < max_position_embeddings
