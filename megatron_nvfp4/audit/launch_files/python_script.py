"""Finds the variables that a Python script sets, without running it."""

import ast
import re
import warnings
from collections.abc import Iterator

from megatron_nvfp4.audit.launch import AUDITED_FLAG, RELEVANT_VARIABLE, Launch
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.targets.transformer_engine import FIELD_VARIABLES

MAX_TOKENS = 300_000
_IMPORTS_TRANSFORMER_ENGINE = ("megatron", "transformer_engine")


def read_python_script(text: str, launch: Launch) -> None:
    """Takes `os.environ[...] = ...`, `setdefault`, `update`, and any dictionary of variables."""
    if len(re.findall(r"\w+|\S", text)) > MAX_TOKENS:
        raise InputError(
            f"{launch.source} passes the limit of {MAX_TOKENS:,} words and signs. Audit the output of `env` "
            "from inside the job."
        )
    try:
        with warnings.catch_warnings(action="ignore"):  # about the script's style
            tree = ast.parse(text)
        assignments = sorted(_assignments(tree), key=lambda found: found[0].lineno)
        constants = {
            value: str(value.value) for _, value, _ in assignments if isinstance(value, ast.Constant)
        }
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{launch.source}: not valid Python: {error}.") from None
    imported_at = min((node.lineno for node in tree.body if _imports_transformer_engine(node)), default=None)
    launch.env = {}
    for key, value, in_this_process in assignments:
        name = key.value if isinstance(key, ast.Constant) else None
        if not (isinstance(name, str) and RELEVANT_VARIABLE.fullmatch(name)):
            continue
        if not isinstance(value, ast.Constant):
            raise InputError(
                f"{launch.source}:{key.lineno}: {name} is computed, so only a run knows it. "
                "Audit the output of `env` from inside the job."
            )
        late = in_this_process and imported_at is not None and key.lineno > imported_at
        if late and name in FIELD_VARIABLES.values():
            launch.set_after_import.append(f"{name} (line {key.lineno})")
        else:
            if launch.env.setdefault(name, constants[value]) != constants[value]:
                launch.doubts.append(
                    f"{launch.source}:{key.lineno} gives {name} another value, and audit does not follow "
                    "Python's conditions. The last was audited. Keep one."
                )
            launch.env[name] = constants[value]
    texts = [node for node in ast.walk(tree) if isinstance(node, ast.Constant) and type(node.value) is str]
    names = {key for key, _, _ in assignments}
    for pattern, what, remedy in (
        (AUDITED_FLAG, "the flag", "Give the flags in --trainer-args or --rollout-args."),
        (RELEVANT_VARIABLE, "the variable", "Audit the output of `env` from inside the job."),
    ):
        for node in (node for node in texts if node not in names):
            if match := pattern.search(str(node.value)):
                name = str(node.value)[match.start() :].split()[0][:80]
                launch.doubts.append(
                    f"{launch.source}:{node.lineno} uses {what} {name} in a way that audit does not follow. "
                    f"{remedy}"
                )
                break


def _imports_transformer_engine(node: ast.stmt) -> bool:
    modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
    if isinstance(node, ast.ImportFrom):
        modules.append(node.module or "")
    return any(module.partition(".")[0] in _IMPORTS_TRANSFORMER_ENGINE for module in modules)


def _assignments(tree: ast.AST) -> Iterator[tuple[ast.expr, ast.expr, bool]]:
    """Name, value, and whether it surely goes into this process's own environment."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    updates = [call for call in calls if ast.unparse(call.func).endswith("environ.update")]
    updated = {ast.unparse(argument) for call in updates for argument in call.args}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                if isinstance(target, ast.Subscript):
                    yield target.slice, node.value, ast.unparse(target.value).endswith("environ")
                elif ast.unparse(target) in updated:
                    updated.add(ast.unparse(node.value))
        elif isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            yield from ((key, value, ast.unparse(node) in updated) for key, value in pairs if key)
    for call in calls:
        if ast.unparse(call.func).endswith("environ.setdefault") and len(call.args) == 2:
            yield call.args[0], call.args[1], True
    for keyword in (keyword for call in updates for keyword in call.keywords):
        yield ast.Constant(keyword.arg, lineno=keyword.lineno), keyword.value, True
