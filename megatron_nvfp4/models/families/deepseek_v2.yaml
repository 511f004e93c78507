version: 1
extends: deepseek_v3
sizes:
  has_router_correction: false
training:
  settings:
    moe_router_score_function: "'softmax'"
    moe_router_pre_softmax: true
    moe_router_num_groups: n_group if get('topk_method') == 'group_limited_greedy' else None
    moe_router_group_topk: topk_group if get('topk_method') == 'group_limited_greedy' else None
  group_score_experts: 1
  normalizes_weights: false
  refused:
    a scoring_func other than sigmoid: null
    norm_topk_prob, which transformers ignores and engines obey: get('norm_topk_prob')
    mlp_bias: get('mlp_bias')
