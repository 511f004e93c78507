# yaml-language-server: $schema=recipe.schema.json
version: 1
description: nvfp4-rl with a 4-bit KV cache, which has 8 bits in the first two layers.
extends: nvfp4-rl
precisions:
  mxfp8: {format: mxfp8}
rules:
  - {modules: kv_cache, precision: nvfp4}
  - {layers: first 2, modules: kv_cache, precision: mxfp8}
