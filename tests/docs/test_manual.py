"""What the manual names exists. tests/interop/test_manual.py runs its examples."""

import ast
import re
from importlib import import_module

import pytest
import typer

from megatron_nvfp4.cli import app
from megatron_nvfp4.launch.cluster import Cluster
from megatron_nvfp4.rl.setup.config import RunConfig
from tests.support.manual import FENCED, PAGES, ROOT, examples

COMMANDS = typer.main.get_command(app).commands


def prose(path):
    return FENCED.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda path: path.stem)
def test_links_and_paths_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(path)):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
    files = re.findall(r"[` ]((?:\w+/)+\w+\.py)\b", prose(path))
    files += [
        f"{name.replace('.', '/')}.py"
        for name in re.findall(r"-m ((?:benchmarks|tests)\.[\w.]+)", path.read_text())
    ]
    for name in files:
        assert any((folder / name).exists() for folder in (ROOT, ROOT / "megatron_nvfp4")), name


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_their_options_exist(page):
    lines = re.findall(r"`([^`]+)`", prose(PAGES[page]))
    lines += [line for one in examples(page) for line, _ in one.commands()]
    for name, rest in (
        match.groups() for line in lines if (match := re.search(r"megatron.nvfp4 ([a-z]+)(.*)", line))
    ):
        known = {option for parameter in COMMANDS[name].params for option in parameter.opts}
        assert set(re.findall(r" (--[a-z-]+)", rest.partition("#")[0])) <= known, f"{name}{rest}"


def test_the_readme_lists_every_command_and_page():
    readme = PAGES["README"].read_text()
    assert [name for name in COMMANDS if f"`{name}" not in readme] == []
    assert [page for page in PAGES if page != "README" and f"(docs/{page}.md" not in readme] == []


def test_help_describes_everything_and_cuts_no_sentence():
    for name, command in COMMANDS.items():
        assert not command.get_short_help_str(66).endswith("..."), name
        shown = [parameter for parameter in command.params if not parameter.hidden]
        assert [one.name for one in shown if not (one.help or "").endswith(".")] == [], name


def texts_in(file):
    """Its strings, with adjacent literals joined and ... for each value that is filled in."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "..." for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value


def test_troubleshooting_quotes_messages_that_exist():
    quoted = re.findall(r"(?m)^\| `([^`]+)` \|", PAGES["troubleshooting"].read_text())
    source = "\n".join(text for file in (ROOT / "megatron_nvfp4").rglob("*.py") for text in texts_in(file))
    assert len(quoted) > 30
    assert [one for one in quoted if not re.search(".*".join(map(re.escape, one.split("..."))), source)] == []


def keys_of(model):
    for name, field in model.model_fields.items():
        yield name
        if hasattr(field.annotation, "model_fields"):
            yield from keys_of(field.annotation)


@pytest.mark.parametrize("model", [RunConfig, Cluster])
def test_every_setting_is_described(model):
    manual = "".join(
        PAGES[page].read_text()
        for page in ("training", "data-and-rewards", "sync-and-export", "serving", "slurm")
    )
    assert [key for key in keys_of(model) if not re.search(rf"[`.]{key}[`.]", manual)] == []


def test_the_public_names_are_those_that_the_manual_promises():
    rows = re.findall(r"(?m)^\| `(megatron_nvfp4[.\w]*)` \| (.*) \|$", PAGES["code-layout"].read_text())
    assert len(rows) == 10
    for name, promised in rows:
        module = import_module(name)
        assert sorted(module.__all__) == re.findall(r"`(\w+)`", promised)
        assert all(hasattr(module, public) for public in module.__all__)
