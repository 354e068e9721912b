"""Follows a False through the suite's source, to the statements that would fail on it.

A False is a plain bool, so at run time nothing ties it to a failure. What cannot be followed counts
as expected by the test.
"""

import ast
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .source import callee, source_of
from .stack import Place, Stack

# For each function that an exception passed through, by file and name: the lines it was at.
Trail = dict[tuple[str, str], set[int]]

# Whether an expression is truthy, given the False. None if the source does not say.
_Truth = bool | None

_COMPARISONS = ("allclose", "equal", "isclose", "compare")
_KEEPS_TRUTH = {"bool", "all", "any", "item", "cpu", "close", "values"}
_KEEPS_TRUTH |= {"list", "tuple", "stack", "tensor"}
_COLLECTS = ("append", "add", "extend")
_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")
_ASSERTS = re.compile("assert|check|expect|require|verify|ensure|true", re.IGNORECASE)
_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Module


class _Sink(NamedTuple):
    depth: int
    lines: range


def _negated(truth: _Truth) -> _Truth:
    return None if truth is None else not truth


def _variables(target: ast.AST) -> list[str]:
    if isinstance(target, ast.Tuple | ast.List):
        return [name for each in target.elts for name in _variables(each)]
    return [ast.unparse(target.value if isinstance(target, ast.Subscript) else target)]


def _reads(tree: ast.AST, variable: str) -> Iterator[ast.expr]:
    for node in ast.walk(tree):
        is_variable = isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)
        if is_variable and ast.unparse(node) == variable:
            yield node  # type: ignore[misc]


def _overwrites(statement: ast.stmt, variable: str) -> bool:
    return (
        isinstance(statement, ast.Assign)
        and any(
            variable in _variables(x) and not isinstance(x, ast.Subscript)
            for x in statement.targets
        )
        and not any(_reads(statement.value, variable))
    )


class Flow:
    def __init__(self, stack: Stack) -> None:
        self.sinks: list[_Sink] = []
        self.is_collected = False  # with the verdicts of other calls from the same place
        self.is_asserted = False  # whether to be True or to be False
        self._stack = stack
        self._seen: set[tuple[ast.AST, int, _Truth]] = set()
        self._enter(0, False)

    def ends_in(self, trail: Trail) -> bool:
        """Whether an exception left one of the sinks, in the same call of its function."""

        def lines(place: Place) -> set[int]:
            return trail.get((place.file, place.function), set())

        return any(
            not lines(self._stack[depth]).isdisjoint(sink)
            and all(x.line in lines(x) or not lines(x) for x in self._stack[depth + 1 :])
            for depth, sink in self.sinks
        )

    def _enter(self, depth: int, truth: _Truth) -> None:
        """The call that the frame at this depth is making gives that value."""
        if depth < len(self._stack):
            place = self._stack[depth]
            names = (self._stack[depth - 1].function,) if depth else _COMPARISONS
            for call in source_of(place.file).calls(place, names):
                self._follow(call, depth, truth)

    def _sink(self, statement: ast.stmt, depth: int) -> None:
        self.sinks.append(_Sink(depth, range(statement.lineno, (statement.end_lineno or 0) + 1)))

    def _follow(self, node: ast.AST, depth: int, truth: _Truth) -> None:
        if (node, depth, truth) in self._seen:
            return
        self._seen.add((node, depth, truth))
        source = source_of(self._stack[depth].file)
        match parent := source.parent.get(node):
            case ast.UnaryOp(op=ast.Not() | ast.Invert()):
                self._follow(parent, depth, _negated(truth))
            case ast.BoolOp() | ast.BinOp(op=ast.BitAnd() | ast.BitOr()) | ast.Await():
                self._follow(parent, depth, truth)
            case ast.Tuple() | ast.List() | ast.Dict() | ast.keyword():
                self._follow(parent, depth, truth)
            case ast.Attribute(attr=name) if name in _KEEPS_TRUTH:
                self._follow(parent, depth, truth)
            case ast.Subscript() if node is parent.value:
                self._follow(parent, depth, truth)
            case ast.Compare():
                self._compare(parent, node, depth, truth)
            case ast.Call():
                self._call(parent, node, depth, truth)
            case ast.GeneratorExp() | ast.ListComp() | ast.SetComp() | ast.DictComp():
                self._leave_comprehension(parent, depth, truth)
            case ast.comprehension() if node in parent.ifs and truth:
                self._leave_comprehension(source.parent[parent], depth, True)
            case ast.Return() | ast.Lambda():
                self._enter(depth + 1, truth)
            case ast.Assign():
                for target in parent.targets:
                    self._store(target, parent, depth, truth)
            case ast.AugAssign() | ast.AnnAssign():
                self._store(parent.target, parent, depth, truth)
            case ast.NamedExpr():
                self._store(parent.target, parent, depth, truth)
                self._follow(parent, depth, truth)
            case ast.Assert() if node is parent.test:
                self.is_asserted = True
                if not truth:
                    self._sink(parent, depth)
            case ast.If():
                for taken in (True, False) if truth is None else (truth,):
                    self._branch(parent, depth, taken)
            case ast.IfExp() if node is not parent.test:
                self._follow(parent, depth, truth)

    def _compare(self, compare: ast.Compare, node: ast.AST, depth: int, truth: _Truth) -> None:
        other = compare.comparators[0] if node is compare.left else compare.left
        if len(compare.ops) > 1 or not isinstance(
            compare.ops[0], ast.Eq | ast.NotEq | ast.Is | ast.IsNot
        ):
            return
        if not isinstance(other, ast.Constant):
            self._follow(compare, depth, None)
        elif isinstance(other.value, bool):
            keeps = other.value == isinstance(compare.ops[0], ast.Eq | ast.Is)
            self._follow(compare, depth, truth if keeps else _negated(truth))

    def _call(self, call: ast.Call, node: ast.AST, depth: int, truth: _Truth) -> None:
        name, statement = callee(call), source_of(self._stack[depth].file).parent[call]
        if node is call.func or name in _KEEPS_TRUTH:
            self._follow(call, depth, truth)
        elif name in _COLLECTS and isinstance(call.func, ast.Attribute):
            self.is_collected = True
            self._store(call.func.value, call, depth, truth)
        elif isinstance(statement, ast.Expr) and _ASSERTS.search(name):
            self.is_asserted = True
            wanted = "false" not in name.lower()
            if truth is not wanted:
                self._sink(statement, depth)

    def _leave_comprehension(self, node: ast.AST, depth: int, truth: _Truth) -> None:
        self.is_collected = True
        here = self._stack[depth]
        if here.function in _COMPREHENSIONS:  # it has a frame of its own
            outer = (at for at, x in enumerate(self._stack) if at > depth and x.file == here.file)
            depth = next(outer, depth)
        self._follow(node, depth, truth)

    def _store(self, target: ast.AST, store: ast.AST, depth: int, truth: _Truth) -> None:
        source = source_of(self._stack[depth].file)
        statement = source.statement(store)
        scope = next(x for x in source.ancestors(statement) if isinstance(x, _SCOPES))
        for variable in _variables(target):
            self.is_collected |= isinstance(store, ast.AugAssign) or any(_reads(store, variable))
            for read in _reads(scope, variable):
                earlier = (
                    sibling
                    for each in source.ancestors(read)
                    if isinstance(each, ast.stmt)
                    for sibling in source.siblings(each)[0]
                    if sibling.lineno > statement.lineno
                )
                is_later = (read.lineno, read.col_offset) > (statement.lineno, statement.col_offset)
                if is_later and not any(_overwrites(x, variable) for x in earlier):
                    self._follow(read, depth, truth)

    def _branch(self, choice: ast.If, depth: int, taken: bool) -> None:
        """Follows what only happens because of the False."""
        block, other = (choice.body, choice.orelse) if taken else (choice.orelse, choice.body)
        if other and isinstance(other[-1], ast.Return | ast.Continue):
            block = block + source_of(self._stack[depth].file).siblings(choice)[1]
        for statement in block:
            match statement:
                case ast.Raise():
                    self.is_asserted |= any(_reads(statement, "AssertionError"))
                    self._sink(statement, depth)
                case ast.Assert(test=ast.Constant()):
                    self.is_asserted = True
                    self._sink(statement, depth)
                case ast.Expr(value=ast.Call() as call) if callee(call) == "fail":
                    self.is_asserted = True
                    self._sink(statement, depth)
                case ast.Expr(value=ast.Call(func=ast.Attribute() as method)) if (
                    method.attr in _COLLECTS
                ):
                    self.is_collected = True
                    self._store(method.value, statement, depth, True)
                case ast.Return(value=value) | ast.Assign(value=value):
                    first = value.elts[0] if isinstance(value, ast.Tuple) and value.elts else value
                    if isinstance(first, ast.Constant) and isinstance(first.value, bool):
                        self.is_collected |= isinstance(statement, ast.Assign)
                        self._follow(first, depth, first.value)


flow_of = functools.lru_cache(maxsize=4096)(Flow)


@functools.cache
def may_call_equal(place: Place) -> bool:
    """PyTorch's kernels call it too, as on the sizes of nested tensors, and they have no frame."""
    source = source_of(place.file)
    names = [callee(call) for call in source.calls(place, ("equal",))]
    return not source.is_known or any(x == "equal" or not hasattr(torch.Tensor, x) for x in names)
