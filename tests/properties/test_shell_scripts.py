"""Seeded scripts run under the real Bash, with a `python` that reports what it was started with."""

import random
import subprocess

import pytest

from megatron_nvfp4 import InputError
from tests.targets.cases import launch_from

AUDITED = ("NVTE_NVFP4_4OVER6", "NVTE_USE_FAST_MATH")
_PYTHON = (
    "#!/bin/sh\nprintf '%s\\0' " + " ".join(f'"${{{name}-unset}}"' for name in AUDITED) + ' "$@" > job\n'
)
# A, B: audited variables. V, W: values. S, T: statements. C: a condition. N: a new name. F: a new file.
_SIMPLE = [
    "@A=@V", "export @A=@V", "export @A", "export -n @A", "unset @A", "unset -v @A @B", "declare -x @A=@V",
    "declare +x @A", "typeset -x @A=@V", "@A=@V @B=@W", "export @A=@V @B=@W", "@A+=@V", "X=@V", "set -a",
    "set +a", "set -o allexport", "@A=@V true", "@A=@V env true", "@A=@V date", "echo export @A=@V",
    "eval export @A=@V", "eval 'export @A=$X'", 'eval "@A=none; export @B=all"', ": ${Y:=@V}", "Y=@V",
    "command export @A=@V", "builtin unset @A", "export \\\n  @A=@V", 'export "@A=all"', "env @A=@V date",
    "ARGS+=(--num-layers @V)", "ARGS=(--bf16)", "ARGS=(\n  --fp4-format e2m1  # it's 4-bit\n  # --bf16\n)",
    'OPTS="$OPTS --fp8-format e4m3"', "OPTS=", "echo --fp4-param-gather", "export @A=@V > /dev/null 2>&1",
    "Z=$(export @A=@V)", "export @A=`echo all`",
]  # fmt: skip
_COMPOUND = [
    "( @S )", "{ @S; }", "{ @S; @T; }", "if @C; then @S; fi", "if @C; then @S; else @T; fi",
    "if @C\nthen\n  @S\nelif @C; then @T\nfi", "@C && @S", "@C || @S", "@C && @S || @T", "@S | cat",
    "true | @S", "{ @S; } > /dev/null", "{ @S & wait; }", "for X in none all; do @S; done",
    "for X in 0 1; do @S; @C && break; @T; done", "while false; do @S; done", "{ @N() { @S; }; @N; }",
    "@N() { @S; }", "{ function @N { local @A=@V; @S; }; @N; }", "{ @N() { @C && return; @S; }; @N; }",
    "{ @N() { @S; }; @A=@V @N; }", "case $X in all|1) @S;; n*) @T;; *) :;; esac", "source @F", ". ./@F",
    "bash @F", "if @C; then source @F; fi", "{ cat <<END\n@A=none\nexport @B=1\nEND\n}",
    "{ cat > @N.txt <<'END'\nunset @A\nEND\n}", "{ : <<-END\n\texport @A=none\n\tEND\n}",
    "{ bash <<'END'\nexport @A=none\nEND\n}", "{ source /dev/stdin <<< 'export @A=1'; }",
]  # fmt: skip
_VALUES = ["all", "none", "1", "'0'", '"a b"', "$X", '"${X}"', "${Y:-weights}", "$(echo all)", "a\\ b", "''"]
_CONDITIONS = [
    "true", "false", "! false", '[ "$X" = all ]', "[[ $X == n* ]]", '[ -z "$Y" ]', 'test -n "$X"',
    '[[ -n $Y && "$X" != 1 ]]',
]  # fmt: skip
_UNDECIDED = ["[ -e /bin/sh ]", "[ -e /no/file ]", "grep -qs x /no/file", '[ -n "$FROM_OUTSIDE" ]']
_JOBS = [
    "@J", "@A=@V @J", "env @A=@V @J", "env -i PATH=$PATH @J", "env -i PATH=$PATH @A=@V @J", "env -u @A @J",
    "echo go | @J", "@J | cat", "@J 2>&1 | tee log", "exec @J", "( @S; @J )", "@J &\nwait", "nohup @J",
    "timeout 9 @J", "{ @N() { local @A=@V; @J; }; @N; }", "bash -c 'export @A=1; python t.py --bf16'",
    "@J <<END\n@A=none\nEND", "@J > log --fp4-recipe nvfp4", "true && @J # --bf16", "eval python t.py $OPTS",
    "@J\nexport @A=@V", "command @J", "time @J",
]  # fmt: skip
_COMMANDS = ['python t.py "${ARGS[@]}" $OPTS', "python t.py \\\n  --bf16 \\\n  --num-layers=@V ${ARGS[*]}"]


class Writer:
    def __init__(self, seed, folder, conditions):
        self.random, self.folder, self.conditions, self.count = random.Random(seed), folder, conditions, 0

    def script(self):
        statements = [self.statement(2) for _ in range(self.random.randint(1, 6))]
        lines = [statement + self.random.choice(["\n", "; ", "  # don't\n"]) for statement in statements]
        start = f"X=all Y= OPTS= ARGS=()\nunset {' '.join(AUDITED)}\n"
        return start + "".join(lines) + self.fill(self.random.choice(_JOBS), 1) + "\n"

    def statement(self, depth):
        compound = depth and self.random.random() < 0.5
        return self.fill(self.random.choice(_COMPOUND if compound else _SIMPLE), depth)

    def fill(self, template, depth):
        self.count += 1
        name, choice = f"f{self.count}", self.random.choice

        def file():
            (self.folder / f"{name}.sh").write_text(f"{self.statement(depth - 1)}\n{self.statement(0)}\n")
            return f"{name}.sh"

        parts = {
            **dict.fromkeys("AB", lambda: choice(AUDITED)),
            **dict.fromkeys("VW", lambda: choice(_VALUES)),
            **dict.fromkeys("ST", lambda: self.statement(depth - 1)),
            "C": lambda: choice(self.conditions),
            "J": lambda: self.fill(choice(_COMMANDS), 0),
            "N": lambda: name,
            "F": file,
        }
        first, *rest = template.split("@")
        return first + "".join(
            parts[piece[0]]() + piece[1:] if piece[0] in parts else f"@{piece}" for piece in rest
        )


def both_readings(seed, folder, conditions):
    """What Bash starts the job with, what audit takes it to, and audit's doubts."""
    (folder / "python").write_text(_PYTHON)
    (folder / "python").chmod(0o755)
    (folder / "job").unlink(missing_ok=True)
    script = Writer(seed, folder, conditions).script()
    (folder / "launch.sh").write_text(script)
    done = subprocess.run(
        ["/bin/bash", "launch.sh"],
        cwd=folder,
        env={"PATH": f"{folder}:/usr/bin:/bin"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    assert (folder / "job").exists(), (script, done.stderr)
    real = (folder / "job").read_text().split("\0")[:-1]
    try:
        launch = launch_from(folder, script)
    except InputError as refusal:
        return script, real, None, [str(refusal)]
    read = [(launch.env or {}).get(name, "unset") for name in AUDITED] + launch.words[1:]
    return script, real, read, launch.doubts


SEEDS = [range(100), pytest.param(range(100, 700), marks=pytest.mark.long)]


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
@pytest.mark.parametrize("decided", [True, False])
def test_a_script_is_read_as_bash_runs_it_or_audit_says_that_only_a_run_can_tell(decided, seeds, tmp_path):
    misread = 0
    for seed in seeds:
        script, real, read, doubts = both_readings(seed, tmp_path, _CONDITIONS if decided else _UNDECIDED)
        misread += read != real
        assert read == real or any("only a" in doubt for doubt in doubts), f"seed {seed}\n{script}\n{doubts}"
    # Even with plain conditions, `&&` and `||` now and then follow a program, whose status is unknown.
    assert misread <= len(seeds) // 100 if decided else misread > 0
