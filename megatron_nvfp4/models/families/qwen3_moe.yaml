version: 1
extends: _decoder
sizes:
  has_qk_norm: true
  is_moe: >-
    experts > 0 and layer not in get('mlp_only_layers', [])
    and (layer + 1) % get('decoder_sparse_step', 1) == 0
commands: [train, probe]
training:
  settings:
    # Renormalising the chosen probabilities is a softmax over the chosen logits.
    moe_router_pre_softmax: not get('norm_topk_prob', True)
