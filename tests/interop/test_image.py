"""The image's install steps and the `te` extra, in fresh environments.

TransformerEngine's binding is the tests' own unoptimised build, in place of the one that its setup.py makes.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.interop.environments import ROOT, UV, _build_te_binding, sglang_python, te_python
from tests.interop.test_install import Installation, run

pytestmark = pytest.mark.interop


def site_of(python):
    return Path(sysconfig.get_path("purelib", vars={"base": python.parents[1]}))


def pack_binding(site, folder):
    """As a wheel in `folder`, which uv prefers to the source."""
    version = next(site.glob("transformer_engine-*.dist-info")).stem.split("-")[1]
    name = f"transformer_engine_torch-{version}"
    with ZipFile(folder / f"{name}-py3-none-any.whl", "w") as wheel:
        binding = "transformer_engine/transformer_engine_torch.so"
        wheel.write(site / binding, binding)
        metadata = f"Metadata-Version: 2.1\nName: transformer_engine_torch\nVersion: {version}\n"
        wheel.writestr(f"{name}.dist-info/METADATA", metadata)
        wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{name}.dist-info/RECORD", "")


def test_the_dockerfile_s_steps_give_megatron_with_te_and_an_engine_with_the_plugin(tmp_path):
    engine, image = Installation(tmp_path), tmp_path / "image"
    (engine.site / "borrowed.pth").write_text(str(site_of(sglang_python())))
    pack_binding(site_of(te_python()), tmp_path)
    variables = {
        "PATH": f"{UV.parent}{os.pathsep}{os.environ['PATH']}",
        "TRAINER_ENV": str(tmp_path / "trainer"),
        "TRAINER_PYTHON": sys.executable,
        "ENGINE_PYTHON": str(engine.venv / "bin/python"),
        "WITH_TRANSFORMER_ENGINE": "true",
        "UV_FIND_LINKS": str(tmp_path),
    }
    output = ""
    for instruction, *words in filter(None, map(str.split, (ROOT / "Dockerfile").read_text().splitlines())):
        for source in words[:-1] if instruction == "COPY" else ():
            (image / words[-1]).mkdir(parents=True, exist_ok=True)
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, image / words[-1], dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / source, image / words[-1])
        if instruction == "RUN" and "docker/install.sh" in words:
            output += run(image, "bash", "-c", " ".join(words), **variables)
    assert "Megatron builds a model under nvfp4-rl, with TransformerEngine installed." in output
    assert f"finds the serving plugin in {engine.site}" in output


def test_the_te_extra_is_refused_beside_a_torch_whose_cublas_is_too_old():
    command = [UV, "--no-config", "pip", "compile", "--quiet", "--python", sys.executable, "-"]
    done = subprocess.run(command, input=f"{ROOT}[te]\ntorch==2.11.0", capture_output=True, text=True)
    assert done.returncode and "nvidia-cublas" in done.stderr


@pytest.mark.slow
def test_the_te_extra_gives_megatron_with_te(tmp_path):
    """Compiling the binding for the extra's torch takes minutes, once."""
    command = [
        UV,
        "--no-config",
        "pip",
        "compile",
        "--quiet",
        "--python",
        sys.executable,
        "--no-annotate",
        "-",
    ]
    wanted = subprocess.check_output(command, input=f"{ROOT}[te]", text=True).splitlines()
    wanted.remove(next(line for line in wanted if line.startswith("transformer-engine-torch==")))
    (tmp_path / "wanted.txt").write_text("\n".join(wanted))
    installed = Installation(tmp_path)
    installed.install("--no-deps", "-r", tmp_path / "wanted.txt")
    installed.install("--no-deps", "nvidia-cuda-cccl<13.3", "nvidia-cuda-crt<13.3")  # a toolkit's headers
    _build_te_binding(installed.site)
    output = run(installed.work, installed.venv / "bin/python", ROOT / "docker/check_trainer.py", "true")
    assert "with TransformerEngine installed" in output
