"""What the manual names exists. tests/interop/test_manual.py runs its examples."""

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


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    path = PAGES[page]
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


def keys_of(model):
    for name, field in model.model_fields.items():
        yield name
        if hasattr(field.annotation, "model_fields"):
            yield from keys_of(field.annotation)


@pytest.mark.parametrize("model", [RunConfig, Cluster])
def test_every_setting_is_described(model):
    manual = "".join(
        PAGES[page].read_text() for page in ("training", "data-and-rewards", "sync-and-export", "slurm")
    )
    assert [key for key in keys_of(model) if not re.search(rf"[`.]{key}[`.]", manual)] == []


def test_the_public_names_are_those_that_the_manual_promises():
    rows = re.findall(r"(?m)^\| `(megatron_nvfp4[.\w]*)` \| (.*) \|$", PAGES["code-layout"].read_text())
    assert len(rows) == 10
    for name, promised in rows:
        module = import_module(name)
        assert sorted(module.__all__) == re.findall(r"`(\w+)`", promised)
        assert all(hasattr(module, public) for public in module.__all__)
