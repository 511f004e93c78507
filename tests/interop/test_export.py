"""nvidia-modelopt's decoder reads an export back; and exporting a real model takes little memory."""

import json
import subprocess
import sys

import pytest
from safetensors import safe_open
from safetensors.torch import save_file

from megatron_nvfp4.files.hub import model_folder
from megatron_nvfp4.models import describe_model, read_model_config
from megatron_nvfp4.numerics import NVFP4, quantize
from tests.interop.environments import readers_python
from tests.support.models import save_hugging_face_model

pytestmark = pytest.mark.interop

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPORT = """
import re, sys
from megatron_nvfp4.cli import main
try:
    main(["export", *sys.argv[1:], "--recipe", "nvfp4-rl", "--device", "cpu"])
finally:
    print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""
# Prints the matrices, the values, those that differ, and the most that any differs in BF16's last place.
DECODE = """
import pathlib, sys, torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file
files = pathlib.Path(sys.argv[1]).glob("*.safetensors")
stored = {name: tensor for file in files for name, tensor in load_file(file).items()}
matrices = values = different = worst = 0
for file in pathlib.Path(sys.argv[2]).iterdir():
    for name, ours in load_file(file).items():
        theirs = NVFP4QTensor(ours.shape, torch.bfloat16, stored[name]).dequantize(
            scale=stored[name + "_scale"], double_scale=stored[name + "_scale_2"], block_sizes={-1: 16}
        )
        steps = (theirs.view(torch.int16).int() - ours.view(torch.int16).int()).abs() * (theirs != ours)
        matrices, values = matrices + 1, values + ours.numel()
        different, worst = different + int(steps.count_nonzero()), max(worst, int(steps.max()))
print(matrices, values, different, worst)
"""


def last_numbers(python, script, *arguments):
    done = subprocess.run([python, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [int(word) for word in done.stdout.splitlines()[-1].split()]


def save_dequantized(source, layers, folder):
    """Straight from the source's stacks, by none of export's code."""
    folder.mkdir()
    with safe_open(source / "model.safetensors", "pt") as file:
        for layer in range(layers):
            prefix, values = f"model.layers.{layer}.block_sparse_moe", {}
            for stack, parts in (("input_linear", ("gate", "up")), ("output_linear", ("down",))):
                for expert, matrix in enumerate(file.get_tensor(f"{prefix}.{stack}.weight")):
                    whole = quantize(matrix, NVFP4(four_over_six="mse", e4m3_max=256)).dequantize()
                    for part, rows in zip(parts, whole.chunk(len(parts)), strict=True):
                        values[f"{prefix}.experts.{expert}.{part}_proj.weight"] = rows.clone()
            save_file(values, folder / str(layer))
    return folder


@pytest.mark.parametrize(("model", "layers"), [(None, 3), pytest.param(GRANITE, 20, marks=pytest.mark.slow)])
def test_modelopt_decodes_our_values(tmp_path, model, layers):
    source = model_folder(model) if model else save_hugging_face_model(tmp_path / "model", "granitemoe")
    [peak_kib] = last_numbers(sys.executable, EXPORT, source, tmp_path / "export")
    ours = save_dequantized(source, layers, tmp_path / "dequantized")
    matrices, values, different, worst = last_numbers(readers_python(), DECODE, tmp_path / "export", ours)
    print(
        f"peak {peak_kib * 1024 / 1e9:.2f} GB; {different:,} of {values:,} values differ, by at most {worst}"
    )
    assert matrices == layers * describe_model(source).experts * 3
    assert worst <= 1
    assert peak_kib * 1024 < 2e9


@pytest.mark.slow
def test_memory_does_not_grow_with_the_layers(tmp_path):
    granite = model_folder(GRANITE)
    (half := tmp_path / "half").mkdir()
    with safe_open(granite / "model.safetensors", "pt") as file:
        names = [name for name in file.keys() if "layers" not in name or int(name.split(".")[2]) < 12]  # noqa: SIM118
        save_file({name: file.get_tensor(name) for name in names}, half / "model.safetensors")
    (half / "config.json").write_text(json.dumps(read_model_config(granite) | {"num_hidden_layers": 12}))
    peaks = [
        last_numbers(sys.executable, EXPORT, model, tmp_path / f"out-{model.name}")[0]
        for model in (half, granite)
    ]
    print(f"peaks of 12 and 24 layers: {[round(peak * 1024 / 1e9, 2) for peak in peaks]} GB")
    assert peaks[1] < 1.1 * peaks[0]
