version: 1
extends: deepseek_v3
transformers_type: deepseek_v3
