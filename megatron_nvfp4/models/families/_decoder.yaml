# What most families share: grouped-query attention, then a gated MLP or gated experts.
version: 1
root: model
layer_name: "{root}.layers.{layer}"
mtp_layer_name: "{root}.layers.{layer}"
sizes:
  layers: num_hidden_layers
  mtp_layers: 0
  experts: get('num_local_experts') or num_experts
  hidden: hidden_size
  heads: num_attention_heads
  head_size: get('head_dim') or hidden_size // num_attention_heads
  query_width: heads * head_size
  key_width: get('num_key_value_heads', heads) * head_size
  has_qkv_bias: get('attention_bias', False)
  has_proj_bias: get('attention_bias', False)
  has_mlp_bias: false
  has_qk_norm: false
  has_router_correction: false
  expert_input: hidden
  expert_width: moe_intermediate_size
  shared_width: 0
  is_attention: true
  is_moe: true
  is_dense: not is_moe
outside_layers:
  trunk:
    prefix: "{root}"
    tensors:
      embed_tokens.weight: [vocab_size, hidden]
      norm.weight: [hidden]
  head:
    when: not get('tie_word_embeddings', False)
    linears:
      lm_head: {shape: [vocab_size, hidden]}
blocks:
  norms:
    tensors:
      input_layernorm.weight: [hidden]
      post_attention_layernorm.weight: [hidden]
  attention:
    when: is_attention
    prefix: self_attn
    linears:
      q_proj: {shape: [query_width, hidden], module: attention.qkv, bias: has_qkv_bias, fused: qkv_proj}
      k_proj: {shape: [key_width, hidden], module: attention.qkv, bias: has_qkv_bias, fused: qkv_proj}
      v_proj: {shape: [key_width, hidden], module: attention.qkv, bias: has_qkv_bias, fused: qkv_proj}
      o_proj: {shape: [hidden, query_width], module: attention.proj, bias: has_proj_bias}
  qk_norm:
    when: is_attention and has_qk_norm
    prefix: self_attn
    tensors:
      q_norm.weight: [head_size]
      k_norm.weight: [head_size]
  dense_mlp:
    when: is_dense
    prefix: mlp
    linears:
      gate_proj: {shape: [intermediate_size, hidden], module: dense_mlp.fc1, fused: gate_up_proj}
      up_proj: {shape: [intermediate_size, hidden], module: dense_mlp.fc1, bias: has_mlp_bias, fused: gate_up_proj}
      down_proj: {shape: [hidden, intermediate_size], module: dense_mlp.fc2, bias: has_mlp_bias}
  router:
    when: is_moe
    prefix: mlp
    linears:
      gate: {shape: [experts, hidden]}
  router_correction:
    when: is_moe and has_router_correction
    prefix: mlp
    buffers:
      gate.e_score_correction_bias: [experts]
  routed_experts:
    when: is_moe
    prefix: mlp
    linears:
      experts.{expert}.gate_proj: {shape: [expert_width, expert_input], module: routed_experts.fc1}
      experts.{expert}.up_proj: {shape: [expert_width, expert_input], module: routed_experts.fc1}
      experts.{expert}.down_proj: {shape: [expert_input, expert_width], module: routed_experts.fc2}
  shared_experts:
    when: is_moe and shared_width > 0
    prefix: mlp.shared_experts
    linears:
      gate_proj: {shape: [shared_width, hidden], module: shared_experts.fc1, fused: gate_up_proj}
      up_proj: {shape: [shared_width, hidden], module: shared_experts.fc1, bias: has_mlp_bias, fused: gate_up_proj}
      down_proj: {shape: [hidden, shared_width], module: shared_experts.fc2, bias: has_mlp_bias}
stacked_experts:
  - {fc1: mlp.experts.gate_up_proj, fc2: mlp.experts.down_proj}
# transformers keeps some modules under newer names, and can save those.
spellings:
  .router.layer: .router
  .block_sparse_moe.: .mlp.
  backbone.: model.
types:
  e_score_correction_bias: float32
  A_log: float32
# Megatron's parameters. A linear with a `megatron` path needs an entry only if its rows are interleaved.
# TransformerEngine fuses a norm into the next linear, which gives the norm a second path.
weights:
  embedding: {tensors: [embed_tokens.weight], megatron: [embedding.word_embeddings.weight]}
  final_norm:
    tensors: [norm.weight]
    megatron: [decoder.final_layernorm.weight, decoder.final_norm.weight]
    zero_centered: false
  head: {tensors: [lm_head.weight], megatron: [output_layer.weight]}
  attention_norm:
    tensors: [input_layernorm.weight]
    megatron:
      - input_layernorm.weight
      - self_attention.linear_qkv.layer_norm_weight
      - self_attention.linear_qkv_down_proj.layer_norm_weight
      - self_attention.in_proj.layer_norm_weight
    zero_centered: false
  attention.qkv: {megatron_groups: "get('num_key_value_heads', num_attention_heads)"}
  q_norm: {tensors: [q_norm.weight], megatron: [self_attention.q_layernorm.weight], zero_centered: false}
  k_norm: {tensors: [k_norm.weight], megatron: [self_attention.k_layernorm.weight], zero_centered: false}
  mlp_norm:
    tensors: [post_attention_layernorm.weight]
    megatron: [pre_mlp_layernorm.weight, mlp.linear_fc1.layer_norm_weight]
    zero_centered: false
  router: {tensors: [gate.weight], megatron: [mlp.router.weight]}
  router_correction: {tensors: [e_score_correction_bias], megatron: [mlp.router.expert_bias]}
  shared_gate: {tensors: [shared_expert_gate.weight], megatron: [mlp.shared_experts.gate_weight]}
# How `train` builds the model. These formulas see the config as transformers completes it.
training:
  settings:
    num_layers: layers
    hidden_size: hidden
    ffn_hidden_size: intermediate_size
    num_attention_heads: heads
    num_query_groups: get('num_key_value_heads', heads)
    kv_channels: head_size
    layernorm_epsilon: rms_norm_eps
    init_method_std: initializer_range
    qk_layernorm: has_qk_norm
    add_qkv_bias: has_qkv_bias
    num_moe_experts: experts
    moe_ffn_hidden_size: expert_width
    moe_router_topk: num_experts_per_tok
    moe_layer_freq: 1 if min(by_layer('is_moe')) else by_layer('is_moe')
    moe_shared_expert_intermediate_size: shared_width or None
  refused:
    attention_bias: has_proj_bias
    use_sliding_window: get('use_sliding_window')
    a RoPE scaling that changes with the length: rope_parameters.get('rope_type') in ('dynamic', 'longrope')
    partial_rotary_factor: rope_parameters.get('partial_rotary_factor', 1) != 1
