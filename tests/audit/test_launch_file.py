import cProfile
import subprocess

import pytest

from megatron_nvfp4 import InputError
from megatron_nvfp4.audit import audit
from megatron_nvfp4.audit.frameworks import trainer_launch
from megatron_nvfp4.audit.launch import RELEVANT_VARIABLE
from megatron_nvfp4.audit.launch_files.launch_file import read_launch
from megatron_nvfp4.models import describe_model
from tests.models.configs import small_config
from tests.targets.cases import launch_from

A, B = "NVTE_NVFP4_4OVER6", "NVTE_USE_FAST_MATH"


@pytest.mark.parametrize(
    "text",
    [
        f"{A}=all\n{B}=0",
        f"\ufeff{A}=all\r\n\r\n{B}=0\r\n",
        f"{A}=all\n{B}=0\n".encode("utf-16"),
        f"#!/bin/bash\n# don't {A}=none\nexport {A}='all' {B}=\"0\"  # it's off",
        f'declare -x {A}="all"\ndeclare -x {B}="0"',
        f"{A} = all\n  {B}: '0'",
        f"PS1=it's $me\nOPTS=a b (c\n{A}=all\nTITLE=\"x\nBASH_FUNC_f%%=() "
        f"{{  echo 'a\n}}\n{B}=0\nNAME=O'Neil\"",
        f"HOME=/x\0{A}=all\0{B}=0\0",
        f"{A}=none\nNVTE_NVFP4_DISABLE_RHT=1; unset "
        f"NVTE_NVFP4_DISABLE_RHT\nMODE=all\n{A}=${{MODE}}\n{B}=0\nexport {B}",
        f"{A}=all \\\n  {B}=0 torchrun train.py",
        f"#!/bin/bash\n#SBATCH --export=ALL,{A}=all,{B}=0\nsrun train.sh",
        f"srun --export=ALL,{A}=all,{B}=0 train.sh",
        f'ray job submit --runtime-env-json=\'{{\n "env_vars": {{"{A}": "all",\n "{B}": "0"}}\n}}\'',
        f'RUNTIME="{{\n \\"env_vars\\": {{\\"{A}\\": \\"all\\", \\"{B}\\": \\"0\\"}}\n}}"',
        f'{{"{A}": "all", "{B}": 0}}',
        f"policy:\n  megatron_cfg:\n    env_vars:\n      {A}: all\n      {B}: '0'",
    ],
)
def test_variables_as_people_have_them(text, tmp_path):
    env = trainer_launch(launch_from(tmp_path, text)).env
    assert {name: env[name] for name in env if RELEVANT_VARIABLE.fullmatch(name)} == {A: "all", B: "0"}


@pytest.mark.parametrize(
    "text",
    [
        "python train.py \\\n  --bf16 \\\n  --num-layers=48",
        "N=48\nARGS=(\n  --bf16  # yes\n  # --num-layers 2\n  --num_layers $N\n)",
        'ARGS="--bf16 --num-layers 24"\nARGS+=" \\\n --num-layers 48"',
        'ARGS="\n  --bf16\n  --num-layers 48\n"',
        'echo "${#ARGS[@]}"; [ $# = 0 ] && train --bf16 --num-layers 48',
    ],
)
def test_flags_as_people_have_them(text, tmp_path):
    launch = launch_from(tmp_path, text)
    assert launch.has("--bf16") and launch.number("--num-layers", default=0) == 48


def test_a_nemo_rl_config_inherits_its_defaults(tmp_path):
    (tmp_path / "base.yaml").write_text(f"policy: {{megatron_cfg: {{env_vars: {{{A}: none, {B}: '0'}}}}}}")
    launch = launch_from(
        tmp_path, f"defaults: base.yaml\npolicy: {{megatron_cfg: {{env_vars: {{{A}: all}}}}}}"
    )
    assert trainer_launch(launch).env == {A: "all", B: "0"}


def test_a_file_of_flags_says_nothing_about_variables(tmp_path):
    assert launch_from(tmp_path, "--bf16\n--num-layers 48").env is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"X=1\n{A}=${{MODE:-all}}", ":2: .*only a shell knows"),
        (f"export {A}='all", ":1: a quote is never closed"),
        (f"{A} all", ":1: .*has no value"),
        (f'// mine\n{{\n"{A}": "all"\n}}', ":3: .*plain JSON"),
        ("defaults: launch.sh", "from itself"),
        ("Dear reader", "no variables or flags"),
        ('{"env": ', "not valid JSON"),
        ("A=xxxxxxxxxxxxxxxx\n" + "A=$A$A$A$A\n" * 40, "limit"),
    ],
)
def test_what_cannot_be_read_is_not_skipped(text, expected, tmp_path):
    with pytest.raises(InputError, match=expected):
        launch_from(tmp_path, text)


def test_a_sourced_file_counts_in_its_place(tmp_path):
    (tmp_path / "recipe.sh").write_text(f"export {A}=all {B}=1\nARGS=(\n  --bf16\n)")
    launch = launch_from(tmp_path, f'{A}=none\nsource recipe.sh\n{B}=0\npython train.py "${{ARGS[@]}}"')
    assert (launch.env[A], launch.env[B], launch.has("--bf16"), launch.doubts) == ("all", "0", True, [])
    with pytest.raises(InputError, match="source itself"):
        launch_from(tmp_path, ". launch.sh")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('A=1\nsource "$HERE/recipe.sh"', ":2 sources a file"),
        ("A=1\nsource <(megatron-nvfp4 emit nvfp4-rl --for miles)", ":2 sources a file"),
        ('ARGS=(--bf16)\n# "${ARGS[@]}"\ntorchrun train.py', "fills ARGS but never passes it on"),
        (f"{A}=all\necho ${A}\ntorchrun train.py", f"sets {A} without `export`"),
        (f"set -a\nset +a\nif true; then {A}=all; fi\nvllm serve m", f"sets {A} without `export`"),
        (f"python -m server &\nexport {A}=all\nwait", f"sets {A} after the job has started"),
    ],
)
def test_what_may_not_reach_the_job_is_a_warning(text, expected, tmp_path):
    launch = launch_from(tmp_path, text)
    findings = audit(describe_model(small_config("qwen3_moe")), trainer=launch, rollout=launch).findings
    assert [finding.severity for finding in findings if expected in finding.message] == ["warning"]


@pytest.mark.parametrize(
    "text",
    [
        f"{A}=all python train.py",
        f"{A}=all\nexport {A}\npython train.py",
        f"export {A}=none\n{A}=all\npython train.py",
        f"declare -x {A}=all\npython train.py",
        f"set -ea\n{A}=all\npython train.py",
        f"set -o allexport\n{A}=all\npython train.py",
        f"{A}=all\nenv {A}=${A} python train.py",
        f'VARS=(\n  {A}=all\n)\nenv "${{VARS[@]}}" python train.py',
        f"start() {{\n  python train.py\n}}\nexport {A}=all\nstart",
    ],
)
def test_variables_that_bash_hands_to_the_job_are_not_doubted(text, tmp_path):
    stand_in = f"python() {{ printenv {A}; }}\nenv() {{ command env $1 printenv {A}; }}\n"
    assert subprocess.check_output(["bash", "-c", stand_in + text], text=True) == "all\n"
    assert launch_from(tmp_path, text).doubts == []


def test_a_command_in_the_output_of_env_starts_no_job(tmp_path):
    assert launch_from(tmp_path, f"{A}=all\nSUDO_COMMAND=/usr/bin/env python x.py\nSHLVL=1").doubts == []


def test_a_file_name_is_not_taken_for_flags():
    with pytest.raises(InputError, match="holds no flags"):
        read_launch(None, "settings.sh")


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("X=1\n" * 2**18 + "X", "1,024 KiB"),
        ("cat | " * 20_001 + "cat", "pipes and brackets"),
        ("X=1\n" * 90_000, "parsed pieces"),
        ("f() { f; f; }\nf", "call itself"),
        ("X='" + "a " * 9000 + "'\nfor a in $X; do for b in $X; do :; done; done", "steps"),
    ],
    ids=lambda value: value[:12],
)
def test_a_script_past_a_limit_is_refused(text, limit, tmp_path):
    with pytest.raises(InputError, match=limit):
        launch_from(tmp_path, text)


@pytest.mark.parametrize(
    ("start", "line"), [("", "cat > f <<END\nx\nEND\n"), ("python train.py \\\n", " --a 1 \\\n")]
)
def test_the_work_on_heredocs_and_continued_lines_is_linear(start, line, tmp_path):
    def calls(lines):
        profile = cProfile.Profile()
        profile.runcall(launch_from, tmp_path, f"{start}{line * lines} --bf16")
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(800) < 4.1 * calls(200)


@pytest.mark.parametrize(
    ("command", "arrives", "doubt"),
    [
        ("ray job submit -- python train.py", "all", "do not reach a running Ray cluster"),
        ("ray start --head\nray job submit -- python train.py", "all", None),
        (
            f'ray job submit --runtime-env-json \'{{"env_vars": {{"{A}": "none"}}}}\' -- python train.py',
            "none",
            None,
        ),
        ("docker run --gpus all image python train.py", None, "will not reach the container"),
        (f"docker run -e {A} image python train.py", "all", None),
        ("apptainer exec --cleanenv image.sif python train.py", None, "will not reach the container"),
        ("srun --container-image=x python train.py", "all", None),
        ("srun --export=PATH python train.py", None, "will not reach Slurm's job"),
        ("ssh node python train.py", None, "will not reach the other host"),
        ("mpirun -np 2 python train.py", "all", "do not reach ranks on other nodes"),
        ("nsys profile -o report python train.py", "all", None),
        ("pdsh -w a,b python train.py", "all", "through `pdsh`"),
        ("tmux new -d 'python -m sglang.launch_server --tp 2'", "all", "through `tmux`"),
        ("apt-get install python3 git\npython train.py", "all", None),
    ],
)
def test_what_a_launcher_passes_on(command, arrives, doubt, tmp_path):
    launch = launch_from(tmp_path, f"export {A}=all\n{command}")
    assert launch.env.get(A) == arrives
    assert [doubt in each for each in launch.doubts] == [True] * (doubt is not None)


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        ('ARGS = "--bf16 --fp4-format e2m1"', "uses the flag --bf16"),
        (f'os.environ.pop("{A}")', f"uses the variable {A}"),
        (f'os.environ["{A}"] = "all"\nif x:\n  os.environ["{A}"] = "none"', "another value"),
    ],
)
def test_what_a_python_script_does_besides_is_named(text, doubt, tmp_path):
    assert [doubt in each for each in launch_from(tmp_path, text, "train.py").doubts] == [True]
