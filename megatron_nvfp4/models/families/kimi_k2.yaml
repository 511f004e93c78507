version: 1
extends: deepseek_v3
commands: []
