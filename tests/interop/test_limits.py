"""The real engines parse each flag of the limits table into what the plugin refuses."""

import json
import subprocess

import pytest

from tests.interop.environments import readers_python, sglang_python
from tests.interop.sglang_server import environment
from tests.models.configs import small_config
from tests.targets.test_limits import EXAMPLES, LIMITS

pytestmark = [pytest.mark.interop, pytest.mark.slow]

READ_FLAGS = {
    "sglang": """
from sglang.srt import runtime_context
from sglang.srt.server_args import prepare_server_args
from megatron_nvfp4.serving.sglang.versions import engine_flags
from megatron_nvfp4.targets.limits import Engine
def read(words):
    runtime_context.reset_context()
    words += ["--tp-size", "2", "--ep-size", "1" if "--moe-dp-size" in words else "2"]
    arguments = prepare_server_args(["--model-path", model, "--device", "cpu", *words])
    runtime_context.publish(arguments, role="scheduler")
    return Engine("sglang", flags=engine_flags())
""",
    "vllm": """
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from megatron_nvfp4.serving.vllm.versions import engine_of
parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
def read(words):
    common = ["--model", model, "--skip-tokenizer-init", "-tp", "2", "--enable-expert-parallel"]
    return engine_of(EngineArgs.from_cli_args(parser.parse_args(common + words)).create_engine_config())
""",
}
ASK = """
import json, sys
from megatron_nvfp4.targets.limits import Setup, refusals
model, lines = json.load(sys.stdin)
print(json.dumps([[one.cause for one in refusals(Setup(engine=read(line.split())))] for line in lines]))
"""


@pytest.mark.parametrize("engine", READ_FLAGS)
def test_the_plugin_sees_each_flag(engine, tmp_path):
    config = small_config("qwen3_moe", architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16")
    (tmp_path / "config.json").write_text(json.dumps(config))
    lines = {name: example.flags for name, example in EXAMPLES.items() if name.startswith(f"{engine} --")}
    lines.pop("vllm --enable-eplb", None)  # on a CPU, vLLM refuses that itself
    done = subprocess.run(
        [sglang_python() if engine == "sglang" else readers_python(), "-c", READ_FLAGS[engine] + ASK],
        input=json.dumps([str(tmp_path), ["", *lines.values()]]),
        env=environment(tmp_path / "store", VLLM_TARGET_DEVICE="cpu"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    without_flags, *causes = json.loads(done.stdout.splitlines()[-1])
    assert not without_flags
    for name, found in zip(lines, causes, strict=True):
        assert LIMITS[name].cause in found
