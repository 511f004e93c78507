"""Bash's control flow. Where only a run can decide a condition, every branch is followed in turn."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from tree_sitter import Node

from megatron_nvfp4.audit.shell import builtins
from megatron_nvfp4.audit.shell.builtins import Status
from megatron_nvfp4.audit.shell.state import ASSIGNMENT, NAME, State, is_unknown
from megatron_nvfp4.audit.shell.syntax import Script
from megatron_nvfp4.audit.shell.words import Expander

_SIMPLE = ("command", "declaration_command", "unset_command", "variable_assignment", "variable_assignments")
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_EXPRESSIONS = ("unary_expression", "binary_expression", "parenthesized_expression")
_DISCARDED = ("/dev/null", "/dev/stderr")


class Leave(Exception):
    """`exit`, `return`, `break` or `continue`, with the status."""


@contextmanager
def left_by(state: State, *commands: str) -> Iterator[list[Status]]:
    """Yields a list that gets the status if one of the commands ends the block."""
    statuses: list[Status] = []
    outer = state.conditions
    try:
        yield statuses
    except Leave as leave:
        if leave.args[0] not in commands:
            raise
        statuses.append(leave.args[1])
    finally:
        if state.conditions != outer:
            statuses.append(None)
        state.conditions = outer


class Interpreter:
    def __init__(self, state: State, script: Script, execute: Callable[[list[str]], Status]) -> None:
        self._state, self._script, self._execute = state, script, execute
        self._expand = Expander(state, script, self._output_of)

    def run(self, node: Node, redirects: Sequence[Node] = ()) -> Status:
        """The grammar hangs a redirection on a whole list or pipeline, though it is the last command's."""
        state, kind = self._state, node.type
        state.place = self._script.place(node)
        state.spend()
        if kind == "redirected_statement":
            body = node.child_by_field_name("body")
            return (
                self.run(body, [*(n for n in node.named_children if n != body), *redirects]) if body else True
            )
        if kind == "list":
            left, right = node.named_children[0], node.named_children[-1]
            needs = any(child.type == "&&" for child in node.children)
            return self._then(self.run(left), needs, lambda: self.run(right, redirects))
        if kind == "pipeline":
            return self._pipeline(node, redirects)
        if kind == "command":
            redirects = [*(child for child in node.named_children if child.type in _REDIRECTS), *redirects]
        return self._redirected(node, redirects) if redirects else self._plain(node, [])

    def _plain(self, node: Node, more_words: list[Node]) -> Status:
        kind = node.type
        if kind in _SIMPLE:
            return self._simple(node, more_words)
        if kind == "subshell":
            return self._in_subshell(lambda: self._sequence(node.children))
        if kind == "negated_command":
            return None if (status := self._sequence(node.children)) is None else not status
        if kind == "function_definition" and (body := node.child_by_field_name("body")):
            self._state.process.functions[self._expand.text(node.child_by_field_name("name"))] = (self, body)
            return True
        if node.child_count and node.children[0].type == "((":
            return builtins.BUILTINS["let"](self._state, ["", self._script.text(node)])
        compound = {"if_statement": self._if, "case_statement": self._case, "test_command": self._test}
        if kind in compound:
            return compound[kind](node)
        if kind in ("for_statement", "c_style_for_statement", "while_statement"):
            return self._loop(node)
        return self._sequence(node.children)

    def _sequence(self, nodes: Sequence[Node]) -> Status:
        status: Status = True
        for node, following in zip(nodes, [*nodes[1:], None], strict=False):
            if not node.is_named or node.type == "comment":
                continue
            if following and following.type == "&":
                self._in_subshell(lambda: self.run(node))  # noqa: B023
                status = True
            else:
                status = self.run(node)
        return status

    def _then(self, status: Status, needs: bool, action: Callable[[], Status]) -> Status:
        """`&&` needs success, and `||` failure."""
        if status is not None:
            return action() if status == needs else status
        with self._state.branch(undecided=True):
            second = action()
        return second if second == (not needs) else None

    def _in_subshell(self, action: Callable[[], Status]) -> Status:
        with self._state.subshell(), left_by(self._state, "exit", "return", "break", "continue") as left:
            status = action()
        return left[-1] if left else status

    def _output_of(self, node: Node) -> str:
        state = self._state
        outer = state.place, state.depends_on, state.flags_depend_on
        if any(child.type == "file_redirect" for child in node.children):
            return "$(<)"
        with state.captured() as output:
            self._in_subshell(lambda: self._sequence(node.children))
        state.place = outer[0]
        state.depends_on, state.flags_depend_on = (
            state.depends_on | outer[1],
            state.flags_depend_on | outer[2],
        )
        return "".join(output)

    def _pipeline(self, node: Node, redirects: Sequence[Node]) -> Status:
        state, outer = self._state, self._state.input
        *first, last = (child for child in node.named_children if child.type != "comment")
        for stage in first:
            with state.captured() as output:
                self._in_subshell(lambda: self.run(stage))  # noqa: B023
            state.input = "".join(output)
            state.spend(text=state.input)
        status = self._in_subshell(lambda: self.run(last, redirects))
        state.input = outer
        return status and None if first else status  # under `pipefail`, an earlier stage may fail it

    def _redirected(self, node: Node, redirects: Sequence[Node]) -> Status:
        state, outer = self._state, self._state.input
        more_words, target, appends, piped, chained = list[Node](), None, False, None, None
        pending = list(redirects)
        for redirect in pending:
            sign = next((child.type for child in redirect.children if not child.is_named), "")
            if redirect.type == "heredoc_redirect":
                state.input = self._heredoc(redirect, strips_tabs=sign == "<<-")
                pending += redirect.children_by_field_name("redirect")
                more_words += redirect.children_by_field_name("argument")
                piped = next((child for child in redirect.children if child.type == "pipeline"), None)
                chained = redirect if redirect.child_by_field_name("right") else None
            elif redirect.type == "herestring_redirect":
                state.input = f"{self._expand.text(redirect.named_children[-1])}\n"
            elif destinations := redirect.children_by_field_name("destination"):
                more_words += destinations[1:]
                name, descriptor = (
                    self._expand.text(destinations[0]),
                    redirect.child_by_field_name("descriptor"),
                )
                if sign == "<":
                    state.input = builtins.small_file(state, name)
                elif not descriptor or self._script.text(descriptor) == "1":
                    target, appends = name, sign.endswith(">>")
        if target is None and piped is None:
            status = self._plain(node, more_words)
        else:
            with state.captured() as output:
                status = self._plain(node, more_words)
            if target is not None and target not in _DISCARDED:
                builtins.write_file(state, target, "".join(output), appends=appends)
            elif piped:
                state.input = "".join(output)
                status = self.run(piped)
        state.input = outer
        if chained and (right := chained.child_by_field_name("right")):
            return self._then(status, any(n.type == "&&" for n in chained.children), lambda: self.run(right))
        return status

    def _heredoc(self, redirect: Node, strips_tabs: bool) -> str:
        parts = {child.type: child for child in redirect.named_children}
        if not {"heredoc_start", "heredoc_body"} <= parts.keys():
            return ""
        body = parts["heredoc_body"]
        quoted = {*"'\"\\"} & {*self._script.text(parts["heredoc_start"])}
        text = self._script.text(body) if quoted else self._expand.heredoc(body)
        text = self._script.indentation(body) + text
        return "\n".join(line.lstrip("\t") for line in text.split("\n")) if strips_tabs else text

    def _simple(self, node: Node, more_words: list[Node]) -> Status:
        state = self._state
        state.begin_command()
        nodes = [node] if node.type == "variable_assignment" else node.children
        nodes = [child for child in nodes if child.type not in (*_REDIRECTS, "comment")] + more_words
        count = next((i for i, n in enumerate(nodes) if n.type != "variable_assignment"), len(nodes))
        arrays = {
            self._expand.text(child.child_by_field_name("name")): tuple(
                self._expand.words(value.named_children)
            )
            for child in nodes[count:]
            if (value := child.child_by_field_name("value")) and value.type == "array"
        }
        words = self._expand.words(nodes[count:])
        if not words:
            for assignment in nodes[:count]:
                self._assign(assignment)
            return None if "$(" in self._script.text(node) else True
        if words[0] in builtins.DECLARATIONS:
            return builtins.declare(state, words, arrays)
        with state.passing_words_on(), state.scope(for_one_command=True) if count else nullcontext():
            for assignment in nodes[:count]:
                self._assign(assignment, for_one_command=True)
            return self._execute(words)

    def _assign(self, node: Node, for_one_command: bool = False) -> None:
        state, value = self._state, node.child_by_field_name("value")
        written = ASSIGNMENT.match(self._script.text(node).replace("\\\n", ""))
        if written is None:  # one item of an array
            if name := NAME.match(self._script.text(node)):
                state.assign(name[0], (f"${{{name[0]}[@]}}",), appends=True)
            return
        is_array = value and value.type == "array"
        content = (
            tuple(self._expand.words(value.named_children))
            if value and is_array
            else self._expand.text(value)
        )
        if for_one_command:
            state.hidden_by_locals[-1].setdefault(
                written["name"], state.process.variables.get(written["name"])
            )
        state.assign(written["name"], content, appends=bool(written["appends"]))
        if for_one_command:
            state.set_exported(written["name"], True)

    def _if(self, node: Node) -> Status:
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        undecided, status = False, None
        for parts in [[n for n in node.children if n not in clauses], *(n.children for n in clauses)]:
            start = next((index for index, part in enumerate(parts) if part.type == "then"), 0)
            holds = self._sequence(parts[:start])
            undecided |= holds is None
            if holds is not False:
                self._state.place = self._script.place(parts[0])
                with self._state.branch(undecided):
                    status = self._sequence(parts[start:])
            if holds:
                return None if undecided else status
        return None if undecided else True

    def _case(self, node: Node) -> Status:
        state, falls_through = self._state, False
        state.depends_on = frozenset()
        subject = self._expand.text(node.child_by_field_name("value"))
        certain = state.depends_on <= state.conditions
        undecided = not certain
        for item in (child for child in node.children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            results = {self._expand.matches(subject, pattern) if certain else None for pattern in patterns}
            if not (falls_through or results - {False}):
                continue
            undecided |= not falls_through and True not in results
            state.place = self._script.place(item)
            with state.branch(undecided):
                status = self._sequence([child for child in item.children if child not in patterns])
            falls_through = item.children[-1].type == ";&"
            if not (undecided or falls_through or item.children[-1].type == ";;&"):
                return status
        return None if undecided else True

    def _loop(self, node: Node) -> Status:
        """A loop whose turns are unknown is followed once."""
        state, body = self._state, node.child_by_field_name("body")
        state.depends_on = frozenset()
        name, items = self._expand.text(node.child_by_field_name("variable")), ["$@"]
        if node.type == "while_statement":
            holds = self._sequence(node.children_by_field_name("condition"))
            if holds is (node.children[0].type == "until"):
                return True
        elif any(child.type == "in" for child in node.children):
            items = self._expand.words(node.children_by_field_name("value"))
        depends_on = state.depends_on
        with left_by(state, "break"):
            for item in items if body else ():
                known = not (is_unknown(item) or "*" in item) and depends_on <= state.conditions
                state.place, state.depends_on = self._script.place(node), depends_on
                with state.branch(not known):
                    if name:
                        state.assign(name, item if "*" not in item else f"${name}")
                    try:
                        self.run(body)  # type: ignore[arg-type]
                    except Leave as leave:
                        if leave.args[0] != "continue":
                            raise
        return None

    def _test(self, node: Node) -> Status:
        state = self._state
        state.depends_on = frozenset()
        if node.children[0].type == "[":
            status = builtins.test(self._expand.words(_leaves(node.children[1:-1])))
        else:
            status = self._expression(node.named_children[0]) if node.named_child_count == 1 else None
        return status if state.depends_on <= state.conditions else None

    def _expression(self, node: Node) -> Status:
        """Inside `[[ ]]`."""
        parts = node.children if node.type in _EXPRESSIONS else [node]
        match [self._script.text(part) for part in parts]:
            case ["(", _, ")"]:
                return self._expression(parts[1])
            case ["!", _]:
                return None if (status := self._expression(parts[1])) is None else not status
            case [_, "&&" | "||" as sign, _]:
                return self._then(
                    self._expression(parts[0]), sign == "&&", lambda: self._expression(parts[2])
                )
            case _ if any(part.type in _EXPRESSIONS for part in parts):
                return None
            case [_, "=" | "==" | "!=" as sign, _]:
                found = self._expand.matches(self._expand.text(parts[0]), parts[2])
                return None if found is None else found != (sign == "!=")
        return builtins.test([self._expand.text(part) for part in parts])


def _leaves(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield from _leaves(node.children) if node.type in _EXPRESSIONS else [node]
