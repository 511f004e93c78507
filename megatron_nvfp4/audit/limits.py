"""Reports what the tables of limits in `targets/` would refuse when the job starts."""

from megatron_nvfp4.audit.engine_flags import flag_values
from megatron_nvfp4.audit.frameworks.miles import is_miles
from megatron_nvfp4.audit.frameworks.overrides import Overrides
from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.audit.sampler import Sampler
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.targets.bitwise import bitwise_from_environment, vllm_flags
from megatron_nvfp4.targets.framework_limits import FRAMEWORK_LIMITS, MILES_TRANSPORT, framework_refusals
from megatron_nvfp4.targets.limits import Setup, refusals
from megatron_nvfp4.targets.server_flags import policy_refusals
from megatron_nvfp4.targets.settings import BACKEND_VARIABLE, ROLLOUT_VARIABLE

_WITH_OWN_WARNING = ("--dtype", "--kv-cache-dtype")  # in sampler_flags.py


def check_trainer(launch: Launch, plan: PrecisionPlan, shapes: ModelShapes, report: Report) -> None:
    """For a trainer to which this package applies the recipe."""
    env, tensor = launch.env or {}, launch.number("--tensor-model-parallel-size", default=1)
    backend = launch.choice("--nvfp4-backend", "--backend") or "auto"
    setup = Setup(
        plan=plan,
        shapes=shapes,
        other_tool="another RL framework" if is_miles(launch) or ROLLOUT_VARIABLE in env else None,
        bitwise=launch.has("--nvfp4-bitwise", "--bitwise") or bitwise_from_environment(env),
        backend=env.get(BACKEND_VARIABLE, backend).strip().lower() if backend == "auto" else backend,
        trainer=Parallelism(tensor=tensor),
    )
    _report(setup, report)


def check_sampler(sampler: Sampler, plan: PrecisionPlan | None, report: Report) -> None:
    if engine := sampler.with_plugin():
        bitwise = bitwise_from_environment(sampler.env)
        _report(Setup(plan=plan, shapes=sampler.shapes, bitwise=bitwise, engine=engine), report)
        if bitwise and engine.kind == "vllm" and sampler.flags_known:
            _check_vllm_in_bitwise_mode(sampler, report)
    elif sampler.flags_known:
        _report(Setup(plan=plan, other_tool=f"{sampler.engine} without the serving plugin"), report)


def _check_vllm_in_bitwise_mode(sampler: Sampler, report: Report) -> None:
    """Only a warning, since vLLM has many other ways to the same settings."""
    given = {part for word in sampler.launch.words for part in (word, *word.split("=", 1))}
    needed = vllm_flags(sampler.shapes)
    if "--enforce-eager" in given:
        needed = [word for word in needed if not word.startswith("-cc.")]
    if not given.issuperset(needed):
        report.warning(
            "bitwise-flags",
            f"In bitwise mode vLLM does not start without {' '.join(needed)}, or flags to the same effect. "
            "Add them.",
        )


def check_policy(sampler: Sampler, report: Report) -> None:
    """Only this package's own sync refuses these, so in a framework or without the plugin they are a risk."""
    in_our_sync = sampler.plugin and ROLLOUT_VARIABLE not in sampler.env
    flags = flag_values(sampler.launch, sampler.engine)
    for flag, refusal in policy_refusals(sampler.engine, "A server", flags):
        if in_our_sync:
            report.error("limit", str(refusal))
        elif flag not in _WITH_OWN_WARNING:
            report.warning("limit", str(refusal))


def check_framework(launch: Launch, report: Report) -> None:
    """For the command line of a job whose engines have the plugin."""
    keys = Overrides(launch)
    mode = None if launch.has("--colocate") else launch.choice(MILES_TRANSPORT)
    for framework in FRAMEWORK_LIMITS:
        for refusal in framework_refusals(
            framework, lambda key: mode if key == MILES_TRANSPORT else keys.peek(key)
        ):
            report.error("limit", str(refusal))


def _report(setup: Setup, report: Report) -> None:
    for refusal in refusals(setup):
        report.error("limit", str(refusal))
