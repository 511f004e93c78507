"""Evaluates a family's formulas against one config.json."""

import ast
from typing import Any

from simpleeval import EvalWithCompoundTypes, InvalidExpression

from megatron_nvfp4.errors import InputError


class Formulas:
    """A name means a variable of the call, else one of the family's sizes, else a key of the config."""

    def __init__(self, sizes: dict[str, str], config: dict[str, Any], source: str) -> None:
        self._sizes = sizes
        self._config = config
        self._source = source
        self._variables: dict[str, Any] = {}
        self._trees: dict[str, ast.AST] = {}
        functions = {"get": self._get, "by_layer": self._by_layer, "len": len, "max": max, "min": min}
        self._evaluator = EvalWithCompoundTypes(functions=functions, names=self._look_up)

    def value(self, formula: str, **variables: Any) -> Any:
        self._variables = variables
        try:
            return self._evaluate(formula)
        except InputError:
            raise
        except (
            InvalidExpression,
            ArithmeticError,
            AttributeError,
            LookupError,
            RecursionError,
            TypeError,
        ) as error:
            raise InputError(
                f"{self._source}: cannot work out '{self._sizes.get(formula, formula)}': {error}. "
                "Check those keys of the config."
            ) from None

    def count(self, formula: str, *, least: int = 1) -> int:
        value = self.value(formula)
        if type(value) is not int or value < least:
            raise InputError(
                f"{self._source}: '{self._sizes.get(formula, formula)}' is {value!r}, but must be a whole "
                f"number of at least {least}. Correct the config."
            )
        return value

    def _evaluate(self, formula: str) -> Any:
        if formula not in self._trees:
            self._trees[formula] = self._evaluator.parse(formula)
        return self._evaluator.eval(formula, self._trees[formula])

    def _by_layer(self, formula: str) -> list[int]:
        outer = self._variables
        values = [int(self.value(formula, layer=layer, mtp=False)) for layer in range(self.count("layers"))]
        self._variables = outer
        return values

    def _get(self, key: str, default: Any = None) -> Any:
        value = self._config.get(key)
        if (isinstance(value, str) and value.isdecimal()) or (
            isinstance(value, float) and value.is_integer()
        ):
            return int(value)
        if isinstance(value, str) and value.lower() in ("true", "false"):
            return value.lower() == "true"
        return default if value is None else value

    def _look_up(self, node: ast.Name) -> Any:
        if node.id in self._variables:
            return self._variables[node.id]
        if node.id in self._sizes:
            return self._evaluate(self._sizes[node.id])
        if (value := self._get(node.id)) is None:
            raise InputError(
                f"{self._source}: the key '{node.id}' is missing. Use the model's whole config.json, or, "
                "if you wrote the family's file, check that name in it."
            )
        return value
