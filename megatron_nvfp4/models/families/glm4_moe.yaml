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
commands: [probe]
