version: 1
extends: kimi_k2
config_section: text_config
root: language_model.model
other_modules: [vision_tower, mm_projector, model.vision_tower, model.mm_projector]
outside_layers:
  head: {prefix: language_model}
# transformers' own names, and those of its language model alone.
spellings:
  language_model.model.: model.language_model.
  model.language_model.: model.
  language_model.lm_head: lm_head
  .layers.: .blocks.  # it renames the decoder along with the tower as it saves
