# The same on one node of 8 H100s (--set cluster.gpu=h100) with 1 TiB of host memory. The trainer and eight
# servers take turns on the GPUs. This config has been rendered and checked, but never run.
extends: qwen3-30b-a3b
engine:
  colocate: true
optimizer:
  offload: true
parallel:
  tensor: 2
  expert: 8
job:
  trainer_nodes: 1
  engine_nodes: 0
