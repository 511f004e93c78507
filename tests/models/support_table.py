"""The table in docs/families.md. `python -m tests.models.support_table` writes it again."""

import re

from megatron_nvfp4 import InputError
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.family import known_families, load_family
from megatron_nvfp4.models.support import require_syncable
from megatron_nvfp4.targets.limits import BITWISE_FAMILIES, Engine, Setup, require_within_limits
from tests.models.configs import small_config
from tests.support.manual import ROOT

PAGE = ROOT / "docs" / "families.md"
# tests/interop/test_families.py runs these.
IN_SGLANG = (
    "deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "granitemoe",
    "kimi_k2", "mixtral", "qwen2_moe", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next",
)  # fmt: skip
IN_BRIDGE = (
    "deepseek_v3", "glm4_moe", "glm_moe_dsa", "gpt_oss", "minimax_m2", "nemotron_h", "qwen3_5_moe_text",
    "qwen3_next",
)  # fmt: skip
MODELS = {
    "deepseek_v2": "DeepSeek-V2",
    "deepseek_v3": "DeepSeek-V3, R1",
    "deepseek_v32": "DeepSeek-V3.2",
    "glm4_moe": "GLM-4.5",
    "glm4_moe_lite": "GLM-4.7-Flash",
    "glm_moe_dsa": "GLM-5",
    "gpt_oss": "gpt-oss",
    "granitemoe": "Granite MoE",
    "kimi_k2": "Kimi-K2",
    "kimi_k25": "Kimi-K2.5",
    "minimax_m2": "MiniMax-M2",
    "mixtral": "Mixtral",
    "nemotron_h": "Nemotron 3",
    "qwen2_moe": "Qwen1.5-MoE, Qwen2-MoE",
    "qwen3_5_moe": "Qwen3.5, Qwen3.6",
    "qwen3_5_moe_text": "Their language model alone",
    "qwen3_moe": "Qwen3-MoE",
    "qwen3_next": "Qwen3-Next",
    "qwen3_vl_moe": "Qwen3-VL-MoE",
}
_LANGUAGE_MODELS = {
    "kimi_k2": "deepseek_v3",
    "kimi_k25": "deepseek_v3",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl_moe": "qwen3_moe",
}
_KERNELS = {".indexer.": "Sparse attention", ".linear_attn.": "Gated delta", ".mixer.in_proj": "Mamba"}
_COLUMNS = "`model_type`, Models, Weight sync, `train`, `probe`, Serving plugin, Bitwise, Tested in, Kernels"
_TABLE = re.compile(r"(?m)^\| `model_type` .*\n(\|.*\n)*")


def _accepts(require, *arguments):
    try:
        require(*arguments)
    except InputError:
        return False
    return True


def _row(name):
    family = load_family(name)
    config = small_config(_LANGUAGE_MODELS.get(name, name))
    config = {family.config_section: config} if family.config_section else config
    shapes = describe_model(config | {"model_type": name})
    plan = plan_model("nvfp4-rl", shapes)
    abilities = [
        _accepts(require_syncable, plan, shapes),
        "train" in family.commands,
        "probe" in family.commands,
        _accepts(require_within_limits, Setup(plan=plan, shapes=shapes, engine=Engine())),
        name in BITWISE_FAMILIES,
    ]
    tested = [where for where, names in (("SGLang", IN_SGLANG), ("Bridge", IN_BRIDGE)) if name in names]
    kernels = [kind for part, kind in _KERNELS.items() if any(part in one.name for one in shapes.linears)]
    answers = ["yes" if able else "no" for able in abilities]
    return [f"`{name}`", MODELS[name], *answers, ", ".join(tested), ", ".join(kernels)]


def current_page():
    head = _COLUMNS.split(", ")
    rows = [head, ["---"] * len(head), *map(_row, known_families())]
    page, found = _TABLE.subn("".join(f"| {' | '.join(row)} |\n" for row in rows), PAGE.read_text())
    assert found == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
