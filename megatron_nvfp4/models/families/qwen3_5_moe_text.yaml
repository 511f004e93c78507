version: 1
extends: qwen3_next
sizes:
  is_moe: true
blocks:
  linear_attention:
    linears:
      in_proj_qkvz: null
      in_proj_ba: null
      in_proj_qkv:
        {shape: [2 * linear_keys + linear_values, hidden], fused: in_proj_qkvz, megatron: self_attention.in_proj}
      in_proj_z: {shape: [linear_values, hidden], fused: in_proj_qkvz, megatron: self_attention.in_proj}
      in_proj_b: {shape: [linear_num_value_heads, hidden], fused: in_proj_ba, megatron: self_attention.in_proj}
      in_proj_a: {shape: [linear_num_value_heads, hidden], fused: in_proj_ba, megatron: self_attention.in_proj}
# transformers saves a text model that it took from a multimodal one under that one's names.
spellings:
  model.: model.language_model.
weights:
  self_attention.in_proj: {tensor_groups: []}
training:
  settings:
    ffn_hidden_size: expert_width
    moe_router_pre_softmax: false
