import json
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import pytest

from megatron_nvfp4 import InputError, load_recipe
from megatron_nvfp4.files.bundled import bundled_folder
from megatron_nvfp4.recipe import FourOverSix, Precision
from megatron_nvfp4.recipe.loading import shipped_recipes
from megatron_nvfp4.recipe.schema import json_schema
from tests.recipe.files import recipe_from, with_rules

SEARCH = FourOverSix(error="mse", e4m3_max=256, fast_error=False)
ONLINE = FourOverSix(error="mse", e4m3_max=448, fast_error=True)
STABLE = Precision(
    name="nvfp4",
    format="nvfp4",
    activations="per_token",
    weight_block="1x16",
    weight_four_over_six=SEARCH,
    activation_four_over_six=SEARCH,
    backward="dequantized",
)
PLAIN = {"weight_four_over_six": None, "activation_four_over_six": None}
DIFFERENCES = {
    "nvfp4-rl": {},
    "nvfp4-w4a16": {"activations": "bf16", "activation_four_over_six": None},
    "mxfp8": {"name": "mxfp8", "format": "mxfp8", **PLAIN},
    "nvfp4-baseline": {"backward": "high_precision", **PLAIN},
    "nvfp4-naive": {"backward": "high_precision", "activations": "per_tensor", **PLAIN},
    "nvfp4-rl-no-per-token": {"activations": "per_tensor"},
    "nvfp4-rl-no-dequantized-backward": {"backward": "high_precision"},
    "nvfp4-rl-no-four-over-six": PLAIN,
    "nvfp4-rl-no-bf16-tail": {},
    "nvfp4-rl-vllm": {"activation_four_over_six": None},
    "nvfp4-rl-online": {"weight_four_over_six": ONLINE, "activation_four_over_six": ONLINE},
    "nvfp4-rl-kv4": {},
    "nvfp4-rl-kv8": {},
    "bf16": None,
}


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipe_is_what_its_name_says_and_survives_a_round_trip(name, tmp_path):
    recipe = load_recipe(name)
    changes = DIFFERENCES[name]
    assert recipe.linear_precisions == ([] if changes is None else [replace(STABLE, **changes)])
    assert recipe.name == name and recipe.description
    assert "extends" not in recipe.to_yaml()
    assert recipe_from(tmp_path, recipe.to_yaml()) == recipe


def test_round_trip_keeps_operands_apart_and_text_that_looks_like_a_number(tmp_path):
    recipe = recipe_from(
        tmp_path,
        "extends: nvfp4-rl\nname: '1e5'\ndescription: 'NuLL'\n"
        "precisions: {nvfp4: {four_over_six: {weights: {e4m3_max: 448}}}}\n"
        "rules: [{layers: [-1, 2-3], rule: odd, options: {step: '010'}, precision: bf16, optional: true}]",
    )
    assert recipe.precisions[0].weight_four_over_six == replace(SEARCH, e4m3_max=448)
    assert recipe.precisions[0].activation_four_over_six == SEARCH
    assert recipe_from(tmp_path, recipe.to_yaml(), "again.yaml") == recipe


def test_mappings_merge_null_removes_and_rules_append(tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team/base.yml").write_text(
        "extends: nvfp4-rl\ndescription: Ours.\nprecisions: {nvfp4: {four_over_six: {error: mae}}}\n"
        "rules: [{layers: 0, precision: bf16}]"
    )
    recipe = recipe_from(
        tmp_path,
        "extends: team/base.yml\nprecisions: {nvfp4: {four_over_six: {e4m3_max: 448}}}\n"
        "rules: [{layers: 1, precision: bf16}]",
    )
    assert recipe.precisions[0].weight_four_over_six == FourOverSix("mae", 448, False)
    assert [str(rule.layers) for rule in recipe.rules] == ["None", "last 15%", "0", "1"]
    assert (recipe.name, recipe.description) == ("mine", "")
    assert recipe_from(tmp_path, "extends: nvfp4-rl\nrules: null\nprecisions: null").rules == ()


TIDY = """\
precisions:
  q: {format: nvfp4, four_over_six: {error: mae, e4m3_max: 448, fast_error: true}}
rules:
  - {modules: routed_experts, precision: q}
  - {layers: "0-3, 10, last 15%", precision: bf16}
"""


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + TIDY.encode(),
        TIDY.encode("utf-16"),
        TIDY.replace("\n", "\r\n"),
        f"---\n# mine\n\n{TIDY}\n...\n",
        TIDY.replace("nvfp4", "NVFP4").replace("mae", "MAE").replace("bf16", "BF16").replace("last", "Last"),
        TIDY.replace("q:", "Q:").replace("routed_experts", "Routed_Experts"),
        TIDY.replace("15%", "15 %"),
        TIDY.replace('"0-3, 10, last 15%"', "[0-3, 010, last 15%]"),
        TIDY.replace('"0-3, 10, last 15%"', "[0 - 3, '10', last 15%]"),
        TIDY.replace("true", "on"),
        TIDY.replace("true", "'Yes'"),
        "version: '1'\n" + TIDY.replace("448", '"448"'),
        TIDY.replace("{error: mae,", "{<<: &base {error: mae, e4m3_max: 256},"),
    ],
)
def test_files_as_people_save_them(saved, tmp_path):
    assert recipe_from(tmp_path, saved) == recipe_from(tmp_path, TIDY)


@pytest.mark.parametrize(("word", "search"), [("off", None), ("False", None), ("on", SEARCH)])
def test_four_over_six_as_a_switch(word, search, tmp_path):
    recipe = with_rules(tmp_path, base="nvfp4-rl", precision=f"{{four_over_six: {word}}}")
    assert recipe.precisions[0].weight_four_over_six == search


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rulez: []", r"mine.yaml:2: rulez: unknown key. Did you mean 'rules'"),
        ("precisions:\n  nvfp4:\n    backwards: null", r":4: precisions.nvfp4.backwards: .*'backward'"),
        (
            "precisions:\n  nvfp4:\n    activations: per-token",
            r":4: .*activations: .*Did you mean 'per_token'",
        ),
        ("precisions:\n  nvfp4:\n    four_over_six:\n      eror: mse", r":5: .*Did you mean 'error'"),
        ("precisions:\n  nvfp4: {four_over_six: {e4m3_max: 300}}", r":3: .*Choose from: 256, 448"),
        ("precisions:\n  nvfp4: {format: mxfp8}", r":3: .*four_over_six: null"),
        (
            "precisions:\n  other: {backward: dequantized}",
            r":3: precisions.other: the key 'format' is missing",
        ),
        ("precisions:\n  bf16: {format: nvfp4}", r":3: .*built in"),
        (
            "precisions:\n  nvfp4: {four_over_six: {apply_to: weights, activations: {error: mae}}}",
            "apply_to: all",
        ),
        ("rules:\n- {precision: bf16}\n- {precision: nvpf4}", r":4: .*precision: .*Did you mean 'nvfp4'"),
        ("rules:\n- {modules: routed_expert, precision: bf16}", r":3: .*Did you mean 'routed_experts'"),
        ("rules:\n- {layers: 3-1, precision: bf16}", r":3: .*Write '1-3'"),
        ("rules:\n- {layers: last 150%, precision: bf16}", "at most 100%"),
        ("rules:\n- {layers: 0.15, precision: bf16}", "does not name layers"),
        ("rules:\n- {layers: [], precision: bf16}", "does not name layers"),
        ("rules:\n- {layers: , precision: bf16}", "'layers' has no value"),
        ("rules:\n- {layers: 0-3,10, precision: bf16}", "quote"),
        ("rules:\n  precision: bf16", "expected a list"),
        ("rules:\n# - {precision: bf16}", r":2: 'rules' has no value"),
        ("rules: []\nrules: []", r":3: the key 'rules' is repeated \(first on line 2\)"),
        ("version: 2\nnew_key: 1", r":2: version: .*upgrade"),
        ("rules:\n\t- x", r":3: .*not tabs"),
        ("description: !!python/name:os.system x", "tag"),
    ],
)
def test_errors_name_line_key_and_remedy(text, expected, tmp_path):
    with pytest.raises(InputError, match=expected):
        recipe_from(tmp_path, f"extends: nvfp4-rl\n{text}")


def test_an_error_in_a_parent_names_the_parent(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: nvfp4-rl\nrules:\n- {layer: 1, precision: bf16}")
    with pytest.raises(InputError, match=r"base.yaml:3: .*Did you mean 'layers'"):
        recipe_from(tmp_path, "extends: base.yaml\nrules: [{precision: bf16}]")


def test_unknown_names_suggest_the_nearest(tmp_path):
    with pytest.raises(InputError, match=r"unknown recipe.*Did you mean 'nvfp4-rl'"):
        load_recipe("nvfp4_rl")
    with pytest.raises(InputError, match=r"mine.yaml:1: extends: .*Did you mean 'mxfp8'"):
        recipe_from(tmp_path, "extends: mxpf8")


def test_cycles_and_long_chains_are_refused(tmp_path):
    (tmp_path / "other.yaml").write_text("extends: ./mine.yaml")
    with pytest.raises(InputError, match=r"cycle: mine.yaml -> other.yaml -> mine.yaml"):
        recipe_from(tmp_path, "extends: other.yaml")
    for link in range(20):
        (tmp_path / f"{link}.yaml").write_text(f"extends: {link + 1}.yaml")
    with pytest.raises(InputError, match="limit of 16 files"):
        load_recipe(tmp_path / "0.yaml")


def test_the_published_schema_is_current():
    published = json.loads((bundled_folder("recipes") / "recipe.schema.json").read_text())
    assert published == json_schema(), "run: megatron-nvfp4 recipes --schema > recipes/recipe.schema.json"


def test_a_mapping_loads_as_the_same_file_would(tmp_path, monkeypatch):
    from_file = with_rules(tmp_path, "{layers: [0, 1], precision: bf16}", precision="{four_over_six: null}")
    rules = (MappingProxyType({"layers": range(2), "precision": "bf16"}),)
    mapping = {"extends": "nvfp4-rl", "precisions": {"nvfp4": {"four_over_six": None}}, "rules": rules}
    assert load_recipe(mapping) == replace(from_file, name="custom")
    monkeypatch.chdir(tmp_path)
    assert load_recipe({"extends": Path("mine.yaml"), "name": "mine"}) == from_file


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        (
            {"extends": "nvfp4-rl", "rules": [{"precision": "fp4"}]},
            "<mapping>:rule 1: .*no precision is named",
        ),
        ({"extends": "nvfp4-lr"}, "<mapping>: extends: .*nvfp4-rl"),
        ({"precisions": {4: {}}, "rules": 3}, "<mapping>: rules"),
        ({"rules": [{"rule": print}]}, "it holds a builtin_function"),
    ],
)
def test_a_bad_mapping_is_refused(mapping, message):
    with pytest.raises(InputError, match=message):
        load_recipe(mapping)
