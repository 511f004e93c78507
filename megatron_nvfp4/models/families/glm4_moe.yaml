version: 1
extends: _decoder
sizes:
  mtp_layers: get('num_nextn_predict_layers', 0)
  experts: n_routed_experts
  shared_width: get('n_shared_experts', 0) * moe_intermediate_size
  has_qk_norm: get('use_qk_norm', False)
  has_proj_bias: false
  has_router_correction: true
  is_moe: >-
    mtp or (mlp_layer_types[layer] == 'sparse' if get('mlp_layer_types')
    else layer >= first_k_dense_replace and layer % get('moe_layer_freq', 1) == 0)
types:
  gate.weight: bfloat16  # transformers widens it as it loads, and saves it so
mtp_tensors:
  "{mtp}.enorm.weight": enorm.weight
  "{mtp}.hnorm.weight": hnorm.weight
  "{mtp}.eh_proj.weight": eh_proj.weight
  "{mtp}.shared_head.norm.weight": final_layernorm.weight
  "{mtp}.embed_tokens.weight": embedding.word_embeddings.weight
  "{mtp}.shared_head.head.weight": output_layer.weight
commands: [train, probe]
training:
  settings:
    moe_router_dtype: "'fp32'"
    moe_router_score_function: "'sigmoid'"
    moe_router_enable_expert_bias: has_router_correction
    moe_router_bias_update_rate: "0.0"  # balancing would move the policy behind the objective's back
    moe_router_topk_scaling_factor: routed_scaling_factor
    moe_router_num_groups: n_group if get('n_group', 1) > 1 else None
    moe_router_group_topk: topk_group if get('n_group', 1) > 1 else None
  normalizes_weights: get('norm_topk_prob')
  refused:
    partial_rotary_factor: null
    a scoring_func other than sigmoid: get('scoring_func', 'sigmoid') != 'sigmoid'
    groups of experts that cannot fill a token's choice: >-
      get('n_group', 1) > 1 and (experts % n_group or topk_group > n_group
      or experts // n_group * topk_group < num_experts_per_tok)
