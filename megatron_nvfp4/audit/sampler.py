"""What SGLang or vLLM would compute."""

from megatron_nvfp4.audit import engine_flags
from megatron_nvfp4.audit.checkpoint.config import Checkpoint
from megatron_nvfp4.audit.engine_flags import COMMON_FLAGS, ENGINES, SGLANG_FLAGS, VLLM_FLAGS
from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.audit.side import (
    Formats,
    Setting,
    Settings,
    Side,
    audited_linears,
    side_of_plan,
    weight_settings,
)
from megatron_nvfp4.audit.unread import report_unread
from megatron_nvfp4.audit.variables import Variables
from megatron_nvfp4.errors import InputError, suggest
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import Precision, Recipe
from megatron_nvfp4.targets import flashinfer, sglang
from megatron_nvfp4.targets.engine import PLUGIN
from megatron_nvfp4.targets.exclusions import Exclusions
from megatron_nvfp4.targets.limits import STATE_TYPE, TEXT_ONLY, Engine
from megatron_nvfp4.targets.settings import ENGINE_VARIABLE, RECIPE_VARIABLE, ROLLOUT_VARIABLE, is_switched_on

# Methods that say nothing themselves, and leave the formats to the checkpoint.
_AS_STORED = (None, "modelopt", "modelopt_mixed", PLUGIN)
_FORMATS = {
    **dict.fromkeys(("modelopt_fp4", "nvfp4_online", "nvfp4_per_token"), "nvfp4"),
    "modelopt_mxfp8": "mxfp8",
    "fp8_per_block": "blockwise",
    "unquant": "bf16",
}


class Sampler:
    def __init__(self, launch: Launch, shapes: ModelShapes, report: Report) -> None:
        launch = engine_flags.in_full(launch)
        self.launch, self.shapes, self.report = launch, shapes, report
        self.env = launch.env or {}
        self.variables = Variables(self.env, report)
        self.variables.report_misspellings()
        command = engine_flags.engine_in_command(launch)
        self.flags_known = command is not None or launch.has(*SGLANG_FLAGS, *VLLM_FLAGS, *COMMON_FLAGS)
        self.engine = self._engine(command)
        self.method = launch.choice("--quantization")
        named = self.env.get(RECIPE_VARIABLE)
        if named and self.method in (None, "unquant") and is_switched_on(ROLLOUT_VARIABLE, self.env):
            self.method = PLUGIN
        self.plugin = self.method == PLUGIN
        self.recipe = launch.recipe(named) if named and self.plugin else None
        """What the plugin quantizes a BF16 checkpoint with."""
        self.options = engine_flags.json_option(launch, "--quantization-config")
        in_kernel_config = engine_flags.json_option(launch, "--kernel-config").get("moe_backend", "auto")
        self.backend = launch.choice("--moe-runner-backend", "--moe-backend") or str(in_kernel_config)
        self.vllm_per_token = self.method == "nvfp4_per_token" or "nvfp4_per_token" in str(self.options)
        self._report_unread()
        if not self.flags_known and sglang.ONLINE_IGNORED in self.env:
            self.method = "nvfp4_online"
            report.note(f"{sglang.ONLINE_IGNORED} is set, so the sampler is taken to use nvfp4_online.")
        self.online = self.method in ("nvfp4_online", "nvfp4_per_token")

    @property
    def format(self) -> str | None:
        """The one that its flags ask for."""
        return None if self.method in _AS_STORED else _FORMATS.get(str(self.method), self.method)

    def with_plugin(self) -> Engine | None:
        if not self.plugin:
            return None
        flags = engine_flags.flag_values(self.launch, self.engine)
        if self.engine == "sglang" and self.flags_known:
            states = self.env.get("SGLANG_MAMBA_SSM_DTYPE") or self.shapes.text_config.get("mamba_ssm_dtype")
            flags = {TEXT_ONLY: False, STATE_TYPE: states} | flags
        return Engine(self.engine, self._tensor_ranks(), flags)

    def side(
        self, *, nvfp4: bool, checkpoint: Checkpoint | None, has_recipe: bool, has_trainer: bool
    ) -> Side:
        side = Side(name="the sampler", expert_shards=self._expert_shards())
        declaration, recorded = (checkpoint.declaration, checkpoint.recipe) if checkpoint else (None, None)
        if self.plugin:
            if served := recorded or self.recipe:
                side.caches = plan_model(served, self.shapes).cache_formats
            side.quantizers = self._through_plugin(served)
            if self.recipe and recorded and self._computes(self.recipe) != self._computes(recorded):
                self.report.error(
                    "plugin-checkpoint",
                    f"The checkpoint was exported under '{recorded.name}', but {RECIPE_VARIABLE} names "
                    f"'{self.recipe.name}', so the server would stop. Serve the BF16 checkpoint.",
                )
            if self.recipe:
                side.formats = side_of_plan("", plan_model(self.recipe, self.shapes), self.shapes).formats
            if declaration and not recorded and declaration.algorithm != "FP8":
                self.report.error(
                    "plugin-checkpoint",
                    f"Another tool quantized this checkpoint, so --quantization {PLUGIN} cannot serve it. "
                    f"Serve an export, or a BF16 or block FP8 checkpoint with {RECIPE_VARIABLE} set.",
                )
            return side
        side.caches = {} if self.flags_known else None
        if self.format not in (None, "nvfp4"):
            if not declaration and (self.format == "bf16" or "ignore" in self.options):
                spares = Exclusions(map(str, self.options.get("ignore", [])), self.shapes).in_vllm
                side.formats = {
                    linear: str(self.format) if linear.megatron_path and not spares(linear) else "bf16"
                    for linear in audited_linears(self.shapes)
                }
            return side
        if not (nvfp4 or self.online):
            return side
        weights_only_label = bool(declaration and "W4A16_NVFP4" in declaration.expert_algorithms(self.shapes))
        activations = self._activations(weights_only_label)
        settings = {"activation scales": activations} if activations else {}
        if self.launch.env is not None and not (activations and activations.value == "bf16"):
            settings |= self._flashinfer()
        if self.online:
            side.formats = self._online_formats()
            search = sglang.ONLINE_WEIGHTS if self.method == "nvfp4_online" else None
            fixed = Precision(name="", format="nvfp4", weight_four_over_six=search)
            # Serving a finished model this way is a choice; sampling for a trainer is a disagreement.
            settings |= weight_settings(
                fixed, f"fixed by {self.method}", certain=has_trainer and self.flags_known
            )
            if self.method == "nvfp4_online":
                self.report.warning("online-rounding", sglang.ONLINE_ROUNDING_WARNING)
        elif not (has_recipe or recorded):
            settings["weight blocks"] = Setting("1x16", "all that FlashInfer and miles' sync write")
        side.quantizers.append(settings)
        return side

    def _computes(self, recipe: Recipe) -> list[object]:
        plan = plan_model(recipe, self.shapes)
        numerics = [precision.numerics for _, precision in plan.items()]
        return [*((one.weights, one.activations) for one in numerics), plan.cache_formats]

    def _through_plugin(self, recipe: Recipe | None) -> list[Settings]:
        """The plugin takes every setting from its recipe, and none from FlashInfer's variables."""
        if recipe is None:
            self.report.note(
                f"The serving plugin takes its recipe from {RECIPE_VARIABLE} or an export, so give either."
            )
            return []
        quantizers = side_of_plan("", plan_model(recipe, self.shapes), self.shapes).quantizers
        return [{key: each[key] for key in each if key != "backward pass"} for each in quantizers]

    def _report_unread(self) -> None:
        options = {key: value for key, value in self.options.items() if key != "ignore"}
        understood = options in ({}, {"moe": {"activation": "nvfp4_per_token"}})
        read = [flag for flag in engine_flags.READ if understood or flag != "--quantization-config"]
        report_unread(self.launch, read, self.report)

    def _engine(self, command: str | None) -> str:
        if named := self.env.get(ENGINE_VARIABLE, "").lower():
            if named not in ENGINES:
                raise InputError(
                    f"{self.launch.source}: {ENGINE_VARIABLE} is '{named}'. {suggest(named, ENGINES)}"
                )
            return named
        if command or self.launch.has(*SGLANG_FLAGS, *VLLM_FLAGS):
            return command or ("vllm" if self.launch.has(*VLLM_FLAGS) else "sglang")
        prefixes = {name.partition("_")[0] for name in self.env}
        if "SGLANG" not in prefixes and "VLLM" not in prefixes:
            self.report.note(f"The sampler is taken to be SGLang. For vLLM, add {ENGINE_VARIABLE}=vllm.")
        return "vllm" if "VLLM" in prefixes and "SGLANG" not in prefixes else "sglang"

    def _activations(self, weights_only_label: bool) -> Setting | None:
        if self.backend == "marlin":
            return Setting("bf16", "the marlin back end ignores activation settings")
        if self.engine == "vllm":
            if not self.flags_known:
                return None
            if self.vllm_per_token:
                return Setting("per_token", "nvfp4_per_token")
            override = """--quantization-config '{"moe": {"activation": "nvfp4_per_token"}}'"""
            value = "bf16" if weights_only_label else "per_tensor"
            return Setting(value, "no nvfp4_per_token override", {"per_token": override})
        if self.launch.env is None:
            return Setting("per_token", "nvfp4_online") if self.online else None
        honours_16_bits = not self.flags_known or self.backend in ("flashinfer_cutedsl", "flashinfer_megamoe")
        if self.variables.sglang_switch(sglang.WEIGHTS_ONLY) and honours_16_bits:
            origin = self.variables.origin(sglang.WEIGHTS_ONLY)
            return Setting("bf16", origin, {"per_token": f"{sglang.WEIGHTS_ONLY}=0"})
        if self.online:
            return Setting("per_token", "nvfp4_online")
        if weights_only_label and self.backend == "auto":
            return None  # it depends on the GPU
        spellings = {
            "per_token": f"{sglang.PER_TOKEN}=1",
            "per_tensor": f"{sglang.PER_TOKEN}=0",
            "bf16": f"{sglang.WEIGHTS_ONLY}=1 with --moe-runner-backend flashinfer_cutedsl",
        }
        per_token = self.variables.sglang_switch(sglang.PER_TOKEN)
        return Setting(
            "per_token" if per_token else "per_tensor", self.variables.origin(sglang.PER_TOKEN), spellings
        )

    def _flashinfer(self) -> Settings:
        def switch(name: str, on: str = "on", off: str = "off") -> Setting:
            value = on if self.variables.exactly_one(name, "FlashInfer") else off
            return Setting(value, self.variables.origin(name), {on: f"{name}=1", off: f"{name}=0"})

        settings = {
            "activation 4/6": switch(flashinfer.FOUR_OVER_SIX),
            # The CuTe DSL quantizer, which SGLang calls, ignores the TRTLLM_ spelling of this switch.
            "quantizer fast math": switch(flashinfer.NO_FAST_MATH, on="off", off="on"),
        }
        if settings["activation 4/6"].value == "on":
            name, modes = flashinfer.ERROR_MODE, ("MAE", "MSE")
            mode = self.variables.one_of(name, modes, "MAE", "FlashInfer")
            settings |= {
                "activation 4/6 bound": switch(flashinfer.USE_256, "256", "448"),
                "activation 4/6 error mode": Setting(
                    mode, self.variables.origin(name), {each: f"{name}={each}" for each in modes}
                ),
                "activation 4/6 fast error": switch(flashinfer.FAST_ERROR),
            }
        return settings

    def _online_formats(self) -> Formats | None:
        if self.engine == "vllm":
            spares, dense = Exclusions(map(str, self.options.get("ignore", [])), self.shapes).in_vllm, False
        elif self.launch.env is None:
            return None
        else:
            entries = [entry.strip() for entry in self.env.get(sglang.ONLINE_IGNORED, "").split(",")]
            # SGLang calls every root `model`, and drops it from each entry.
            paths = [
                entry.removeprefix("model.")
                for entry in entries
                if entry and not entry.startswith("backbone.")
            ]
            spares, dense = (
                Exclusions(paths, self.shapes).by_path,
                self.variables.sglang_switch(sglang.ONLINE_DENSE),
            )
        return {
            linear: "nvfp4"
            if (linear.routed or (dense and linear.megatron_path)) and not spares(linear)
            else "bf16"
            for linear in audited_linears(self.shapes)
        }

    def _tensor_ranks(self) -> int:
        return self.launch.number("--tp-size", "--tp", "--tensor-parallel-size", "-tp", default=1)

    def _expert_shards(self) -> Setting | None:
        if not self.flags_known:
            return None
        launch, gpus = self.launch, self._tensor_ranks()
        if self.engine == "vllm":
            gpus *= launch.number("--data-parallel-size", "-dp", default=1)
            shards = 1 if engine_flags.is_switched_on(launch, "--enable-expert-parallel", "-ep") else gpus
            return Setting(str(shards), f"{gpus} GPUs", {"1": "--enable-expert-parallel"})
        experts = launch.number("--ep-size", "--ep", "--expert-parallel-size", default=1)
        if launch.choice("--moe-a2a-backend") not in (None, "none"):
            experts = gpus
        shards = max(gpus // experts // launch.number("--moe-dp-size", default=1), 1)
        return Setting(str(shards), f"--tp-size {gpus}, --ep-size {experts}", {"1": f"--ep-size {gpus}"})
