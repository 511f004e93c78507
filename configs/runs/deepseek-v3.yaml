# The same task for DeepSeek-V3, on nodes of 8 H100s (--set cluster.gpu=h100): 16 train, and 4 hold two
# servers of 16 GPUs each. This config has been rendered and checked, but never run.
extends: qwen3-30b-a3b
model: deepseek-ai/DeepSeek-V3
engine:
  start_timeout_seconds: 14400  # the first start downloads and exports 700 GB
optimizer:
  offload: true
parallel:
  tensor: 4
  expert: 32
  pipeline: 4
  last_stage_layers: 13
job:
  trainer_nodes: 16
  engine_nodes: 4
  engine_gpus: 16
  # Without the first flag, every GPU would hold the whole KV cache, which has one head. Without the second,
  # SGLang would set most of a GPU aside for its graphs.
  engine_args: --attn-dp-size 16 --max-running-requests 256
  config_json: ../models/deepseek-v3.json
