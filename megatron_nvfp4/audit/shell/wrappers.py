"""Programs that start another program, and what each does to the variables on the way."""

import re
from dataclasses import dataclass, replace
from pathlib import PurePath

from megatron_nvfp4.audit.launch import RELEVANT_VARIABLE
from megatron_nvfp4.audit.shell.state import ASSIGNMENT, FROM_INSIDE, State, Variable, is_unknown
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.yaml import parse_yaml

type Environment = dict[str, Variable]

SHELLS = ("bash", "sh", "dash", "zsh")
PROGRAM = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|vllm|sglang|megatron-nvfp4|.*\.py")
EMBEDDED = re.compile(
    rf"""(?<!\w)(?P<name>{RELEVANT_VARIABLE.pattern})(?:["']?:\s*|=)["']?(?P<value>\$\{{\w+\}}|[^"',}}\s]*)"""
)
_TRANSPARENT = (
    *("nohup", "time", "timeout", "nice", "ionice", "stdbuf", "setsid", "numactl", "taskset", "nsys"),
    *("uv", "conda", "mamba", "micromamba", "poetry", "pixi"),
)
_CONTAINERS = ("docker", "podman", "nerdctl", "kubectl", "enroot")
_IMAGES = ("apptainer", "singularity")
_WRAPPERS = ("env", "sudo", "ssh", "srun", "sbatch", "mpirun", "mpiexec", "ray", "xargs")
_STARTS_COMMAND = (*SHELLS, *_TRANSPARENT, *_CONTAINERS, *_IMAGES, *_WRAPPERS)
_SSH_OPTIONS_WITH_VALUES = re.compile(r"-[bcDeEFiJlLmoOpRSwW]")


@dataclass(frozen=True)
class Command:
    words: list[str]
    env: Environment
    doubts: tuple[str, ...] = ()
    launchers: tuple[str, ...] = ()

    @property
    def program(self) -> str:
        return PurePath(self.words[0]).name if self.words else ""


def relevant(env: Environment) -> dict[str, str]:
    return {
        name: variable.value
        for name, variable in env.items()
        if isinstance(variable.value, str) and RELEVANT_VARIABLE.fullmatch(name)
    }


def embedded(text: str) -> dict[str, str]:
    """Ray and miles take variables as JSON. NeMo-RL's and verl's overrides are read with their other keys."""
    if re.match(r"\+*\w+\.[\w.]+=", text):
        return {}
    return {match["name"]: match["value"] for match in EMBEDDED.finditer(text)}


class Unwrapper:
    def __init__(self, state: State) -> None:
        self._state = state
        self._ray_started_with: dict[str, str] = {}

    def innermost(self, command: Command) -> Command:
        while command.program in _STARTS_COMMAND and command.program not in SHELLS:
            self._state.spend(len(command.words) // 10 + len(command.env) // 20)
            outer = replace(command, launchers=(*command.launchers, command.program))
            command = self._unwrap(outer)
        return command

    def slurm_export(self, env: Environment, listed: str) -> Environment:
        items = listed.split(",")
        return self._with(env if "ALL" in items else {}, items, env)

    def _unwrap(self, command: Command) -> Command:
        program = command.program
        if program == "env":
            return self._env(command)
        if program == "ssh":
            return self._ssh(command)
        own, rest = _split(command.words)
        inner, env = replace(command, words=rest), command.env
        if program == "ray":
            return self._ray(inner, own)
        if program in ("srun", "sbatch"):
            rest = ["bash", "-c", *wrapped] if (wrapped := _values(command.words, "--wrap")[-1:]) else rest
            for listed in _values(own, "--export")[-1:]:
                inner = self._only(
                    inner, self.slurm_export(env, listed), "Slurm's job", "Add ALL to --export."
                )
            return replace(inner, words=rest or ["bash"] * (program == "sbatch"))
        if program in ("mpirun", "mpiexec"):
            passed = self._with({}, _values(own, "-x"), env)
            return self._perhaps(inner, passed, {}, "ranks on other nodes", "Name each with -x.")
        if program == "sudo":
            kept = env if {"-E", "--preserve-env"} & {*own} else {}
            return self._only(inner, self._with(kept, own, {}), "what sudo starts", "Pass -E.")
        if program in _CONTAINERS or program in _IMAGES:
            return self._container(inner, own, program)
        if program == "xargs":
            return replace(inner, words=rest and [*rest, "${XARGS}"])
        return inner

    def _env(self, command: Command) -> Command:
        env, words, index = dict(command.env), command.words, 1
        while index < len(words):
            word = words[index]
            if word in ("-", "--ignore-environment") or re.fullmatch(r"-[0v]*i[0v]*", word):
                env = {}
            elif word.startswith(("-u", "--unset")):
                index += word in ("-u", "--unset")
                env.pop(re.sub(r"^(-u|--unset=)", "", "".join(words[index : index + 1])), None)
            elif word in ("-C", "--chdir"):
                index += 1
            elif word in ("-S", "--split-string"):
                words = [
                    *words[: index + 1],
                    *"".join(words[index + 1 : index + 2]).split(),
                    *words[index + 2 :],
                ]
            elif ASSIGNMENT.match(word):
                env |= self._with({}, [word], {})
            elif is_unknown(word) and word[0] in "$`" and "/" not in word and index + 1 < len(words):
                doubt = f"{self._state.place} gives {word} to `env`, and only a shell knows it. Write it out."
                command = replace(command, doubts=(*command.doubts, doubt))
            elif not word.startswith("-"):
                break
            index += 1
        return replace(command, words=words[index:], env=env)

    def _ssh(self, command: Command) -> Command:
        index, words = 1, command.words
        while index < len(words) and words[index].startswith("-"):
            index += 2 if _SSH_OPTIONS_WITH_VALUES.fullmatch(words[index]) else 1
        remote = ["bash", "-c", " ".join(words[index + 1 :])] if words[index + 1 :] else ["bash"]
        return self._only(replace(command, words=remote), {}, "the other host", "Set them in its command.")

    def _container(self, inner: Command, own: list[str], program: str) -> Command:
        env = inner.env
        if program in _IMAGES:
            clean = {"-e", "--cleanenv", "-C", "--containall"} & {*own}
            prefix = f"{program.upper()}ENV_"
            passed = {} if clean else dict(env)
            passed |= {name.removeprefix(prefix): env[name] for name in env if name.startswith(prefix)}
            items = [item for listed in _values(own, "--env") for item in listed.split(",")]
        else:
            passed, items = {}, _values(own, "-e", "--env")
        for name in _values(own, "--env-file"):
            if (text := self._state.file_text(name)) is None:
                inner = self._unread(inner, name)
            items = [*map(str.strip, (text or "").split("\n")), *items]
        if not inner.words and {"run", "exec", "start"} & {*own}:
            inner = replace(inner, words=["./entrypoint", *own[1:]])
        return self._only(inner, self._with(passed, items, env), "the container", "Pass each with --env.")

    def _ray(self, inner: Command, own: list[str]) -> Command:
        if "start" in own:
            self._ray_started_with = relevant(inner.env)
        if "submit" not in own:
            return replace(inner, words=[])
        listed: dict[str, str] = {}
        for name in _values(own, "--runtime-env"):
            if (text := self._state.file_text(name)) is None:
                inner = self._unread(inner, name)
                continue
            found = parse_yaml(text, name, allow_blank_values=True).data.get("env_vars") or {}
            if not isinstance(found, dict):
                raise InputError(f"{name}: env_vars must be a mapping of variables to values.")
            listed |= {key: str(value) for key, value in found.items()}
        for text in _values(own, "--runtime-env-json"):
            listed |= embedded(text)
            if text.startswith(("$", "`")):
                inner = self._unread(inner, text)
        passed = self._with({}, [f"{name}={value}" for name, value in listed.items()], {})
        remedy = "List them under env_vars in --runtime-env-json."
        if not inner.words:
            inner = replace(inner, words=["./entrypoint"])
        elif len(inner.words) == 1 and " " in inner.words[0]:
            inner = replace(inner, words=["bash", "-c", *inner.words])
        return self._perhaps(inner, passed, self._ray_started_with, "a running Ray cluster", remedy)

    def _with(self, env: Environment, items: list[str], source: Environment) -> Environment:
        """Each item is NAME=value, or a NAME whose value `source` has."""
        state, result = self._state, dict(env)
        for item in items:
            if assignment := ASSIGNMENT.fullmatch(item):
                result[assignment["name"]] = Variable(
                    assignment["value"], state.place, exported=True, conditions=state.depends_on
                )
            elif item in source:
                result[item] = source[item]
        return result

    def _only(self, command: Command, passed: Environment, where: str, remedy: str) -> Command:
        if lost := [name for name in relevant(command.env) if name not in passed]:
            doubt = f"{self._state.place}: {', '.join(lost)} will not reach {where}. {remedy}"
            command = replace(command, doubts=(*command.doubts, doubt))
        return replace(command, env=passed)

    def _perhaps(
        self, command: Command, passed: Environment, there: dict[str, str], where: str, remedy: str
    ) -> Command:
        exported = relevant(command.env)
        if lost := [name for name in exported if name not in passed and there.get(name) != exported[name]]:
            doubt = (
                f"{self._state.place}: exported variables do not reach {where}, and {', '.join(lost)} "
                f"were audited as if they did. {remedy}"
            )
            command = replace(command, doubts=(*command.doubts, doubt))
        kept = self._with(
            {}, [f"{name}={value}" for name, value in there.items() if name not in exported], {}
        )
        return replace(command, env=command.env | kept | passed)

    def _unread(self, command: Command, name: str) -> Command:
        doubt = (
            f"{self._state.place} takes variables from {name}, which cannot be found without a shell. "
            f"Write them out, or {FROM_INSIDE}"
        )
        return replace(command, doubts=(*command.doubts, doubt))


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """A wrapper's own words, and the command that it starts, without knowing each wrapper's options."""
    for index, word in enumerate(words[1:], 1):
        name = PurePath(word).name
        if word == "--":
            return words[:index], words[index + 1 :]
        is_name = words[index - 1] in ("-J", "--job-name", "--name", "-n", "--with", "--extra", "--python")
        known = (
            name in _STARTS_COMMAND or PROGRAM.fullmatch(name) or name.endswith((".sh", ".sbatch", ".slurm"))
        )
        if known and not (is_name or word.startswith("-") or "=" in word):
            return words[:index], words[index:]
    for index, word in enumerate(words[1:], 1):
        after_option = words[index - 1].startswith("-") and "=" not in words[index - 1]
        if (
            word.startswith(("./", "/", "$"))
            and not after_option
            and words[0] not in (*_CONTAINERS, *_IMAGES)
        ):
            return words[:index], words[index:]
    return words, []


def _values(words: list[str], *flags: str) -> list[str]:
    return [
        word.partition("=")[2] if "=" in word else following
        for word, following in zip(words, [*words[1:], ""], strict=False)
        if word.partition("=")[0] in flags
    ]
