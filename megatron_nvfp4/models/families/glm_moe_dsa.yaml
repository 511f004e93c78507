version: 1
extends: deepseek_v32
sizes:
  # A layer may reuse an earlier layer's choice of tokens.
  index_period: max(get('index_topk_freq', 1), 1)
  has_indexer_by_period: max(layer - get('index_skip_topk_offset', 2) + 1, 0) % index_period == 0
  has_indexer: >-
    mtp or (indexer_types[layer] == 'full' if get('indexer_types')
    else index_topk_pattern[layer] in ('F', 'full') if get('index_topk_pattern')
    else has_indexer_by_period)
blocks:
  indexer: {when: has_indexer}
engine_keys:
  indexer_rope_interleave: true
training:
  settings:
    dsa_indexer_rope_interleaved: true
    dsa_indexer_topk_freq: index_period
    dsa_indexer_skip_topk_offset: get('index_skip_topk_offset', 2)
  may_begin_stage: has_indexer
  refused:
    indexers in other layers than index_topk_freq gives: >-
      by_layer('has_indexer') != by_layer('has_indexer_by_period')
