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
commands: [probe]
