# What release 0.1.0 promised: each module's names with their arguments, and each command's options.
commands:
  ablate: [--out, --recipe, --seeds, --model, --prompts, --set, --spike-factor, --json]
  audit: [--model, --trainer-env, --rollout-env, --trainer-args, --rollout-args, --te-config, --checkpoint, --recipe,
    --thorough, --json]
  doctor: [--recipe, --json]
  emit: [--model, --for, --engine-gpus, --pp, --plugin, --out, --overwrite, --json]
  export: [--recipe, --device]
  job: [--cluster, --lines]
  launch: [--cluster, --recipe, --set, --out, --resume, --wait, --dry-run]
  plan: [--model, --tp, --ep, --etp, --pp, --json]
  probe: [--model, --recipe, --text, --windows, --window-tokens, --layers, --exact, --plot, --suggest, --budget,
    --overwrite, --json]
  recipes: [--schema, --json]
  run: [--recipe, --backend, --hf-layers, --allow-split-scales, --change-recipe]
  simulate: [--recipe, --model, --gpu, --nodes, --set, --times-from, --mismatch-from, --plot, --overwrite, --top,
    --assumptions, --json]
  train: [--recipe, --model, --prompts, --out, --set, --resume, --change-recipe]
modules:
  megatron_nvfp4:
    InputError: null
    RunError: null
    apply_recipe: [model, recipe, backend, allow_split_scales, hf_layers, quiet]
    load_recipe: [recipe]
    register_rule: [name, function]
  megatron_nvfp4.cli:
    main: [arguments]
  megatron_nvfp4.hosts:
    add_recipe_arguments: [parser]
    miles_init: [args]
    pre_wrap_hook: [recipe, options]
    register_nemo_rl_worker: []
  megatron_nvfp4.launch:
    plan_job: [config, cluster, recipe, overrides, out, resume]
    slurm_executor: [job]
    submit: [job, executor]
  megatron_nvfp4.models:
    describe_model: [model]
    plan_model: [recipe, model]
    read_model_config: [model]
  megatron_nvfp4.numerics:
    MXFP8: []
    NVFP4: [scaling, block, four_over_six, fast_error, e4m3_max]
    QuantizedTensor: [codes, scales, amax, format]
    quantize: [x, fmt]
    swizzle_scales: [scales]
  megatron_nvfp4.plugin:
    apply_recipe: [model, recipe, backend, allow_split_scales, hf_layers, quiet]
    fixed_weights: [model]
  megatron_nvfp4.recipe:
    BF16: null
    FourOverSix: [error, e4m3_max, fast_error]
    ModelLayout: [layers, mtp_layers]
    Precision: [name, format, activations, weight_block, weight_four_over_six, activation_four_over_six, backward]
    PrecisionPlan: [recipe, layout, _deciding_rules]
    Recipe: [name, description, precisions, rules]
    RecipeWarning: null
    Site: [layer, module, mtp]
    load_recipe: [recipe]
    register_rule: [name, function]
    resolve: [recipe, layout]
  megatron_nvfp4.rl:
    register_reward: [name]
  megatron_nvfp4.sync:
    ExportWarning: null
    SGLangEngine: [url, transport, folder, check, probe_tolerance, sender, timeout, start_timeout]
    SyncResult: [version, bytes_sent, transfers, checks, probe_gap, paused_seconds]
    VLLMEngine: [url, check, probe_tolerance, sender, timeout, start_timeout]
    WeightSync: [model, plan, engines, hf_config, version, bucket_bytes, staging_bytes, timeout]
    export_checkpoint: [model, out, recipe, device, shard_bytes, track]
