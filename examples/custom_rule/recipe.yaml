description: nvfp4-rl, with the middle quarter of the layers in BF16 too.
extends: nvfp4-rl
rules:
  - {rule: middle, options: {share: 0.25}, precision: bf16}
