"""Finds a call in the suite's source, and what surrounds it."""

import ast
import bisect
import functools
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeGuard, TypeVar

from .stack import CallPlace

COLLECTS = ("append", "add", "extend")
_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Module

_Node = TypeVar("_Node", ast.expr, ast.stmt)
_Position = tuple[int, int]  # a line and a column


class SourceFile:
    """The syntax tree of a file, indexed so that no question searches a whole function.

    A file that cannot be read or parsed counts as empty, and `is_known` is then False. A variable
    is the text of a name or an attribute, such as `ok` or `self.ok`.
    """

    def __init__(self, file: str) -> None:
        self.parent: dict[ast.AST, ast.AST] = {}
        self._calls: dict[int, list[ast.Call]] = defaultdict(list)
        self._blocks: dict[ast.stmt, list[ast.stmt]] = {}
        self._scopes: dict[ast.AST, _Scope] = {}
        try:
            with warnings.catch_warnings():  # the suite has had them when it was compiled
                warnings.simplefilter("ignore")
                tree = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError, RecursionError):
            tree = ast.parse("")
        self.is_known = bool(tree.body)
        for node in ast.walk(tree):
            self.parent.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            for block in _blocks_of(node):
                self._blocks.update(dict.fromkeys(block, block))
            if isinstance(node, ast.Call):
                # Some versions of pytest move the calls in an assert to its first line.
                statement = self.statement(node)
                first = statement if isinstance(statement, ast.Assert) else node
                for line in range(first.lineno, (node.end_lineno or node.lineno) + 1):
                    self._calls[line].append(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yields the node, and then each node around it, up to the module."""
        while node in self.parent:
            yield node
            node = self.parent[node]
        yield node

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(each for each in self.ancestors(node) if isinstance(each, ast.stmt))

    def following(self, statement: ast.stmt) -> list[ast.stmt]:
        """Lists the statements after this one in its block."""
        block = self._blocks[statement]
        return block[block.index(statement) + 1 :]

    def _scope_of(self, node: ast.AST) -> "_Scope":
        scope = next(x for x in self.ancestors(node) if isinstance(x, _SCOPES))
        if scope not in self._scopes:
            self._scopes[scope] = _Scope(scope, self)
        return self._scopes[scope]

    def later_reads(self, statement: ast.stmt, variable: str) -> Iterator[ast.expr]:
        """Yields the later reads of the variable that can see what the statement stored in it."""
        scope, position = self._scope_of(statement), _start(statement)
        while read := _first_after(scope.reads[variable], position):
            position = _start(read)
            for around in (x for x in self.ancestors(read) if isinstance(x, ast.stmt)):
                block = self._blocks[around]
                overwrite = _first_after(scope.overwrites[block[0], variable], _end(statement))
                if overwrite and _start(overwrite) < _start(around):
                    position = _end(block[-1])  # it hides the value from the rest of its block
                    break
            else:
                yield read

    def last_assigned(self, statement: ast.stmt, variable: str) -> ast.expr | None:
        """Gives the expression last assigned to the variable before the statement, in its block."""
        stores = self._scope_of(statement).overwrites[self._blocks[statement][0], variable]
        at = bisect.bisect_left(stores, _start(statement), key=_start)
        return getattr(stores[at - 1], "value", None) if at else None

    def is_local(self, store: ast.AST, variable: str) -> bool:
        """Tells whether `later_reads` finds every read that can see a value stored there."""
        scope = self._scope_of(store)
        # An earlier line of a loop, or of an inner function, runs later too.
        loops = [x for x in self.ancestors(store) if isinstance(x, ast.For | ast.While)]
        rerun = [_first_after(scope.reads[variable], _start(loop)) for loop in loops]
        rerun += scope.inner_reads[variable][:1]
        line = self.statement(store).lineno
        return variable in scope.locals and not any(x and x.lineno < line for x in rerun)

    def calls(self, place: CallPlace, names: tuple[str, ...]) -> list[ast.Call]:
        """Finds the call at that place, as a list of one.

        If the place's columns are lost, it lists the calls on its line, and prefers those with
        `names`.
        """
        on_line, span = self._calls.get(place.line, []), place.span()
        exact = [
            x for x in on_line if (x.lineno, x.end_lineno, x.col_offset, x.end_col_offset) == span
        ]
        named = [x for x in on_line if callee(x) in names] or on_line
        return exact or [x for x in named if x.lineno <= place.line] or named


class _Scope:
    """The reads and overwrites of each variable in a function, sorted for a binary search."""

    def __init__(self, scope: ast.AST, source: SourceFile) -> None:
        self.reads: dict[str, list[ast.expr]] = defaultdict(list)
        self.inner_reads: dict[str, list[ast.expr]] = defaultdict(list)  # in inner functions
        # By the first statement of their block, and the variable.
        self.overwrites: dict[tuple[ast.stmt, str], list[ast.stmt]] = defaultdict(list)
        nodes = list(ast.walk(scope))
        for read in sorted(filter(_is_read, nodes), key=_start):
            if not _only_adds(read, source):
                self.reads[variable := ast.unparse(read)].append(read)
                functions = ast.Lambda | _SCOPES
                if next(x for x in source.ancestors(read) if isinstance(x, functions)) is not scope:
                    self.inner_reads[variable].append(read)
        for block in (block for node in nodes for block in _blocks_of(node)):
            for statement in block:
                for variable in _overwritten(statement):
                    self.overwrites[block[0], variable].append(statement)
        bound = {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        shared = {
            name for x in nodes if isinstance(x, ast.Global | ast.Nonlocal) for name in x.names
        }
        self.locals = set() if isinstance(scope, ast.Module) else bound - shared


def _start(node: ast.expr | ast.stmt) -> _Position:
    return node.lineno, node.col_offset


def _end(node: ast.stmt) -> _Position:
    return node.end_lineno or node.lineno, node.end_col_offset or 0


def _first_after(nodes: list[_Node], position: _Position) -> _Node | None:
    at = bisect.bisect_right(nodes, position, key=_start)
    return nodes[at] if at < len(nodes) else None


def _blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    fields = (value for _, value in ast.iter_fields(node))
    return [x for x in fields if isinstance(x, list) and x and isinstance(x[0], ast.stmt)]


def _is_read(node: ast.AST) -> TypeGuard[ast.expr]:
    return isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)


def _only_adds(read: ast.expr, source: SourceFile) -> bool:
    """Tells whether the read leaves a False where it is, as `oks.append(x)` does."""
    match source.parent[read], source.parent.get(source.parent[read]):
        case ast.Attribute(attr=method), ast.Call():
            return method in COLLECTS
        case ast.BoolOp() | ast.BinOp(op=ast.BitAnd()), ast.Assign(targets=[target]):
            return ast.unparse(target) == ast.unparse(read)
    return False


def reads(tree: ast.AST, variable: str) -> Iterator[ast.expr]:
    """Yields each read of the variable within the tree."""
    return (x for x in ast.walk(tree) if _is_read(x) and ast.unparse(x) == variable)


def _overwritten(statement: ast.stmt) -> list[str]:
    """Lists the variables that the statement assigns to without reading their old values."""
    if not isinstance(statement, ast.Assign):
        return []
    nodes = (node for target in statement.targets for node in ast.walk(target))
    stored = [ast.unparse(x) for x in nodes if isinstance(getattr(x, "ctx", None), ast.Store)]
    return [variable for variable in stored if not any(reads(statement.value, variable))]


def callee(call: ast.Call) -> str:
    """Gives the last name of what is called: `allclose` for `torch.allclose(a, b)`."""
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


# A test and its helpers take a few files at a time, and a syntax tree is large.
source_of = functools.lru_cache(maxsize=32)(SourceFile)
