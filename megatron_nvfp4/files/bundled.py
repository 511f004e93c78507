"""Finds the top-level data folders, in a wheel and in a checkout."""

from pathlib import Path


def bundled_folder(name: str) -> Path:
    package = Path(__file__).parents[1]
    in_wheel = package / "_bundled" / name
    return in_wheel if in_wheel.is_dir() else package.parent / name


def shipped_configs(kind: str) -> dict[str, Path]:
    """The files in one folder of configs/, by name."""
    return {path.stem: path for path in sorted((bundled_folder("configs") / kind).glob("*.yaml"))}
