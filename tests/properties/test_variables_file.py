"""`audit`'s reader of launch files: against bash on plain assignments, and against any text at all."""

import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_nvfp4 import InputError
from megatron_nvfp4.audit.frameworks import sampler_launch, trainer_launch
from tests.targets.cases import deep_model, launch_from

A, B = AUDITED = ("NVTE_NVFP4_4OVER6", "NVTE_USE_FAST_MATH")
NAMES = st.sampled_from([A, B, "X", "Xa"])
# Whatever could make bash run something is quoted or escaped. No value can name a command or a path.
_SPECIAL = " ;&()#<=\\'\"$"


def quoted(mark, pieces):
    return st.lists(st.sampled_from(pieces), max_size=3).map(lambda parts: f"{mark}{''.join(parts)}{mark}")


_BOTH = ["a", "1", " ", ";", "&&", " #", "(", "=", "<<a", "$X", "${Xa}", "\\a", "\\\\", "\\\n"]
PIECES = st.one_of(
    st.sampled_from(["a", "1", "1#", "\\\n", "$X", "${Xa}", f"${{{A}}}"]),
    st.sampled_from(_SPECIAL).map("\\{}".format),
    quoted("'", [*_BOTH, '"', "\\"]),
    quoted('"', [*_BOTH, "'", '\\"', "\\$"]),
)
ASSIGNMENTS = st.tuples(NAMES, st.sampled_from(["=", "=", "+="]), st.lists(PIECES, max_size=3).map("".join))
COMMANDS = NAMES.map("unset {}".format) | st.builds(
    lambda start, gap, assignments: start + gap.join(map("".join, assignments)),
    st.sampled_from(["", "  ", "export ", "declare -x "]),
    st.sampled_from([" ", "\t", " \\\n  "]),
    st.lists(ASSIGNMENTS, min_size=1, max_size=3),
)
_COMMENTS = [" # it's", " # X=2", " # so \\", " # cat <<END", f"\n# {A}=2 \\"]
ENDS = st.sampled_from(["\n", "\n\n", "; ", ";", *(f"{comment}\n" for comment in _COMMENTS)])
SCRIPTS = st.lists(st.tuples(COMMANDS, ENDS).map("".join), min_size=1, max_size=5).map("".join)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("launch")


def by_bash(script, folder):
    """The values, and whether on the way one held a `$` or took in a variable from outside the script."""

    def run(*lines):
        command = ["/bin/bash", "--norc", "-ec", "\n".join(lines)]
        return subprocess.run(command, cwd=folder, env={"PATH": str(folder)}, capture_output=True, text=True)

    done = run(script, *(f'printf "%s\\0" "${{{name}-unset}}"' for name in AUDITED))
    assert done.returncode == 0, done.stderr
    traced = run("set -ux", script).stderr
    return done.stdout.split("\0")[:-1], "$" in traced or "unbound variable" in traced


@given(SCRIPTS)
@example(f"{A}=a\n{A}+=1")
@example(f"{A}='$X'")
@example(f'{A}=$X"a"')
@example(f"export X=3 {A}=$X")
@example(f"{A}=1 # so \\\n{B}=1")
@example(f"export {A}=1 # cat <<END")
@example(f"export {A}=1; : <<END\nEND")
@example(f'{A}="a\\\n1"')
def test_assignments_are_read_as_bash_reads_them(folder, script):
    script = f"X=1 Xa=2\n{script}"
    values, open_ended = by_bash(script, folder)
    try:
        env = launch_from(folder, script).env
    except InputError as refusal:
        assert open_ended and "only a shell knows" in str(refusal)
        return
    assert [env.get(name, "unset") for name in AUDITED] == values


_SHELL = [
    *"\n \t=+$`'\"\\#;&(){}[]:,-\0",
    "export ",
    "unset ",
    "-u ",
    "<<END",
    "> f",
    "END",
    "${X}",
    "--bf16 ",
]
_OTHER = ["policy:", "defaults: ", '"env"', '"args"', '"files"', "os.environ", ".update", "import megatron"]
_WORDS = [A, "X", "1", "policy.megatron_cfg.env_vars", "--sglang-", "--train-env-vars ", "--num-layers "]
NOISE = st.lists(st.sampled_from([*_SHELL, *_OTHER, *_WORDS]), max_size=30).map("".join)
# No slash, so that `defaults` names no file outside the folder.
CONTENTS = NOISE | (st.binary() | st.text().map(str.encode)).map(lambda raw: raw.replace(b"/", b""))


@given(CONTENTS, st.sampled_from(["launch.sh", "launch.py"]))
@example('{"X": ' + "1" * 5000 + "}", "launch.sh")
@example('defaults: "a\\0"', "launch.sh")
@example("x" + ".x" * 900 + "()", "launch.py")
@example(f"{{'{A}': 0x{'f' * 5000}}}", "launch.py")
def test_any_file_is_read_or_refused(folder, content, name):
    try:
        launch = launch_from(folder, content, name)
        sides = [launch, trainer_launch(launch), sampler_launch(launch, deep_model())]
    except InputError:
        return
    for side in sides:
        assert all(type(text) is str for text in [*side.words, *(side.env or {}).values()])
