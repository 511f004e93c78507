# H100 SXM. The other GPUs extend this file, and say what differs.
# "aiconfigurator" is github.com/ai-dynamo/aiconfigurator, folder aic-core/src/aiconfigurator_core/systems.
# An H100 has no tensor cores for NVFP4 or MXFP8, so nvfp4_tflops and mxfp8_tflops are left out.
version: 1
assumptions:
  gpus_per_node: {value: 8, source: "aiconfigurator, h100_sxm.yaml"}
  memory_gib: {value: 80, source: "aiconfigurator, h100_sxm.yaml"}
  memory_gb_per_second: {value: 3350, source: "aiconfigurator, h100_sxm.yaml"}
  host_gb_per_second: {value: 64, source: "aiconfigurator, h100_sxm.yaml: PCIe, one way"}
  bf16_tflops: {value: 989, source: "aiconfigurator, h100_sxm.yaml"}
  matmul_efficiency:
    value: 0.55
    source: "Measured on an H100, a guess elsewhere: the BF16 expert block at 32,768 tokens (benchmarks/expert_block.py)"
  memory_efficiency: {value: 0.8, source: "aiconfigurator's empirical factor, the same for all its GPUs used here"}
  nvfp4_read_efficiency:
    value: 0.87
    source: "Measured on an H100, a guess elsewhere: speed-up at 64 tokens over the ratio of bytes (benchmarks/expert_block.py)"
  mxfp8_read_efficiency:
    value: 1.0
    source: "Measured on an H100, a guess elsewhere: speed-up at 64 tokens over the ratio of bytes (benchmarks/expert_block.py)"
  layer_microseconds:
    value: 50
    source: "A guess: twice what the BF16 expert block takes at one token beyond its reads (benchmarks/expert_block.py)"
  sampler_memory_share: {value: 0.85, source: "A guess; use your engine's setting"}
  trainer_efficiency:
    value: 0.12
    source: "A guess from Megatron-Bridge's performance summary, 25.11: Qwen3-30B-A3B pretrains at 121 TFLOP/s in FP8"
  nvfp4_training_overhead:
    value: 0.19
    source: "Measured on an H100, a guess elsewhere: the expert block at 32,768 tokens (benchmarks/expert_block.py)"
  mxfp8_training_overhead:
    value: 0.15
    source: "Measured on an H100, a guess elsewhere: the expert block at 32,768 tokens (benchmarks/expert_block.py)"
  backward_cost: {value: 2, source: "Arithmetic: two products for each one of the forward pass"}
  trainer_bytes_per_parameter:
    value: 18
    source: "Arithmetic: a BF16 weight, and a float32 gradient, master weight and two Adam moments"
  trainer_memory_share: {value: 0.75, source: "A guess: a quarter is left for activations"}
  sync_gb_per_second: {value: 25, source: "A guess: half of one 400 Gb/s link"}
  sync_fixed_seconds: {value: 0.5, source: "A guess: pausing, checking and resuming the engines"}
  delta_bf16_share:
    value: 0.022
    source: "A guess for one step at a learning rate of 1e-6, from synthetic steps (docs/sync-and-export.md)"
  delta_packed_share:
    value: 0.002
    source: "A guess for one step at a learning rate of 1e-6, from synthetic steps (docs/sync-and-export.md)"
  drift_exponent: {value: 2, source: "A guess: weights move in a straight line. A random walk gives 1"}
