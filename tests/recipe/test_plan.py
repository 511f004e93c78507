import pytest

from megatron_nvfp4 import InputError, load_recipe, register_rule
from megatron_nvfp4.recipe import BF16, ModelLayout, RecipeWarning, python_rules, resolve
from tests.recipe.files import recipe_from, with_rules
from tests.support.entry_points import offer

pytestmark = pytest.mark.filterwarnings("error::megatron_nvfp4.recipe.RecipeWarning")

FC1, FC2 = "routed_experts.fc1", "routed_experts.fc2"
LAYER = frozenset({FC1, FC2, "shared_experts.fc1", "attention.qkv"})


def layout(layers=12, mtp=0):
    return ModelLayout((LAYER,) * layers, (LAYER,) * mtp)


def bf16_layers(plan, module=FC1):
    return [layer for layer in range(len(plan.layout.layers)) if not plan.precision(layer, module).quantized]


def test_the_stable_recipe_quantizes_routed_experts_up_to_the_tail():
    plan = resolve(load_recipe("nvfp4-rl"), layout(48, mtp=1))
    quantized = {site for site, precision in plan.items() if precision.quantized}
    assert quantized == {(layer, module, False) for layer in range(40) for module in (FC1, FC2)}
    assert [plan.rule(0, FC1), plan.rule(47, FC1), plan.rule(0, "attention.qkv")] == [
        *plan.recipe.rules,
        None,
    ]
    assert plan.precisions() == {BF16, *plan.recipe.precisions}
    assert bf16_layers(resolve(load_recipe("nvfp4-rl-no-bf16-tail"), layout(48))) == []


@pytest.mark.parametrize(
    ("layers", "count", "expected"),
    [
        ("7", 12, [7]),
        ("0", 12, [0]),
        ("-1", 12, [11]),
        ("'0-3,10'", 12, [0, 1, 2, 3, 10]),
        ("[1, first 1, -2]", 12, [0, 1, 10]),
        ("last 2", 12, [10, 11]),
        ("first 12.5%", 16, [0, 1]),
        ("last 15%", 60, range(51, 60)),
        ("last 28%", 25, range(18, 25)),  # floats would round 7.000000000000001 up
    ],
)
def test_layer_selections(layers, count, expected, tmp_path):
    recipe = with_rules(tmp_path, f"{{layers: {layers}, precision: bf16}}", base="nvfp4-baseline")
    assert bf16_layers(resolve(recipe, layout(count))) == list(expected)


def test_leaf_modules_and_mtp_are_chosen_only_when_named(tmp_path):
    rules = (
        f"{{layers: 3, modules: {FC2}, precision: bf16}}",
        f"{{layers: mtp, modules: {FC1}, precision: nvfp4}}",
    )
    plan = resolve(with_rules(tmp_path, *rules), layout(mtp=1))
    assert (bf16_layers(plan, FC1), bf16_layers(plan, FC2)) == ([10, 11], [3, 10, 11])
    assert plan.precision(0, FC1, mtp=True).quantized and not plan.precision(0, FC2, mtp=True).quantized


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("modules: dense_mlp", "matches nothing.*routed_experts in layers 0-11"),
        ("layers: mtp", "matches nothing.*no MTP"),
        ("layers: 10-12", "out of range.*0 to 11"),
        ("layers: -13", "out of range"),
    ],
)
def test_a_rule_that_misses_is_an_error_unless_optional(selection, expected, tmp_path):
    with pytest.raises(InputError, match=f"mine.yaml:2: .*{expected}.*optional: true"):
        resolve(with_rules(tmp_path, f"{{{selection}, precision: bf16}}"), layout())
    plan = resolve(with_rules(tmp_path, f"{{{selection}, precision: bf16, optional: true}}"), layout())
    assert bf16_layers(plan) == [10, 11]


def test_undoing_an_inherited_bf16_rule_warns_unless_layers_are_named(tmp_path):
    with pytest.warns(RecipeWarning, match="undoes the inherited rule.*layers 10-11"):
        resolve(with_rules(tmp_path, "{modules: shared_experts, precision: nvfp4}"), layout())
    resolve(with_rules(tmp_path, "{layers: all, modules: shared_experts, precision: nvfp4}"), layout())


def test_a_rule_that_changes_nothing_warns_and_its_remedy_shortens_the_tail(tmp_path):
    shorter = "{layers: last 10%, precision: bf16}"
    with pytest.warns(RecipeWarning, match="mine.yaml:2: .* changes nothing.*last 15%") as caught:
        assert len(bf16_layers(resolve(with_rules(tmp_path, shorter), layout(48)))) == 8
    remedy = str(caught[0].message).partition("before it: ")[2]
    for recipe in (
        with_rules(tmp_path, remedy, shorter),
        with_rules(tmp_path, shorter, base="nvfp4-rl-no-bf16-tail"),
    ):
        plan = resolve(recipe, layout(48))
        assert bf16_layers(plan) == [43, 44, 45, 46, 47]
        assert len(bf16_layers(plan, "shared_experts.fc1")) == 48
    for harmless in (
        "{layers: -1, precision: bf16, optional: true}",
        "{modules: attention, precision: bf16}",
    ):
        resolve(with_rules(tmp_path, harmless), layout(48))


def test_a_precision_that_no_rule_uses_warns(tmp_path):
    with pytest.warns(RecipeWarning, match="no rule uses the precision 'fp4'"):
        recipe_from(tmp_path, "extends: nvfp4-rl\nprecisions: {fp4: {format: nvfp4, activations: bf16}}")


def test_a_recipe_that_ends_up_quantizing_nothing_warns():
    with pytest.warns(RecipeWarning, match="every module of this model in BF16"):
        resolve(load_recipe("nvfp4-rl"), layout(1))


def test_python_rules_narrow_a_selection(tmp_path, monkeypatch):
    monkeypatch.setattr(python_rules, "_registered", {})
    recipe = with_rules(tmp_path, "{layers: first 7, rule: every, options: {step: 3}, precision: bf16}")
    with pytest.raises(InputError, match=r"mine.yaml:2: .*no Python rule is named 'every'"):
        resolve(recipe, layout())
    register_rule("every", lambda site, layout, step: site.layer % step == 0)
    assert bf16_layers(resolve(recipe, layout())) == [0, 3, 6, 10, 11]
    with pytest.raises(InputError, match="step"):
        resolve(with_rules(tmp_path, "{rule: every, precision: bf16}"), layout())
    with pytest.raises(InputError, match="already registered"):
        register_rule("every", print)


def test_python_rules_come_from_entry_points(tmp_path, monkeypatch):
    (tmp_path / "team_rules.py").write_text("def second(site, layout):\n    return site.layer == 1")
    offer(tmp_path, "megatron_nvfp4.rules", "second", "team_rules:second")
    monkeypatch.syspath_prepend(tmp_path)
    assert bf16_layers(resolve(with_rules(tmp_path, "{rule: second, precision: bf16}"), layout())) == [
        1,
        10,
        11,
    ]
