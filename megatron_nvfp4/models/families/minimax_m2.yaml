version: 1
extends: mixtral
sizes:
  has_qk_norm: get('use_qk_norm', True)
  has_router_correction: true
blocks:
  qk_norm:
    tensors:  # over all heads together
      q_norm.weight: [query_width]
      k_norm.weight: [key_width]
  router_correction:
    prefix: block_sparse_moe
    buffers:
      gate.e_score_correction_bias: null
      e_score_correction_bias: [experts]
engine_keys:
  use_qk_norm: true
  use_routing_bias: true
  scoring_func: "'sigmoid'"
commands: [probe]
