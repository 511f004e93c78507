"""An export stands alone: it needs no package for its rules, and its card says what it is."""

import pytest

from megatron_nvfp4 import load_recipe
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.recipe import python_rules
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.targets.checkpoint import exported_recipe
from tests.support.models import config_of
from tests.sync.cases import random_tensors, save

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning")


def test_an_export_gives_its_plan_without_the_python_rule(tmp_path, monkeypatch):
    config = config_of("qwen3_moe")
    source = save(tmp_path / "source", config, random_tensors(config))
    (source / "README.md").write_text(card := "---\nlicense: mit\nmodel-index: [old]\n---\nThe source.")
    rules = [
        {"rule": "even", "modules": "attention", "precision": "nvfp4"},
        {"rule": "first", "precision": "bf16"},
    ]
    with monkeypatch.context() as patched:
        patched.setitem(python_rules._registered, "even", lambda site, _: site.layer % 2 == 0)
        patched.setitem(python_rules._registered, "first", lambda site, _: site.layer == 0)
        recipe = load_recipe(
            {"extends": "nvfp4-w4a16", "rules": [rule | {"layers": "all"} for rule in rules]}
        )
        plan = export_checkpoint(source, out := tmp_path / "out", recipe)
    assert plan.precision(2, "attention.qkv").quantized and not plan.precision(0, "attention.qkv").quantized
    for stored in (out / "recipe.yaml", exported_recipe(describe_model(out), "out")):
        assert list(plan_model(stored, config).items()) == list(plan.items())
    written = (out / "README.md").read_text()
    assert written.startswith("---\nlicense: mit\ntags:") and "| attention.qkv | 2 | nvfp4 |" in written
    assert (out / "README.source.md").read_text() == card
