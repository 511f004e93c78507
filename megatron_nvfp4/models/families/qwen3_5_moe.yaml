version: 1
extends: qwen3_5_moe_text
config_section: text_config
transformers_type: qwen3_5_moe_text
root: model.language_model
other_modules: [mtp, model.visual]
spellings:
  model.: null
  model.language_model.: model.
