"""Follows a False through the suite's source, to the statements that would fail on it.

A False is a plain bool, so at run time nothing ties it to a failure. Where the False cannot be
followed, the flow says that it is lost.
"""

import ast
import functools
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .source import COLLECTS, callee, reads, source_of
from .stack import CallPlace, Stack
from .value import Truth, key_in, key_of

# For each function that an exception passed through, by file and name: the lines it was at.
TracebackLines = dict[tuple[str, str], set[int]]

COMPARISONS = ("allclose", "equal", "isclose", "compare")
_KEEPS_TRUTH = {"bool", "all", "any", "sum", "item", "cpu", "close", "stack", "tensor", "min"}
_KEEPS_ITEMS = ("list", "tuple", "set", "sorted", "reversed")
_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")
_ASSERTS = re.compile("assert|check|expect|require|verify|ensure|true", re.IGNORECASE)
_ASSERTS_EQUALITY = re.compile(r"assert(\w*Equal|Is|IsNot)")

_SHOWS = re.compile("print|info|debug|warn|warning|error|log|str|repr|format")
_EXPECTS_ERROR = re.compile("raises|suppress", re.IGNORECASE)
_SUBTEST = re.compile("subTest")

_TRUTHY = Truth(True)


class _Sink(NamedTuple):
    """The lines of a statement that would fail on the verdict, at that depth of the stack."""

    depth: int
    lines: range


class Flow:
    """Where the verdict of the comparison at `stack[0]` goes, as far as the source shows.

    It follows `verdict` through expressions, variables, containers, branches and returns, and runs
    no code of the suite. `sinks` are the statements that would then raise. For `ok = allclose(a,
    b); assert ok`, the assert is a sink of False, and True has none.
    """

    def __init__(self, stack: Stack, verdict: bool = False) -> None:
        self.sinks: list[_Sink] = []
        self.is_collected = False  # with the verdicts of other calls from the same place
        self.is_asserted = False  # whether to be True or to be False
        self.ends_a_loop = False
        self.is_lost = False  # it chooses a branch, or goes where the source does not show
        self._has_branched = False  # until then, what is followed cannot be None
        self._stack = stack
        self._seen: set[tuple[ast.AST, int, Truth]] = set()
        self._enter(0, Truth(verdict))

    @property
    def is_dropped(self) -> bool:
        """Whether the source proves that nothing depends on the verdict."""
        return not (self.sinks or self.is_asserted or self.is_lost)

    def ends_in(self, traceback_lines: TracebackLines) -> bool:
        """Tells whether an exception left one of the sinks, in the same call of its function."""

        def lines(place: CallPlace) -> set[int]:
            return traceback_lines.get((place.file, place.function), set())

        return any(
            not lines(self._stack[depth]).isdisjoint(sink)
            and all(x.line in lines(x) or not lines(x) for x in self._stack[depth + 1 :])
            for depth, sink in self.sinks
        )

    def _enter(self, depth: int, value: Truth) -> None:
        """Follows `value` as the result of the call that the frame at this depth is making."""
        calls = []
        if depth < len(self._stack):
            place = self._stack[depth]
            names = (self._stack[depth - 1].function,) if depth else COMPARISONS
            calls = source_of(place.file).calls(place, names)
        # What a test function returns is dropped.
        is_of_a_test = depth == len(self._stack) and self._stack[-1].function.startswith("test")
        self.is_lost |= not calls and not is_of_a_test
        for call in calls:
            self._follow(call, depth, value)

    def _sink(self, node: ast.stmt | ast.expr, depth: int) -> None:
        self.sinks.append(_Sink(depth, range(node.lineno, (node.end_lineno or 0) + 1)))

    def _follow(self, node: ast.AST, depth: int, value: Truth | None) -> None:
        """Follows `value` from the expression `node` into the syntax around it.

        None ends the way.
        """
        if value is None or (node, depth, value) in self._seen:
            return
        self._seen.add((node, depth, value))
        source = source_of(self._stack[depth].file)
        match parent := source.parent.get(node):
            case ast.UnaryOp(op=ast.Not() | ast.Invert()):
                self._follow(parent, depth, value.negated())
            case ast.BoolOp(op=ast.Or(), values=[*_, ast.Constant(value=True)]):
                pass  # the same for either verdict
            case ast.Compare(comparators=[ast.Constant(value=None)]) if not self._has_branched:
                pass
            case ast.BoolOp() | ast.BinOp(op=ast.BitAnd() | ast.BitOr()) | ast.Await():
                self._follow(parent, depth, value)
            case ast.IfExp() if node is not parent.test:
                self._follow(parent, depth, value)
            case ast.Compare(left=left, ops=[operator], comparators=[right]):
                other = right if node is left else left
                self.is_lost |= (result := value.compared(operator, other)) is None
                self._follow(parent, depth, result)
            case ast.Tuple() | ast.List() | ast.Set() | ast.Dict():
                self._follow(parent, depth, value.under(key_in(parent, node)))
            case ast.Subscript(slice=ast.Slice()) if node is parent.value:
                self._follow(parent, depth, value.whole())
            case ast.Subscript() if node is parent.value:
                self._follow(parent, depth, value.at(key_of(parent.slice)))
            case ast.Attribute():
                # Another field of a record is no matter, but a figure of a Comparison may be.
                self.is_lost |= (part := _attribute(value, parent.attr)) is None and not value.path
                self._follow(parent, depth, part)
            case ast.keyword():
                self._follow(parent, depth, value)
            case ast.Call():
                self._call(parent, node, depth, value)
            case ast.GeneratorExp() | ast.ListComp() | ast.SetComp() | ast.DictComp():
                self._leave_comprehension(parent, depth, value.under(None))
            case ast.comprehension() if node in parent.ifs and value.truth:
                self._leave_comprehension(source.parent[parent], depth, _TRUTHY)
            case ast.comprehension() | ast.For() if node is parent.iter:
                scope = parent if isinstance(parent, ast.For) else source.parent[parent]
                item = value.at(None) or value
                for variable, held in item.assigned_to(parent.target):
                    for read in reads(scope, variable):
                        self._follow(read, depth, held)
            case ast.Return() | ast.Lambda():
                self._enter(depth + 1, value)
            case ast.Yield():
                self.is_collected = True
                self._enter(depth + 1, value.under(None))
            case ast.Assign():
                for target in parent.targets:
                    self._store(target, parent, depth, value)
            case ast.AugAssign() | ast.AnnAssign():
                self._store(parent.target, parent, depth, value)
            case ast.NamedExpr():
                self._store(parent.target, parent, depth, value)
                self._follow(parent, depth, value)
            case ast.Assert() if node is parent.test:
                # A list or a tuple is truthy whatever it holds. An object may have a __bool__.
                if not value.path or isinstance(value.path[0], str):
                    self._assertion(parent, depth, value)
            case ast.While():
                self.ends_a_loop = self.is_lost = True
            case ast.If():
                self.is_lost |= not all(map(_is_idle, parent.body + parent.orelse))
                for taken in (True, False) if value.truth is None else (value.truth,):
                    self._branch(parent, depth, taken)
            case ast.Expr() | ast.Assert() | ast.FormattedValue():  # unused, or only shown
                pass
            case _:
                self.is_lost = True

    def _assertion(self, node: ast.stmt | ast.expr, depth: int, condition: Truth | None) -> None:
        """Notes a statement that fails unless `condition` is truthy.

        None is an unknown condition.
        """
        self.is_asserted = True
        self.is_lost |= condition is None
        if condition is not None and not condition.truth:
            self._sink(node, depth)

    def _call(self, call: ast.Call, node: ast.AST, depth: int, value: Truth) -> None:
        """Follows `value` through a call, of which `node` is an argument or the function."""
        name, parent = callee(call), source_of(self._stack[depth].file).parent[call]
        if node is call.func or name in _KEEPS_ITEMS:
            self._follow(call, depth, value)
        elif name in ("enumerate", "zip") and (item := value.at(None)):
            self._follow(call, depth, item.under(None).under(None))
        elif name in _KEEPS_TRUTH or (name == "len" and value.truth):
            self._follow(call, depth, value.whole())
        elif name in COLLECTS and isinstance(call.func, ast.Attribute):
            self.is_collected = True
            self._store(call.func.value, call, depth, value.under(None))
        elif name == "assertIsNotNone" and not self._has_branched:
            pass
        elif isinstance(parent, ast.Expr | ast.Return | ast.Lambda) and _ASSERTS.search(name):
            self._assertion(parent, depth, _condition(call, node, value))
        elif isinstance(node, ast.keyword) and (name == "dict" or name[:1].isupper()):
            self._follow(call, depth, value.under(node.arg))
        elif not _SHOWS.fullmatch(name):
            self.is_lost = True

    def _leave_comprehension(self, node: ast.AST, depth: int, value: Truth) -> None:
        self.is_collected = True
        here = self._stack[depth]
        if here.function in _COMPREHENSIONS:  # it has a frame of its own
            outer = (at for at, x in enumerate(self._stack) if at > depth and x.file == here.file)
            depth = next(outer, depth)
        self._follow(node, depth, value)

    def _store(self, target: ast.AST, store: ast.AST, depth: int, value: Truth) -> None:
        """Follows `value` from an assignment to `target`, to each later read of the variable."""
        source = source_of(self._stack[depth].file)
        for variable, held in value.assigned_to(target):
            self.is_collected |= isinstance(store, ast.AugAssign) or any(reads(store, variable))
            self.is_lost |= not source.is_local(store, variable)
            for read in source.later_reads(source.statement(store), variable):
                self._follow(read, depth, held)

    def _branch(self, choice: ast.If, depth: int, taken: bool) -> None:
        """Follows what happens only because the test of `choice` has the truth `taken`."""
        self._has_branched = True
        block, other = (choice.body, choice.orelse) if taken else (choice.orelse, choice.body)
        self.ends_a_loop |= any(isinstance(x, ast.Break) for x in other)
        if other and isinstance(other[-1], ast.Return | ast.Continue):
            block = block + source_of(self._stack[depth].file).following(choice)
        for failure in _failures(block):
            self._assertion(failure, depth, Truth(False))
        for statement in block:
            match statement:
                case ast.Raise():
                    self._sink(statement, depth)
                case ast.Expr(value=ast.Call(func=ast.Attribute() as method)) if (
                    method.attr in COLLECTS
                ):
                    self.is_collected = True
                    self._store(method.value, statement, depth, _TRUTHY)
                case ast.Return(value=ast.expr() as given) | ast.Assign(value=given) if (
                    flag := _flag(first := _first(given))
                ):
                    self.is_collected |= isinstance(statement, ast.Assign)
                    self._follow(first, depth, flag)
                case (
                    ast.AugAssign(op=ast.Add(), target=target)
                    | ast.Assign(targets=[ast.Subscript(value=target)])
                ):
                    self.is_collected = True
                    self._store(target, statement, depth, _TRUTHY)


def _is_idle(statement: ast.stmt) -> bool:
    """Tells whether the statement does no more than print."""
    match statement:
        case ast.Expr(value=ast.Call() as call):
            return _SHOWS.fullmatch(callee(call)) is not None
    return isinstance(statement, ast.Pass)


def _failures(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields the statements of the block that fail a test outright, also from a `with` or an `if`.

    A nested `raise` of another error than AssertionError has its own cause, and does not count.
    """
    for statement in block:
        match statement:
            case ast.Raise() if any(reads(statement, "AssertionError")):
                yield statement
            case ast.Assert(test=ast.Constant()):
                yield statement
            case ast.Expr(value=ast.Call() as call) if callee(call) == "fail":
                yield statement
            case ast.With():
                yield from _failures(statement.body)
            case ast.If():
                yield from _failures(statement.body + statement.orelse)


def _first(node: ast.expr) -> ast.expr:
    """Gives the first item of a tuple, as of `return False, message`, or else the node itself."""
    return node.elts[0] if isinstance(node, ast.Tuple) and node.elts else node


def _flag(node: ast.expr) -> Truth | None:
    """Gives the truth of a literal bool, or of a message, which stands for True. Else None."""
    constant = key_of(node)
    if isinstance(constant, bool):
        return Truth(constant)
    is_message = isinstance(node, ast.JoinedStr) or (isinstance(constant, str) and constant)
    return _TRUTHY if is_message else None


def _attribute(value: Truth, name: str) -> Truth | None:
    """Gives what the attribute `name` of that value holds, or None if that is not the verdict."""
    if value.path[:1] == (name,):
        return value.at(name)
    if name in ("values", "items") and (item := value.at(None)):
        return (item.under(1) if name == "items" else item).under(None)
    if name == "mismatches":
        return value.negated()
    return value.whole() if name in _KEEPS_TRUTH else None


def _condition(assertion: ast.Call, argument: ast.AST, value: Truth) -> Truth | None:
    """Gives the value that a call such as assertTrue or assertEqual needs to be truthy."""
    name, operands = callee(assertion), assertion.args[:2]
    if isinstance(argument, ast.keyword) and argument.arg == "msg":
        return None
    if name in ("assertIn", "assertNotIn") and len(operands) == 2 and argument is operands[1]:
        return value.compared(ast.NotIn() if "Not" in name else ast.In(), operands[0])
    if _ASSERTS_EQUALITY.fullmatch(name) and len(operands) == 2 and argument in operands:
        other = operands[1] if argument is operands[0] else operands[0]
        return value.compared(ast.NotEq() if "Not" in name else ast.Eq(), other)
    return value.negated() if "false" in name.lower() else value


flow_of = functools.lru_cache(maxsize=4096)(Flow)


@functools.cache
def may_call_equal(place: CallPlace) -> bool:
    """Tells whether the call at this place may itself be `equal`, and not another operator.

    PyTorch's kernels call `equal` too, as on the sizes of nested tensors, and they have no frame.
    """
    source = source_of(place.file)
    names = [callee(call) for call in source.calls(place, ("equal",))]
    return not source.is_known or any(x == "equal" or not hasattr(torch.Tensor, x) for x in names)


def is_meant_to_raise(stack: Stack) -> bool:
    """Tells whether the call stands inside `pytest.raises` or its like."""
    return _stands_in(stack, _EXPECTS_ERROR)


@functools.lru_cache(maxsize=4096)
def is_swallowed(stack: Stack) -> bool:
    """Tells whether a `try` around the call makes no more of its failure than a printed line."""
    for place in stack:
        source = source_of(place.file)
        for node in (x for call in source.calls(place, ()) for x in source.ancestors(call)):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
                break
            if isinstance(attempt := source.parent.get(node), ast.Try) and node in attempt.body:
                rest = attempt.body[attempt.body.index(node) :]
                for handler in filter(_catches_assertions, attempt.handlers):
                    only_checks = all(isinstance(x, ast.Expr | ast.Assert) for x in rest)
                    return only_checks and all(map(_is_idle, handler.body + attempt.orelse))
    return False


def _catches_assertions(handler: ast.ExceptHandler) -> bool:
    kinds = "AssertionError", "Exception", "BaseException"
    return handler.type is None or any(x for kind in kinds for x in reads(handler.type, kind))


def is_reported_late(stack: Stack) -> bool:
    """Tells whether the call is in a subtest of Python 3.10, which reports it after the test."""
    return sys.version_info < (3, 11) and _stands_in(stack, _SUBTEST)


def _stands_in(stack: Stack, name: re.Pattern[str]) -> bool:
    """Tells whether a call or a `with` of that name is around the call, at any depth."""
    around = (
        node
        for place in stack
        for call in source_of(place.file).calls(place, ())
        for node in source_of(place.file).ancestors(call)
    )
    for node in around:
        calls = [x.context_expr for x in node.items] if isinstance(node, ast.With) else [node]
        if any(isinstance(x, ast.Call) and name.search(callee(x)) for x in calls):
            return True
    return False
