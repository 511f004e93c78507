"""Picks the job out of the commands that a script starts, and says what may not reach it."""

import re
import shlex
from itertools import pairwise

from megatron_nvfp4.audit.launch import AUDITED_FLAG, OTHER_ENGINE, RELEVANT_VARIABLE, Launch, Role
from megatron_nvfp4.audit.shell.commands import Shell, Started
from megatron_nvfp4.audit.shell.state import FROM_INSIDE, Conditions, State, Variable, is_unknown
from megatron_nvfp4.audit.shell.wrappers import PROGRAM, Environment, embedded, relevant
from megatron_nvfp4.errors import InputError

_SERVER = re.compile(r"(^|[ /])(sglang\.launch_server|vllm\.entrypoints\S+|(vllm|sglang) serve)( |$)")
_NAMED_LIKE_A_JOB = re.compile(r"torchrun|deepspeed|train|grpo|ppo|serve|nvfp4 run", re.IGNORECASE)
_SETTING = re.compile(r"--?[a-zA-Z]|\+*\w+\.[\w.]+=|\+\+")
_HOLDS_FLAGS = re.compile(r"(^|\s)(--\w|\+*(policy|actor_rollout_ref)\.\S+=)")
_UNKNOWN_WORD = re.compile(r"\$\{?[\w@*]+(\[[@*]\])?([:\-+=].*)?\}?|\$\((?!\().*\)|`.*`", re.DOTALL)
_NAMED_LIKE_FLAGS = re.compile(r"ARG|FLAG|OPT|EXTRA|OVERRIDE|[@*]", re.IGNORECASE)


def read_script(text: str, launch: Launch, role: Role | None) -> bool:
    """Fills in `launch`, and says whether the script starts a job."""
    state = State(launch)
    shell = Shell(state)
    try:
        shell.run_file(text, launch.source)
    except RecursionError:
        raise InputError(
            f"{state.place}: commands nest past the limit. Does a function call itself?"
        ) from None
    for started in shell.started:
        if RELEVANT_VARIABLE.fullmatch(name := started.command.words[0].rstrip(":")):
            raise InputError(f"{started.place}: {name} has no value here. Write {name}=value, or plain JSON.")
    jobs = [started for started in shell.started if any(_rank(started))]
    if jobs:
        _read_job(jobs, state, role)
    else:
        _read_settings(shell.started, state)
    return bool(jobs)


def _rank(started: Started) -> tuple[bool, ...]:
    """The signs that a command is the job, strongest first."""
    command = started.command
    if _SETTING.match(command.words[0]) or command.words[1:2] == ["-c"]:
        return (False,)
    names = " ".join(word for word in command.words[:6] if not word.startswith("--"))
    runs_code = bool(PROGRAM.fullmatch(command.program) or re.search(r"[/$]|\.sh$", command.words[0]))
    runs_code |= command.program in ("bash", "sh") or "train" in command.program
    runs_code |= bool(OTHER_ENGINE.fullmatch(command.program))
    return (
        any(map(AUDITED_FLAG.match, command.words)) and "convert" not in names,
        runs_code and (bool(_NAMED_LIKE_A_JOB.search(names)) or "ray" in command.launchers),
        runs_code and bool(PROGRAM.fullmatch(command.program)),
        runs_code,
    )


def _read_job(jobs: list[Started], state: State, role: Role | None) -> None:
    launch = state.launch
    last = [job for job in jobs if any(_rank(job)[:2])][-1:] or jobs[-1:]
    servers = [job for job in jobs if _SERVER.search(" ".join(job.command.words[:6]))]
    if servers and role == "sampler":
        jobs = servers
    elif servers and role == "trainer":
        jobs = [job for job in jobs if not _SERVER.search(" ".join(job.command.words[:6]))] or jobs
    best = max(map(_rank, jobs))
    *others, job = (job for job in jobs if _rank(job) == best)
    env = _environment(job, role)
    launch.words, launch.doubts = job.command.words, [*launch.doubts, *job.command.doubts]
    settings = _settings(job)
    if rival := next((other for other in others if _settings(other) != settings), None):
        launch.doubts.append(
            f"{rival.place} and {job.place} start jobs with different settings, and only the second was "
            "audited. Give each job a file of its own."
        )

    held, final, arrived = relevant(job.shell_variables), state.process.variables, relevant(env)
    unexported = [name for name in held if not job.shell_variables[name].exported and name not in arrived]
    late = [name for name in relevant(final) if final[name].step > last[0].step]
    for names, how, remedy in (
        (unexported, "without `export`", "Export them."),
        (late, "after the job has started", "Move them above its command."),
    ):
        if names:
            launch.doubts.append(
                f"{launch.source} sets {', '.join(names)} {how}, so the job lacks them. {remedy}"
            )
    for name, variable in state.process.variables.items():
        if name not in state.names_read and not variable.exported and _holds_audited_flags(variable):
            reference = f'"${{{name}[@]}}"' if isinstance(variable.value, tuple) else f"${name}"
            launch.doubts.append(
                f"{launch.source} fills {name} but never passes it on, so the job lacks its flags. "
                f"Add {reference} to the command."
            )
    _doubt_unknown_words(job, launch)
    _doubt_conditions("flags", job.flags_depend_on - job.conditions, launch)
    _take_variables(env, job.conditions, launch)


def _read_settings(commands: list[Started], state: State) -> None:
    """A file that starts no job is a list of settings, so all its variables and flags count."""
    launch, variables = state.launch, state.process.variables
    env = {name: variable for name, variable in variables.items() if not variable.withdrawn}
    for name, variable in variables.items():
        if not RELEVANT_VARIABLE.fullmatch(name):
            env |= _embedded_in(variable.items, variable.place)
            if name not in state.names_read and any(map(_HOLDS_FLAGS.search, variable.items)):
                launch.words += variable.items if isinstance(variable.value, tuple) else _flags_in(variable)
                _doubt_conditions("flags", variable.flag_conditions, launch)
    for started in commands:
        words = started.command.words
        if _SETTING.match(words[0]) or words[0] == "-":
            launch.words += words
            env |= _embedded_in(words, started.place)
        elif relevant(_environment(started)) != _exported_before(started, variables):
            launch.doubts.append(
                f"{started.place} changes variables for `{words[0]}` alone, which was not taken for the job. "
                "If it is the job, export them."
            )
    for name, (_, body) in state.process.functions.items():
        text = (body.text or b"").decode(errors="replace")
        if name not in state.names_read and (RELEVANT_VARIABLE.search(text) or AUDITED_FLAG.search(text)):
            launch.doubts.append(
                f"{launch.source} never calls {name}, so its settings were not audited. Call it."
            )
    _take_variables(env, frozenset(), launch)


def _exported_before(started: Started, final: Environment) -> dict[str, str]:
    """Without the assignments that stand before the command on its own line."""
    return relevant(
        {
            name: variable
            for name, variable in started.shell_variables.items()
            if variable.exported and (variable.place != started.place or final.get(name) == variable)
        }
    )


def _flags_in(variable: Variable) -> list[str]:
    text = "".join(variable.items).replace("\\\n", " ")
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def _embedded_in(texts: tuple[str, ...] | list[str], place: str) -> Environment:
    return {name: Variable(value, place) for text in texts for name, value in embedded(text).items()}


def _environment(job: Started, role: Role | None = None) -> Environment:
    """miles also takes variables as JSON in a flag, for its trainer alone."""
    texts = [
        word
        for previous, word in pairwise(job.command.words)
        if "{" in word
        and not (role == "sampler" and "--train-env-vars" in (previous, word.partition("=")[0]))
    ]
    return job.command.env | _embedded_in(texts, job.place)


def _settings(job: Started) -> tuple[dict[str, str], set[tuple[str, str]]]:
    pairs = zip(job.command.words, [*job.command.words[1:], ""], strict=False)
    flags = {
        (flag, "" if "=" in flag or value[:2] == "--" else value)
        for flag, value in pairs
        if AUDITED_FLAG.match(flag)
    }
    return relevant(_environment(job)), flags


def _holds_audited_flags(variable: Variable) -> bool:
    return any(map(AUDITED_FLAG.search, variable.items))


def _doubt_unknown_words(job: Started, launch: Launch) -> None:
    words = job.command.words
    unknown = [
        word
        for index, word in enumerate(words)
        if index and _UNKNOWN_WORD.fullmatch(word)
        if _NAMED_LIKE_FLAGS.search(word)
        or not (index == 1 or re.fullmatch(r"-[\w.-]+|serve", words[index - 1]))
    ]
    if unknown:
        launch.doubts.append(
            f"{job.place} gives the job {', '.join(unknown[:5])}, which only a shell knows, so flags in "
            "there were not audited. Give them in --trainer-args or --rollout-args."
        )


def _doubt_conditions(what: str, conditions: Conditions, launch: Launch) -> None:
    if conditions:
        place, _ = max(conditions, key=lambda each: abs(each[1]))
        launch.doubts.append(
            f"{place} has a condition that only a run decides, and the job's {what} depend on it. "
            f"The last value was audited. Remove the condition, or {FROM_INSIDE}"
        )


def _take_variables(env: Environment, certain: Conditions, launch: Launch) -> None:
    for name, variable in env.items():
        if RELEVANT_VARIABLE.fullmatch(name):
            if any(map(is_unknown, variable.items)):
                raise InputError(
                    f"{variable.place}: {name} is '{variable.value}', which only a shell knows. "
                    f"Write its value, or {FROM_INSIDE}"
                )
            _doubt_conditions("variables", variable.conditions - certain, launch)
    launch.env = {name: variable.value for name, variable in env.items() if isinstance(variable.value, str)}
