import json
import logging
import subprocess
import sys

import pytest

from megatron_nvfp4.cli import main
from megatron_nvfp4.cli.output import notices_on_stderr
from megatron_nvfp4.recipe.loading import shipped_recipes
from megatron_nvfp4.trainer.notices import announce
from tests.models.configs import small_config


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command line in a folder that holds config.json; gives exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(small_config("deepseek_v3")))

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split(" "))
        return stop.value.code, *capsys.readouterr()

    return run


def test_only_a_warning_is_called_one(capsys):
    with notices_on_stderr():
        announce("The recipe runs.")
        logging.getLogger("megatron_nvfp4.rl").warning("Beware.")
    assert capsys.readouterr().err == "The recipe runs.\nwarning: Beware.\n"


def test_recipes_lists_and_prints(command):
    listed = [line.split()[0] for line in command("recipes")[1].splitlines() if line[0] != " "]
    assert listed == list(shipped_recipes())
    assert (
        json.loads(command("recipes nvfp4-w4a16 --json")[1])["precisions"]["nvfp4"]["activations"] == "bf16"
    )


def test_plan_as_json(command):
    code, out, _ = command("plan nvfp4-rl --model . --json")
    plan = json.loads(out)
    assert code == 0 and [layer["index"] for layer in plan["layers"]] == list(range(12))
    assert [layer["modules"].get("routed_experts.fc1") for layer in plan["layers"]] == [
        None,
        *["nvfp4"] * 9,
        "bf16",
        "bf16",
    ]
    assert plan["parameters"]["quantized"] == 9 * 4 * 3 * 64 * 32
    router_biases = 11 * 4 * 4  # float32 buffers, which count as no parameters
    assert plan["bytes"]["packed"] < plan["bytes"]["bf16"] == 2 * plan["parameters"]["total"] + router_biases


def test_plan_for_people_folds_layers_and_names_the_rule(command):
    rows = [" ".join(line.split()) for line in command("plan nvfp4-rl --model config.json")[1].splitlines()]
    assert any(row.startswith("1-9 routed_experts nvfp4 nvfp4-rl.yaml:") for row in rows)
    assert any(row.startswith("10-11 attention, shared_experts, routed_experts bf16") for row in rows)
    code, out, _ = command("plan nvfp4-rl --model . --etp 4")
    assert code == 1 and "does not fit" in out


def test_emit_replaces_another_file_only_when_told(command, tmp_path):
    line, file = "emit nvfp4-rl --model . --for megatron --out own", tmp_path / "own" / "te_precision.yaml"
    assert command(line)[0] == command(line)[0] == 0
    emitted = file.read_text()
    file.write_text("mine")
    assert (command(line)[0], file.read_text()) == (2, "mine")
    assert (command(f"{line} --overwrite")[0], file.read_text()) == (0, emitted)


@pytest.mark.parametrize("options", ["sglang --plugin --json", "verl", "nemo-rl --plugin", "miles --plugin"])
def test_emit_names_a_recipe_that_any_folder_finds_without_sourcing(command, tmp_path, options):
    (tmp_path / "mine.yaml").write_text(
        "extends: nvfp4-rl\nrules: [{layers: 1, modules: [shared_experts], precision: nvfp4}]"
    )
    code, out, _ = command(f"emit mine.yaml --model . --for {options}")
    assert code == 0 and str(tmp_path / "mine.yaml") in out and "resolved_recipe" not in out


def test_emit_says_when_its_json_names_a_file_that_nothing_wrote(command):
    line = "emit nvfp4-rl --model . --for megatron --json"
    assert "name te_precision.yaml" in json.loads(command(line)[1])["warnings"][0]
    assert json.loads(command(f"{line} --out files")[1])["warnings"] == []


def test_emit_then_audit(command, tmp_path):
    for target in ("megatron", "sglang"):
        code, out, _ = command(f"emit nvfp4-rl --model . --for {target} --out files")
        assert code == 0
        (tmp_path / f"{target}.sh").write_text(out)
    line = "audit --model . --trainer-env megatron.sh --rollout-env sglang.sh --json --recipe"
    code, out, _ = command(f"{line} nvfp4-rl")
    assert (code, json.loads(out)["findings"]) == (0, [])
    code, out, _ = command(f"{line} nvfp4-rl-no-bf16-tail")
    (finding,) = json.loads(out)["findings"]
    assert (code, finding["severity"]) == (1, "error") and "layers 10-11" in finding["message"]
    code, out, _ = command("audit --model . --rollout-args=--kv-cache-dtype=fp8_e4m3")
    assert code == 0 and out.startswith("warning:")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("plan nvfp4rl --model .", "Did you mean 'nvfp4-rl'"),
        ("plan bf16 --model nothing.json", "no file or folder"),
        ("plan \x1b[2J --model .", "'\\x1b[2J'"),
        ("emit nvfp4-rl --model . --for sglnag", "Did you mean 'sglang'"),
        ("emit nvfp4-rl --model . --for vllm --json", "nvfp4-rl-vllm"),
        ("emit nvfp4-rl --model . --for sglang --out .", "holds a model"),
        ("audit --model . --trainer-env missing.env", "Cannot read missing.env"),
        ("audit --model . --te-config config.json", "'configs' is missing"),
        ("export tiny out --recipe bf16", "has no weights"),
        ("doctor --recipe nvfp5", "unknown recipe"),
    ],
)
def test_bad_input_exits_2_with_the_cause(line, cause, command):
    code, out, err = command(line)
    assert (code, out) == (2, "") and err.startswith("error: ") and cause in err


def test_a_submit_host_needs_no_torch_and_warnings_stay_off_standard_output(command, tmp_path):
    (tmp_path / "mine.yml").write_text(
        "extends: nvfp4-rl\nrules: [{modules: routed_experts, precision: nvfp4}]"
    )
    script = """
import contextlib, runpy, sys
for line in ("--help", "recipes", "audit --model . --checkpoint .", "emit bf16 --model . --for miles", LAST):
    sys.argv = ["megatron-nvfp4", *line.split()]
    with contextlib.redirect_stdout(sys.stdout if line == LAST else None):
        try:
            runpy.run_module("megatron_nvfp4", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, line
assert not {"torch", "megatron", "transformers", "numpy"} & set(sys.modules)
""".replace("LAST", "'plan mine.yml --model . --json'")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["recipe"] == "mine"
    assert done.stderr.startswith("warning: mine.yml:2: ")


def test_the_demo_s_model_has_a_name(command):
    assert json.loads(command("plan nvfp4-rl --model tiny --json")[1])["parameters"]["total"] == 526_656


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --resume --out mistyped", "mistyped holds no run"),
        ("train --recipe bf16 --set async.max_staleness=2", "--set async.max_staleness"),
    ],
)
def test_a_slip_is_blamed_on_its_own_option(command, line, message):
    code, _, errors = command(line)
    assert code == 2 and message in errors


def test_public_packages_need_no_import_of_their_own():
    subprocess.run(
        [sys.executable, "-c", "import megatron_nvfp4; megatron_nvfp4.hosts.pre_wrap_hook"], check=True
    )
