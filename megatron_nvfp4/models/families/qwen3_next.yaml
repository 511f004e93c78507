version: 1
extends: qwen2_moe
mtp_layer_name: mtp.layers.{mtp_layer}
other_modules: [mtp]
sizes:
  mtp_layers: get('mtp_num_hidden_layers') or get('num_nextn_predict_layers', 0)
  has_qk_norm: true
  has_qkv_bias: get('attention_bias', False)
  has_proj_bias: get('attention_bias', False)
  is_attention: >-
    mtp or (layer_types[layer] == 'full_attention' if get('layer_types')
    else (layer + 1) % get('full_attention_interval', 4) == 0)
  attention_period: (by_layer('is_attention') + [1]).index(1) + 1
  linear_keys: linear_num_key_heads * linear_key_head_dim
  linear_values: linear_num_value_heads * linear_value_head_dim
blocks:
  attention:
    linears:
      q_proj: {shape: [2 * query_width, hidden]}  # with the output gate
  linear_attention:
    when: not is_attention
    prefix: linear_attn
    linears:
      in_proj_qkvz: {shape: [2 * linear_keys + 2 * linear_values, hidden], megatron: self_attention.in_proj}
      in_proj_ba: {shape: [2 * linear_num_value_heads, hidden], megatron: self_attention.in_proj}
      out_proj: {shape: [hidden, linear_values], megatron: self_attention.out_proj}
    tensors:
      conv1d.weight: [2 * linear_keys + linear_values, 1, linear_conv_kernel_dim]
      dt_bias: [linear_num_value_heads]
      A_log: [linear_num_value_heads]
      norm.weight: [linear_value_head_dim]
weights:
  final_norm: {zero_centered: true}
  attention_norm: {zero_centered: true}
  q_norm: {zero_centered: true}
  k_norm: {zero_centered: true}
  mlp_norm: {zero_centered: true}
  attention.qkv:
    pieces: [query_width, query_width, key_width, key_width]
    tensor_groups: [heads, 1, 1]
  self_attention.in_proj:
    pieces:
      [linear_keys, linear_keys, linear_values, linear_values, linear_num_value_heads, linear_num_value_heads]
    tensor_groups: [linear_num_key_heads, linear_num_key_heads]
  convolution:
    tensors: [conv1d.weight]
    megatron: [self_attention.conv1d.weight]
    pieces: [linear_keys, linear_keys, linear_values]
  step_bias: {tensors: [dt_bias], megatron: [self_attention.dt_bias]}
  decay: {tensors: [A_log], megatron: [self_attention.A_log]}
  gated_norm:
    tensors: [linear_attn.norm.weight]
    megatron: [self_attention.out_norm.weight]
    zero_centered: false
engine_keys:
  full_attention_interval: >-
    attention_period if by_layer('is_attention') ==
    (([0] * (attention_period - 1) + [1]) * layers)[:layers] else None
mtp_tensors:
  mtp.pre_fc_norm_embedding.weight: enorm.weight
  mtp.pre_fc_norm_hidden.weight: hnorm.weight
  mtp.fc.weight: eh_proj.weight
  mtp.norm.weight: final_layernorm.weight
training:
  settings:
    layernorm_zero_centered_gamma: true
    attention_output_gate: true
    experimental_attention_variant: "'gdn'"
    linear_attention_freq: by_layer('not is_attention')
    linear_conv_kernel_dim: linear_conv_kernel_dim
    linear_key_head_dim: linear_key_head_dim
    linear_value_head_dim: linear_value_head_dim
    linear_num_key_heads: linear_num_key_heads
    linear_num_value_heads: linear_num_value_heads
  refused:
    partial_rotary_factor: null
