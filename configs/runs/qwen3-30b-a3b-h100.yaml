# The same on nodes of 8 H100s (--set cluster.gpu=h100). Trainer and engines both compute the recipe with
# this package's Triton kernels. This config has been rendered and checked, but never run.
extends: qwen3-30b-a3b
parallel:
  tensor: 2
  expert: 16
job:
  trainer_nodes: 4
