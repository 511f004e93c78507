"""Lets a framework's source import packages that its model-building code never calls."""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock


class _Mocks:
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self.packages else None

    def create_module(self, spec):
        return MagicMock(name=spec.name, __path__=[])

    def exec_module(self, module):
        pass


def mock_packages(*packages):
    sys.meta_path.insert(0, _Mocks(packages))
