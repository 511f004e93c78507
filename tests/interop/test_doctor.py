"""`doctor` beside the real engines, and the CPU references of the real TransformerEngine and FlashInfer."""

import json

import pytest

from megatron_nvfp4 import load_recipe
from megatron_nvfp4.study.doctor.engine import Engine, check_engine
from tests.interop.environments import flashinfer_python, readers_python, sglang_python, te_python
from tests.interop.test_emit import last_line_as_json
from tests.targets.cases import emitted

pytestmark = pytest.mark.interop

RUN_DOCTOR = """
import json, sys
from megatron_nvfp4 import load_recipe
from megatron_nvfp4.study.doctor.preflight import run_checks
checks = {name: run_checks(load_recipe(name)) for name in sys.argv[1:]}
print(json.dumps({name: {c.name: [c.status, c.detail] for c in checks[name]} for name in checks}))
"""


def statuses(checks, implementation):
    assert not [check for recipe in checks.values() for check in recipe.items() if check[1][0] == "failed"]
    return {
        recipe: [status for name, (status, _) in found.items() if name.endswith(implementation)]
        for recipe, found in checks.items()
    }


def test_flashinfer_agrees_except_for_the_known_ties(tmp_path):
    expected = {  # weights, then activations
        "nvfp4-rl": ["explained", "passed"],
        "nvfp4-baseline": ["passed", "passed"],
        "nvfp4-naive": ["passed", "passed"],
        "nvfp4-rl-online": ["not run", "not run"],
        "mxfp8": ["passed", "passed"],
    }
    checks = last_line_as_json(
        flashinfer_python(), RUN_DOCTOR, *expected, FLASHINFER_WORKSPACE_BASE=str(tmp_path)
    )
    assert statuses(checks, "FlashInfer CPU reference") == expected
    assert "tie between 4 and 6" in checks["nvfp4-rl"]["nvfp4 weights: FlashInfer CPU reference"][1]


def test_transformer_engine_agrees_on_every_byte(tmp_path):
    square = tmp_path / "square.yaml"
    square.write_text(
        "extends: nvfp4-rl\nprecisions: {nvfp4: {weight_block: 16x16, four_over_six: {error: mae}}}"
    )
    recipes = ["nvfp4-rl", "nvfp4-rl-online", "nvfp4-naive", str(square)]
    checks = last_line_as_json(te_python(), RUN_DOCTOR, *recipes)
    assert statuses(checks, "TransformerEngine CPU reference") == {
        recipe: ["passed"] * 2 for recipe in recipes
    }


def test_flashinfer_reads_the_emitted_variables_as_the_config_object_of_the_recipe(tmp_path):
    script = """
import json, os, sys
from flashinfer.quantization.nvfp4_quantization_utils import NVFP44Over6Config, current_nvfp4_4over6_config
from megatron_nvfp4 import load_recipe
from megatron_nvfp4.targets.flashinfer import config_arguments
found = {}
for name, env in json.loads(sys.argv[1]).items():
    os.environ.update(env)
    search = load_recipe(name).precisions[0].activation_four_over_six
    config = current_nvfp4_4over6_config()
    assert config == (search and NVFP44Over6Config(**config_arguments(search)))
    found[name] = config and [config.e4m3_max, config.err_mode_name, config.err_use_fast_math]
print(json.dumps(found))
"""
    expected = {
        "nvfp4-rl": [256, "MSE", False],
        "nvfp4-rl-online": [448, "MSE", True],
        "nvfp4-baseline": None,
    }
    settings = json.dumps({name: emitted("sglang", name).env for name in expected})
    assert (
        last_line_as_json(flashinfer_python(), script, settings, FLASHINFER_WORKSPACE_BASE=str(tmp_path))
        == expected
    )


@pytest.mark.parametrize(
    ("engine", "recipe", "plugin", "status", "detail"),
    [
        ("sglang", "nvfp4-rl", True, "passed", "takes --quantization megatron_nvfp4"),
        ("sglang", "nvfp4-rl", False, "failed", "needs a Blackwell GPU"),
        ("vllm", "nvfp4-rl", False, "failed", "no option for 4/6 on activations"),
    ],
)
def test_an_engine_passes_only_if_it_can_serve_the_recipe_here(engine, recipe, plugin, status, detail):
    python = sglang_python() if engine == "sglang" else readers_python()
    found, serves = check_engine(Engine(engine, str(python), plugin), list(load_recipe(recipe).precisions))
    assert (found.status, serves.status) == ("passed", status) and detail in serves.detail, serves
