"""Runs the manual's examples, each page in a folder with the files that it speaks of."""

import io
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import chdir, redirect_stdout
from pathlib import Path

import pytest
import torch
import yaml

from megatron_nvfp4 import load_recipe
from megatron_nvfp4.cli import main
from megatron_nvfp4.launch.cluster import load_cluster
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.study.simulate.config import load_simulation
from megatron_nvfp4.tasks.prompts import read_prompts
from megatron_nvfp4.tasks.rewards import find_reward
from tests.hosts.test_hosts import ARGUMENTS, SCRIPT, captured
from tests.support.entry_points import offer
from tests.support.manual import NEEDS, PAGES, ROOT, example, examples
from tests.support.models import config_of, layout, megatron_model, save_hugging_face_model
from tests.support.ranks import run_on_ranks
from tests.support.runs import train

pytestmark = pytest.mark.interop

MODELS = ROOT / "configs" / "models"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The files that a page has its reader save, each with a text that picks out its example.
SAVED = {
    "README": {"mine.yaml": '"0-1"'},
    "recipes": {"mine.yaml": '"0-1"'},
    "slurm": {"mine.yaml": "extends: slurm"},
    "tutorial": {
        "my.jsonl": '{"prompt"',
        "granite.yaml": "extends: granite-cpu",
        "mine.yaml": '"0-1"',
        "cluster.yaml": "extends: slurm",
    },
}
SHORT = ["steps=3", "sorting.warmup_steps=0", "rollout.prompts_per_step=2", "rollout.max_new_tokens=4"]
# What is too slow to run twice, or needs a server, and the file that runs it.
RUN_BY = {
    "make demo": "tests/rl/test_learning.py",
    "make test": ".ci/run",
    "make install": ".ci/run",
    "source .venv/bin/activate": ".ci/run",
    "python -m pip install ./examples/custom_rule": "tests/interop/test_examples.py",
    "megatron-nvfp4 plan examples/custom_rule": "tests/interop/test_examples.py",
    "pip install": "tests/interop/test_install.py",
    "megatron-nvfp4 launch tiny --cluster local": "tests/interop/test_slurm.py",
    "megatron-nvfp4 job status": "tests/interop/test_slurm.py",
    "from megatron_nvfp4 import apply_recipe\nfrom megatron_nvfp4.sync": "tests/interop/test_sglang.py",
}


@pytest.fixture(scope="module")
def supplies(tmp_path_factory):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("supplies")
    model = save_hugging_face_model(folder / "MODEL", "qwen3_moe", vocab_size=272, num_hidden_layers=8)
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(["a b"], vocab_size=257, special_tokens=["<end>"], show_progress=False)
    template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    saved = PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token="<end>", chat_template=template
    )
    saved.save_pretrained(model)
    run_on_ranks(1, train, folder / "RUN", "steps=4")
    return folder


def furnish(page, folder, supplies):
    """Small stand-ins, under the names of the user's files and of the large models."""
    links = {
        "sync-and-export": {"Qwen/Qwen3-30B-A3B": "MODEL", "runs/first": "RUN"},
        "probe": {GRANITE: "MODEL"},
        "tutorial": {GRANITE: "MODEL"},
    }
    for name, target in ({"MODEL": "MODEL", "RUN": "RUN"} | links.get(page, {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(supplies / target)
    if page == "recipes":
        (folder / "Qwen/Qwen3-30B-A3B").mkdir(parents=True)
        shutil.copy(MODELS / "qwen3-30b-a3b.json", folder / "Qwen/Qwen3-30B-A3B/config.json")
    shutil.copy(SCRIPT, folder / "pretrain_gpt.py")
    files = {
        "my.jsonl": example("data-and-rewards", '{"prompt"'),
        "sample.txt": PAGES["numerics"].read_text(),
        "other.txt": PAGES["slurm"].read_text(),
        "probe.json": '{"version": 1, "recipes": {"nvfp4-rl": {"mismatch_kl": 0.005, "mismatch_gap": 0.05}}}',
        "trainer.env": emitted("megatron", folder),
        "rollout.env": re.sub(r".*USE_256.*\n", "", emitted("sglang", folder)),
    }
    files |= {name: example(page, text) for name, text in SAVED.get(page, {}).items()}
    for name, text in files.items():
        if name in PAGES[page].read_text():
            (folder / name).write_text(text)


def emitted(target, folder):
    """The variables alone."""
    with redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit, match="0"):
        main(["emit", "nvfp4-rl", "--model", str(folder / "MODEL"), "--for", target, "--json"])
    return "".join(f"{name}={value}\n" for name, value in yaml.safe_load(output.getvalue())["env"].items())


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_the_examples_of_a_page(page, tmp_path, supplies):
    furnish(page, tmp_path, supplies)
    listed = [one for one in examples(page) if one.commands() or not run_elsewhere(one.text)]
    for one in listed:
        script = []
        for line, shown in one.commands():
            if NEEDS.search(line) or run_elsewhere(line):
                continue
            if re.match(r"(megatron-nvfp4|torchrun) [^<>$]*$", line):
                run_command(tmp_path, shlex.split(line, comments=True), shown)
            else:
                script.append(line)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(
            ["bash", "-ec", "\n".join(script)], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True
        )
    run_on_ranks(1, run_code_and_files, page, tmp_path, [one for one in listed if not one.commands()])


def run_elsewhere(text):
    runners = [runner for start, runner in RUN_BY.items() if text.startswith(start)]
    assert all((ROOT / runner).exists() for runner in runners)
    return bool(runners)


def run_command(folder, words, shown):
    ranks = 1
    if words[0] == "torchrun":
        assert words[1:5:2] + words[4:5] == ["--nproc-per-node", "-m", "megatron_nvfp4"]
        ranks, words = min(int(words[2]), 2), words[4:]
    if words[1] in ("train", "ablate"):
        words += [word for setting in SHORT for word in ("--set", setting)]
    if words[-1] == "ARGS":
        words[-1:] = ARGUMENTS
    code, _, output = run_on_ranks(ranks, captured, main_in, folder, words[1:])[0]
    assert code == shown.startswith("error:"), f"{words}\n{output}"
    assert not shown or output.split() == shown.split()


def main_in(folder, arguments):
    with chdir(folder):
        main(arguments)


def run_code_and_files(page, folder, listed):
    """In order, so that a file can use what the code before it registered."""
    os.chdir(folder)
    for one in listed:
        if one.language == "python":
            run_python(one.text)
        elif one.language == "text":
            assert one.text.split() == run_python(example("README", "apply_recipe(model")).split()
        else:
            file = folder / f"example.{one.language}"
            file.write_text(one.text)
            {"yaml": read_yaml, "toml": read_entry_points, "json": read_prompts}[one.language](file)


def run_python(text):
    source = "\n".join(line for line in text.splitlines() if not NEEDS.search(line))
    with layout(), redirect_stdout(io.StringIO()) as output, pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("megatron_nvfp4"), "handlers", [logging.StreamHandler(output)])
        patch.setattr(logging.getLogger("megatron_nvfp4"), "propagate", False)
        chunks = megatron_model(read_model_config(MODELS / "tiny.json"))
        tokens = torch.ones(1, 16, dtype=torch.long)
        names = {
            "model": chunks,
            "chunks": chunks,
            "forward_backward": lambda _: chunks[0](tokens, None, None).sum().backward(),
            "optimizer": torch.optim.SGD(chunks[0].parameters(), lr=0.1),
        }
        exec(source, names)
    return output.getvalue()


def read_yaml(file):
    content = yaml.safe_load(file.read_text())
    if "rules" in content:
        assert any(
            precision.quantized
            for precision in plan_model(load_recipe(file), describe_model("MODEL")).precisions()
        )
    elif "sizes" in content:
        file.rename("my_moe.yaml")
        os.environ["MEGATRON_NVFP4_FAMILIES"] = str(file.parent)
        config = config_of("qwen3_moe") | {"model_type": "my_moe", "moe_every": 2, "shared_size": 64}
        shared = {
            linear.layer for linear in describe_model(config).linears if ".mlp.shared_mlp." in linear.name
        }
        assert shared == {0, 2}
    elif "policy" in content:  # NeMo-RL cannot be installed here
        module, _, name = content["policy"]["worker_extension_cls_fqn"].rpartition(".")
        assert f"class {name}(" in (ROOT / f"{module.replace('.', '/')}.py").read_text()
        load_recipe(content["policy"]["megatron_cfg"]["env_vars"]["MEGATRON_NVFP4_RECIPE"])
    else:
        readers = {"slurm": load_cluster, "qwen3-30b-a3b": load_simulation, "granite-cpu": load_run_config}
        readers[content["extends"]](str(file))


def read_entry_points(file):
    [(group, offered)] = tomllib.loads(file.read_text())["project"]["entry-points"].items()
    [(name, target)] = offered.items()
    offer(Path("site"), group, name, target)
    Path("site", "my_package.py").write_text(
        "def short(response, label): return -len(response)\n"
        "def every(site, layout, step): return site.layer % step == 0\n"
    )
    if group.endswith("rewards"):
        sys.path.append("site")
        assert find_reward(name)("four", "") == -4
        return
    Path("every.yaml").write_text(example("recipes", "{rule: every"))
    command = [sys.executable, "-m", "megatron_nvfp4", "plan", "every.yaml", "--model", "MODEL"]
    shown = subprocess.run(command, env=os.environ | {"PYTHONPATH": "site"}, capture_output=True, text=True)
    assert "where every" in " ".join(shown.stdout.split()), shown.stderr
