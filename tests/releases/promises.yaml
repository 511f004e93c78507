# What the manuals of past releases show: each command's options, and each module's names. Only add to it.
commands:
  ablate: [--out, --recipe, --seeds, --model, --prompts, --set, --spike-factor, --json]
  audit: [--model, --trainer-env, --rollout-env, --trainer-args, --rollout-args, --te-config, --checkpoint,
    --recipe, --thorough, --json]
  doctor: [--recipe, --backend, --engine, --for, --plugin, --engine-python, --json]
  emit: [--model, --for, --engine-gpus, --pp, --plugin, --bitwise, --no-bitwise, --out, --overwrite, --json]
  export: [--recipe, --config, --device]
  job: [--cluster, --lines]
  launch: [--cluster, --recipe, --set, --out, --resume, --wait, --dry-run, --ignore-memory]
  plan: [--model, --tp, --ep, --etp, --pp, --cp, --gpus, --tokens, --recompute, --no-recompute, --json]
  probe: [--model, --recipe, --text, --windows, --window-tokens, --layers, --exact, --plot, --suggest, --budget,
    --overwrite, --json]
  recipes: [--schema, --json]
  run: [--recipe, --backend, --hf-layers, --allow-split-scales, --change-recipe, --bitwise]
  simulate: [--recipe, --model, --gpu, --nodes, --set, --times-from, --mismatch-from, --plot, --overwrite, --top,
    --assumptions, --json]
  train: [--recipe, --model, --prompts, --out, --set, --resume, --change-recipe]
  tune: []
modules:
  megatron_nvfp4: [InputError, RunError, apply_recipe, load_recipe, register_rule]
  megatron_nvfp4.cli: [main]
  megatron_nvfp4.hosts: [add_recipe_arguments, miles_init, pre_wrap_hook, register_nemo_rl_worker]
  megatron_nvfp4.launch: [add_to_experiment, plan_job, slurm_executor, submit]
  megatron_nvfp4.models: [describe_model, plan_model, read_model_config]
  megatron_nvfp4.numerics: [MXFP8, NVFP4, QuantizedTensor, quantize, swizzle_scales, token_logprobs]
  megatron_nvfp4.plugin: [apply_recipe, fixed_weights, megatron_on_cpu]
  megatron_nvfp4.recipe: [BF16, FourOverSix, ModelLayout, Precision, PrecisionPlan, Recipe, RecipeWarning, Site,
    load_recipe, register_rule, resolve]
  megatron_nvfp4.rl: [find_reward, register_reward]
  megatron_nvfp4.sync: [ExportWarning, SGLangEngine, SyncResult, VLLMEngine, WeightSync, export_checkpoint]
