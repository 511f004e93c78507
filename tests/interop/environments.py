"""Python environments that hold the real TransformerEngine and the real SGLang.

Each is built once, outside the checkout, under a name that changes with its inputs.
"""

import fcntl
import hashlib
import inspect
import io
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "megatron-nvfp4" / "interop"
UV = Path(sys.executable).with_name("uv")


def te_python():
    """An interpreter with the project's locked packages, TransformerEngine and its torch binding."""
    return _environment("te", [ROOT / "requirements.lock", ROOT / "requirements-te.lock"], _build_te_binding)


def sglang_python():
    """An interpreter with SGLang, which pins its own torch and transformers, and with the serving plugin."""
    return _environment("sglang", [HERE / "sglang.lock"], _add_kernel_placeholder, _our_installation())


def flashinfer_python():
    """An interpreter with the project's locked packages, and enough of FlashInfer's to import it on a CPU."""
    return _environment(
        "flashinfer", [ROOT / "requirements.lock", HERE / "flashinfer.lock"], lambda site: None
    )


def readers_python():
    """An interpreter with vLLM's Python code and nvidia-modelopt, on top of SGLang's packages."""
    python = _environment("readers", [HERE / "readers.lock"], lambda site: None)
    return _borrowing(python, sglang_python())


def pinned_python(engine):
    """An interpreter with a release that a framework pins, such as "vllm-0.24.0", on the project's torch."""
    python = _environment(engine, [HERE / "pinned" / f"{engine}.lock"], lambda site: None)
    lenders = [readers_python()] if engine.startswith("vllm") else []
    return _borrowing(python, Path(sys.executable), *lenders, sglang_python())


def in_front(name):
    """A PYTHONPATH that puts the packages of `name`.lock before an interpreter's own."""
    python = _environment(name, [HERE / f"{name}.lock"], lambda site: None)
    return os.pathsep.join([str(ROOT), sysconfig.get_path("purelib", vars={"base": python.parents[1]})])


def variables(**extra):
    """The environment variables under which either interpreter finds this checkout."""
    # Megatron sets these whenever an earlier test builds a model, and would refuse another choice.
    own = {name: value for name, value in os.environ.items() if not re.fullmatch("NVTE_.*_ATTN", name)}
    return {**own, "PYTHONPATH": str(ROOT), **extra}


def vllm_variables(**extra):
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "VLLM_TARGET_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    return variables(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", **on_cpu, **extra)


def _borrowing(python, *lenders):
    """Puts the lenders' packages behind an interpreter's own."""
    ours, *borrowed = (
        sysconfig.get_path("purelib", vars={"base": path.parents[1]}) for path in (python, *lenders)
    )
    link, text = Path(ours, "borrowed.pth"), "\n".join(borrowed)
    if not link.exists() or link.read_text() != text:  # another worker may be reading it
        link.write_text(text)
    return python


def _our_installation():
    """What an editable installation keeps of this checkout: its place, version and engines' entry points."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    points = {group: each for group, each in project["entry-points"].items() if "verl" not in group}
    return repr([str(ROOT), project["version"], points])


def _environment(name, locks, finish, more_inputs=""):
    inputs = "".join(lock.read_text() for lock in locks) + inspect.getsource(finish) + more_inputs
    folder = CACHE / f"{name}-{hashlib.sha256(inputs.encode()).hexdigest()[:12]}"
    python = folder / "bin" / "python"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.mutex").open("w") as mutex:
        fcntl.flock(mutex, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            _run(UV, "venv", "--quiet", "--python", sys.executable, folder)
            for lock in locks:
                _run(
                    UV,
                    "--no-config",
                    "pip",
                    "install",
                    "--quiet",
                    "--python",
                    python,
                    "--no-deps",
                    "-r",
                    lock,
                )
            finish(Path(sysconfig.get_path("purelib", vars={"base": folder})))
            (folder / "complete").touch()
    return python


def _run(*command, **options):
    return subprocess.run([str(part) for part in command], check=True, **options)


def _build_te_binding(site):
    """The binding is C++ without CUDA sources. Unoptimised and merged into two units, it takes minutes."""
    version = next(site.glob("transformer_engine-*.dist-info")).stem.split("-")[1]
    binding = CACHE / f"transformer_engine_torch-{version}-{next(site.glob('torch-*.dist-info')).stem}.so"
    if not binding.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            source = _unpack_source("transformer-engine-torch", version, Path(scratch))
            _compile_binding(source, site).rename(binding)
    shutil.copy(binding, site / "transformer_engine" / "transformer_engine_torch.so")


def _unpack_source(name, version, scratch):
    # Declaring the metadata lets uv find the archive without running its GPU-probing setup script.
    settings = scratch / "uv.toml"
    settings.write_text(f'[[dependency-metadata]]\nname = "{name}"\nversion = "{version}"\n')
    command = [UV, "pip", "compile", "--quiet", "-", "--config-file", settings, "--format", "pylock.toml"]
    lock = _run(*command, input=f"{name}=={version}", capture_output=True, text=True).stdout
    url = tomllib.loads(lock)["packages"][0]["sdist"]["url"]
    archive = httpx.get(url, follow_redirects=True, timeout=300).raise_for_status().content
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(scratch, filter="data")
    return next(path for path in scratch.iterdir() if path.is_dir())


def _compile_binding(source, site):
    includes = [
        *(source / part for part in ("common_headers", "common_headers/common")),
        *(source / part for part in ("common_headers/common/include", "csrc")),
        *(site / part for part in ("torch/include", "torch/include/torch/csrc/api/include")),
        *(
            site / "nvidia" / part
            for part in ("cu13/include", "cu13/include/cccl", "cudnn/include", "nccl/include")
        ),
        sysconfig.get_path("include"),
    ]
    standard = "c++17" if any(site.glob("torch-2.11.*")) else "c++20"  # as each torch's own builds
    flags = [f"-std={standard}", "-O0", "-w", "-fPIC", "-DUSE_C10D_NCCL"]
    flags += ["-DTORCH_EXTENSION_NAME=transformer_engine_torch", *(f"-I{path}" for path in includes)]
    files = sorted((source / "csrc").rglob("*.cpp"))

    def compile_unit(number):
        unit = source / f"unit{number}.cpp"
        unit.write_text("".join(f'#include "{file}"\n' for file in files[number::2]))
        _run("g++", *flags, "-c", unit, "-o", unit.with_suffix(".o"))
        return unit.with_suffix(".o")

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_unit, range(2)))
    libraries = [
        f"-l{name}" for name in ("c10", "c10_cuda", "torch", "torch_cpu", "torch_cuda", "torch_python")
    ]
    _run("g++", "-shared", *objects, f"-L{site / 'torch/lib'}", *libraries, "-o", source / "binding.so")
    return source / "binding.so"


def _add_kernel_placeholder(site):
    """SGLang imports its GPU kernel package even on a CPU. The package is installed for its entry points."""
    _run(UV, "pip", "install", "--quiet", "--python", site.parents[2] / "bin/python", "--no-deps", "-e", ROOT)
    shutil.copy(HERE / "sgl_kernel_placeholder.py", site / "sgl_kernel.py")
