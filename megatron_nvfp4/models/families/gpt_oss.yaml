version: 1
extends: _decoder
sizes:
  expert_width: intermediate_size
  has_qkv_bias: get('attention_bias', True)
  has_proj_bias: get('attention_bias', True)
blocks:
  attention:
    tensors:
      sinks: [heads]
  router:
    linears:
      gate: null
      router: {shape: [experts, hidden], bias: true}
  routed_experts:
    linears:
      experts.{expert}.gate_proj: {bias: true}
      experts.{expert}.up_proj: {bias: true}
      experts.{expert}.down_proj: {bias: true}
stacked_experts:
  - {fc1: mlp.experts.gate_up_proj, fc2: mlp.experts.down_proj, transposed: true, interleaved: true}
weights:
  router: {tensors: [router.weight]}
  router_bias: {megatron: [mlp.router.bias]}
  sinks: {tensors: [sinks], megatron: [self_attention.core_attention.softmax_offset]}
