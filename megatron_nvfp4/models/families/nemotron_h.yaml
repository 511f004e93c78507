version: 1
extends: _decoder
root: backbone
mtp_layer_name: mtp.layers.{mtp_layer}
other_modules: [mtp]
sizes:
  # Each layer is one mixer: Mamba (M), attention (*), experts (E) or a dense MLP (-).
  pattern: get('layers_block_type') or hybrid_override_pattern
  mtp_pattern: get('mtp_layers_block_type') or get('mtp_hybrid_override_pattern', '*E')
  mixer: mtp_pattern[layer - layers] if mtp else pattern[layer]
  layers: len(pattern)
  mtp_layers: len(mtp_pattern) if get('num_nextn_predict_layers') else 0
  is_attention: mixer in ('*', 'attention', 'full_attention')
  is_moe: mixer in ('E', 'moe')
  is_dense: mixer in ('-', 'mlp')
  experts: get('n_routed_experts', 0)
  expert_input: get('moe_latent_size', hidden)
  shared_width: moe_shared_expert_intermediate_size
  has_mlp_bias: get('mlp_bias', False)
  has_router_correction: true
  mamba_width: mamba_num_heads * mamba_head_dim
  convolution_width: mamba_width + 2 * n_groups * ssm_state_size
outside_layers:
  trunk:
    tensors:
      embed_tokens.weight: null
      norm.weight: null
      embeddings.weight: [vocab_size, hidden]
      norm_f.weight: [hidden]
blocks:
  norms:
    tensors:
      input_layernorm.weight: null
      post_attention_layernorm.weight: null
      norm.weight: [hidden]
  attention: {prefix: mixer}
  router: {prefix: mixer}
  router_correction: {prefix: mixer}
  dense_mlp:
    prefix: mixer
    linears: {gate_proj: null, up_proj: {fused: null}}
  shared_experts:
    prefix: mixer.shared_experts
    linears: {gate_proj: null, up_proj: {fused: null}}
  routed_experts:
    prefix: mixer
    linears:
      experts.{expert}.gate_proj: null
  latent_projections:
    when: is_moe and get('moe_latent_size')
    prefix: mixer
    linears:
      fc1_latent_proj: {shape: [moe_latent_size, hidden], bias: has_mlp_bias, megatron: mlp.fc1_latent_proj}
      fc2_latent_proj: {shape: [hidden, moe_latent_size], bias: has_mlp_bias, megatron: mlp.fc2_latent_proj}
  mamba:
    when: not (is_attention or is_moe or is_dense)
    prefix: mixer
    linears:
      in_proj:
        shape: [mamba_width + convolution_width + mamba_num_heads, hidden]
        bias: get('use_bias')
        megatron: mixer.in_proj
      out_proj: {shape: [hidden, mamba_width], bias: get('use_bias'), megatron: mixer.out_proj}
    tensors:
      conv1d.weight: [convolution_width, 1, conv_kernel]
      dt_bias: [mamba_num_heads]
      A_log: [mamba_num_heads]
      D: [mamba_num_heads]
      norm.weight: [mamba_width]
  mamba_convolution_bias:
    when: not (is_attention or is_moe or is_dense) and get('use_conv_bias', True)
    prefix: mixer
    tensors:
      conv1d.bias: [convolution_width]
stacked_experts:
  - {fc1: mixer.experts.up_proj, fc2: mixer.experts.down_proj}
types:
  D: float32
weights:
  embedding: {tensors: [embeddings.weight]}
  final_norm: {tensors: [norm_f.weight]}
  layer_norm:
    tensors: [norm.weight]
    megatron:
      - norm.weight
      - input_layernorm.weight
      - pre_mlp_layernorm.weight
      - mixer.in_proj.layer_norm_weight
      - self_attention.linear_qkv.layer_norm_weight
      - mlp.linear_fc1.layer_norm_weight
    zero_centered: false
  mixer.in_proj:
    pieces: [mamba_width, mamba_width, n_groups * ssm_state_size, n_groups * ssm_state_size, mamba_num_heads]
  convolution:
    tensors: [conv1d.weight]
    megatron: [mixer.conv1d_weight, mixer.conv1d.weight]
    pieces: [mamba_width, n_groups * ssm_state_size, n_groups * ssm_state_size]
  convolution_bias: {tensors: [conv1d.bias], megatron: [mixer.conv1d_bias, mixer.conv1d.bias]}
  step_bias: {tensors: [dt_bias], megatron: [mixer.dt_bias]}
  decay: {tensors: [A_log], megatron: [mixer.A_log]}
  skip: {tensors: [D], megatron: [mixer.D]}
  gated_norm: {tensors: [mixer.norm.weight], megatron: [mixer.norm.weight]}
mtp_tensors:
  "{mtp}.enorm.weight": enorm.weight
  "{mtp}.hnorm.weight": hnorm.weight
  "{mtp}.eh_proj.weight": eh_proj.weight
  "{last_mtp}.final_layernorm.weight": final_layernorm.weight
