version: 1
extends: deepseek_v3
blocks:
  indexer:
    prefix: self_attn.indexer
    linears:
      wq_b:
        shape: [index_n_heads * index_head_dim, q_lora_rank]
        megatron: self_attention.core_attention.indexer.linear_wq_b
      wk:
        shape: [index_head_dim, hidden]
        megatron: self_attention.core_attention.indexer.linear_wk
      weights_proj:
        shape: [index_n_heads, hidden]
        megatron: self_attention.core_attention.indexer.linear_weights_proj
    tensors:
      k_norm.weight: [index_head_dim]
      k_norm.bias: [index_head_dim]
commands: []
