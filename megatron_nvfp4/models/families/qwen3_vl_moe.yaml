version: 1
extends: qwen3_moe
config_section: text_config
root: model.language_model
other_modules: [model.visual]
stacked_experts:
  - {fc1: mlp.experts.gate_up_proj, fc2: mlp.experts.down_proj, transposed: true}
  - {fc1: mlp.experts.gate_up_proj, fc2: mlp.experts.down_proj}
commands: []
