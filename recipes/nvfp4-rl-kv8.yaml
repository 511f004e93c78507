# yaml-language-server: $schema=recipe.schema.json
version: 1
description: nvfp4-rl with an 8-bit KV cache.
extends: nvfp4-rl
precisions:
  mxfp8: {format: mxfp8}
rules:
  - {modules: kv_cache, precision: mxfp8}
