"""Decides what a command is: a function, a builtin, more shell to follow, or a program to note."""

import re
from dataclasses import dataclass, replace

from megatron_nvfp4.audit.launch import RELEVANT_VARIABLE
from megatron_nvfp4.audit.shell.builtins import BUILTINS, Status
from megatron_nvfp4.audit.shell.control import Interpreter, Leave, left_by
from megatron_nvfp4.audit.shell.state import FROM_INSIDE, Conditions, Process, State, Variable, is_unknown
from megatron_nvfp4.audit.shell.syntax import Script
from megatron_nvfp4.audit.shell.wrappers import PROGRAM, SHELLS, Command, Unwrapper
from megatron_nvfp4.errors import InputError

MAX_NESTED_FILES = 32
_SBATCH_EXPORT = re.compile(r"^#SBATCH\s.*--export[=\s]\s*[\"']?([^\s\"']+)", re.MULTILINE)
_SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".sub")
_JOB = re.compile(r"(^|[\s/])((python[\d.]{0,9}|torchrun|deepspeed) +(-|\S{1,200}\.py)|(vllm|sglang) serve )")
# Their arguments may name a flag or a variable without setting it.
_UTILITIES = re.compile(
    r"[ef]?grep|sed|awk|ls|rm|cp|mv|ln|find|tar|p?kill|pgrep|ps|which|type|printenv|git|pip3?|curl|wget|chmod"
    r"|touch|head|tail|wc|tr|cut|sort|date|seq|hostname|nvidia-smi|scontrol|module|hf|huggingface-cli|wandb"
)


@dataclass(frozen=True)
class Started:
    command: Command
    place: str
    conditions: Conditions
    flags_depend_on: Conditions
    shell_variables: dict[str, Variable]
    """The audited ones that the shell held, exported or not."""
    step: int


def _hides_a_job(command: Command) -> bool:
    is_launcher = re.match(r"\w", command.program) and not PROGRAM.fullmatch(command.program)
    return bool(is_launcher and _JOB.search(" ".join(command.words[1:])))


class Shell:
    def __init__(self, state: State) -> None:
        self.state = state
        self.started: list[Started] = []
        self._unwrapper = Unwrapper(state)
        self._depth = 0
        self._launchers: tuple[str, ...] = ()
        self._conditions_on_entry: list[Conditions] = []

    def run_file(self, text: str, source: str) -> Status:
        """As a process of its own."""
        for listed in _SBATCH_EXPORT.findall(text)[-1:]:
            self.state.process.variables = self._unwrapper.slurm_export(self.state.process.variables, listed)
        return self._run_text(text, source, "exit", "return", "break", "continue")

    def _run_text(self, text: str, source: str, *ended_by: str) -> Status:
        state = self.state
        if self._depth > MAX_NESTED_FILES:
            raise InputError(
                f"{state.place}: files nest deeper than the limit of {MAX_NESTED_FILES}. "
                "Does one source itself?"
            )
        state.spend(1 + len(text) // 8 * bool(self._depth))
        script = Script(text, source, numbered=source != state.place or not self._depth)
        if error := script.first_error():
            state.place = script.place(error)
            if RELEVANT_VARIABLE.search(script.line_of(error)) and not self._depth:
                raise InputError(f"{state.place}: a quote is never closed, or this is not Bash. Correct it.")
            state.doubt(f"cannot be parsed as Bash, so settings may be missing. Correct it, or {FROM_INSIDE}")
        self._depth += 1
        try:
            with left_by(state, *ended_by) as left:
                status = Interpreter(state, script, self._execute).run(script.root)
        finally:
            self._depth -= 1
        return left[-1] if left else status

    def _execute(self, words: list[str], *, functions: bool = True) -> Status:
        state, name = self.state, words[0]
        if functions and name in state.process.functions:
            return self._call(words)
        if name in ("command", "builtin", "exec", "time") and not {"-v", "-V"} & {*words[1:2]}:
            if name == "exec" and words[1:2] == ["-c"]:
                words = [name, "env", "-i", *words[2:]]
            rest = words[1 + (words[1:2] in (["-p"], ["--"])) :]
            status = self._execute(rest, functions=name == "time") if rest else True
            return self._leave(["exit"]) if name == "exec" and rest else status
        if name in ("exit", "return", "break", "continue"):
            return self._leave(words)
        if name == "eval":
            return self._evaluate(" ".join(words[1:]))
        if name in ("source", "."):
            return self._source(words)
        if name in BUILTINS:
            return BUILTINS[name](state, words)
        if not (_UTILITIES.fullmatch(name) or name == "command"):
            self._start(words)
        state.output.append("$(output)")
        return None

    def _leave(self, words: list[str]) -> Status:
        """Under an undecided condition, the rest is followed as well."""
        state = self.state
        on_entry = self._conditions_on_entry[-1:] if words[0] == "return" else []
        if state.conditions <= (on_entry[0] if on_entry else frozenset()):
            code = "".join(words[1:2])
            raise Leave(words[0], code == "0" if code.isdigit() else None)
        if words[0] != "exit":
            state.skips_the_rest()
        return None

    def _call(self, words: list[str]) -> Status:
        state = self.state
        interpreter, body = state.process.functions[words[0]]
        state.names_read.add(words[0])
        outer, state.process.arguments = state.process.arguments, words[1:]
        self._conditions_on_entry.append(state.conditions)
        try:
            with state.scope(), left_by(state, "return") as left:
                status = interpreter.run(body)
        finally:
            state.process.arguments = outer
            self._conditions_on_entry.pop()
        return left[-1] if left else status

    def _evaluate(self, text: str) -> Status:
        if re.search(r"(^|[;&|\n])[ \t]*[$`]", text) and not re.match(
            r"\s*\$\((conda|\S*mamba|pyenv) ", text
        ):
            self.state.doubt(f"evaluates text that only a shell knows. Write it out, or {FROM_INSIDE}")
        return self._run_text(text, self.state.place)

    def _source(self, words: list[str]) -> Status:
        state, name = self.state, "".join(words[1:2])
        text = state.input if name == "/dev/stdin" else state.file_text(name)
        if text is None or text.startswith("$("):
            state.doubt(
                "sources a file that cannot be found without a shell, so what it sets is missing here. "
                f"Write its path, or {FROM_INSIDE}"
            )
            return True
        outer = state.process.arguments
        state.process.arguments = words[2:] or outer
        status = self._run_text(text, str(state.locate(name) or name), "return")
        state.process.arguments = outer if words[2:] else state.process.arguments
        return status is not False

    def _start(self, words: list[str]) -> None:
        state = self.state
        command = Command(words, state.environment(), state.process.doubts, self._launchers)
        command = self._unwrapper.innermost(command)
        if command.program in SHELLS or command.program.endswith(_SCRIPT_SUFFIXES):
            if self._start_shell(command):
                return
            doubt = (
                f"{state.place} starts a script that cannot be found without a shell. Audit that script too."
            )
            command = replace(command, doubts=(*command.doubts, doubt))
        elif _hides_a_job(command):
            state.doubt(
                f"starts a job through `{command.program}`, which audit does not follow, so its variables "
                f"and flags may differ from those audited. Leave that program out, or {FROM_INSIDE}"
            )
        if command.words:
            held = {k: v for k, v in state.process.variables.items() if RELEVANT_VARIABLE.fullmatch(k)}
            self.started.append(
                Started(command, state.place, state.conditions, state.flags_depend_on, held, state.steps)
            )

    def _start_shell(self, command: Command) -> bool:
        state, words, options = self.state, command.words, ""
        if command.program in SHELLS:
            words = words[1:]
            while words and words[0].startswith("-"):
                options += words[0] * (not words[0].startswith("--"))
                words = words[2 if words[0].endswith("o") else 1 :]
        text, source, arguments = state.input, state.place, words
        if "c" in options:
            text, arguments = "".join(words[:1]), words[2:]
        elif words and "s" not in options:
            text, arguments = state.file_text(words[0]), words[1:]
            source = str(state.locate(words[0]) or words[0])
        if text is None or (is_unknown(text[:1]) and " " not in text):
            return False
        place, launchers, self._launchers = state.place, self._launchers, command.launchers
        with state.subshell():
            state.process = Process(
                variables=dict(command.env),
                functions=state.process.functions,
                arguments=arguments,
                folder=state.process.folder,
                exports_all="a" in options,
                doubts=command.doubts,
            )
            self.run_file(text, source)
        state.place, self._launchers = place, launchers
        return True
