# yaml-language-server: $schema=recipe.schema.json
version: 1
description: nvfp4-rl with 4-bit values and 8-bit keys in the KV cache.
extends: nvfp4-rl
precisions:
  mxfp8: {format: mxfp8}
rules:
  - {modules: kv_cache.keys, precision: mxfp8}
  - {modules: kv_cache.values, precision: nvfp4}
  - {layers: first 2, modules: kv_cache.values, precision: mxfp8}
