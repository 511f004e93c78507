"""`emit`, `audit` and `launch` agree about the flags under which a server samples another policy."""

from dataclasses import replace

import pytest

from megatron_nvfp4 import InputError
from megatron_nvfp4.audit.engine_flags import flag_values
from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.launch.checks import check_engine_flags
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.targets.server_flags import policy_flags, require_trainers_policy
from tests.targets.cases import deep_model, emitted, found, run_audit

ENGINES = ("sglang", "vllm")


@pytest.mark.parametrize("plugin", [False, True])
@pytest.mark.parametrize("engine", ENGINES)
def test_emit_gives_none_of_them(engine, plugin):
    words = emitted(engine, "nvfp4-rl-vllm", plugin=plugin).args
    require_trainers_policy(engine, "A server", flag_values(Launch(source="emit", words=words), engine))


@pytest.mark.parametrize(("engine", "flag"), [(one, flag) for one in ENGINES for flag in policy_flags(one)])
def test_audit_reports_what_launch_and_the_sync_refuse(engine, flag, tmp_path):
    with pytest.raises(InputError) as refusal:
        if engine == "sglang":
            check_engine_flags([flag, "other"], False, plan_model("nvfp4-rl", deep_model()))
        else:
            require_trainers_policy(engine, "A server", {flag: "other"})

    def audited(plugin):
        settings = emitted(engine, "nvfp4-rl-vllm", plugin=plugin)
        return run_audit(tmp_path, rollout=replace(settings, args=[*settings.args, flag, "other"]))

    assert found(audited(plugin=True))["limit"] == str(refusal.value)
    assert found(audited(plugin=False), "warning").keys() & {"limit", "dtype", "kv-cache"}


def test_an_abbreviated_flag_counts_too():
    with pytest.raises(InputError, match="--enable-watermark"):
        check_engine_flags(["--enable-waterm"], False, plan_model("nvfp4-rl", deep_model()))
