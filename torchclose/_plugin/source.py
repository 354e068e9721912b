"""Finds a call in the suite's source, and what surrounds it."""

import ast
import functools
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator

from .stack import CallPlace

_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Module


class SourceFile:
    def __init__(self, file: str) -> None:
        self.parent: dict[ast.AST, ast.AST] = {}
        self._calls: dict[int, list[ast.Call]] = defaultdict(list)
        try:
            with warnings.catch_warnings():  # the suite has had them when it was compiled
                warnings.simplefilter("ignore")
                tree = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError, RecursionError):
            tree = ast.parse("")
        self.is_known = bool(tree.body)
        for node in ast.walk(tree):
            self.parent.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.Call):
                # Some versions of pytest move the calls in an assert to its first line.
                statement = self.statement(node)
                first = statement if isinstance(statement, ast.Assert) else node
                for line in range(first.lineno, (node.end_lineno or node.lineno) + 1):
                    self._calls[line].append(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node itself first."""
        while node in self.parent:
            yield node
            node = self.parent[node]
        yield node

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(each for each in self.ancestors(node) if isinstance(each, ast.stmt))

    def siblings(self, statement: ast.stmt) -> tuple[list[ast.stmt], list[ast.stmt]]:
        """Those before it in its block, and those after it."""
        fields = (value for _, value in ast.iter_fields(self.parent[statement]))
        block = next(x for x in fields if isinstance(x, list) and statement in x)
        at = block.index(statement)
        return block[:at], block[at + 1 :]

    def later_reads(self, statement: ast.stmt, variable: str) -> Iterator[ast.expr]:
        """Those that see what the statement stored."""
        scope = next(x for x in self.ancestors(statement) if isinstance(x, _SCOPES))
        for read in reads(scope, variable):
            between = (
                sibling
                for each in self.ancestors(read)
                if isinstance(each, ast.stmt)
                for sibling in self.siblings(each)[0]
                if sibling.lineno > statement.lineno
            )
            is_later = (read.lineno, read.col_offset) > (statement.lineno, statement.col_offset)
            if is_later and not any(_overwrites(x, variable) for x in between):
                yield read

    def is_local(self, store: ast.AST, variable: str) -> bool:
        """Whether `later_reads` finds all who can see a value that was stored there."""
        around = list(self.ancestors(store))
        scope = next(x for x in around if isinstance(x, _SCOPES))
        if isinstance(scope, ast.Module):
            return False
        nodes, root = list(ast.walk(scope)), variable.partition(".")[0].partition("[")[0]
        is_bound = any(
            isinstance(x, ast.Name) and x.id == root and isinstance(x.ctx, ast.Store) for x in nodes
        )
        is_shared = any(isinstance(x, ast.Global | ast.Nonlocal) and root in x.names for x in nodes)
        # An earlier line of a loop, or of an inner function, runs later too.
        rerun: list[ast.AST] = [x for x in around if isinstance(x, ast.For | ast.While)]
        rerun += [x for x in nodes[1:] if isinstance(x, ast.FunctionDef | ast.Lambda)]
        line = self.statement(store).lineno
        is_read_above = any(read.lineno < line for x in rerun for read in reads(x, variable))
        return is_bound and root == variable and not (is_shared or is_read_above)

    def calls(self, place: CallPlace, names: tuple[str, ...]) -> list[ast.Call]:
        """The call at that place. If its columns are lost, those on its line with these names."""
        on_line, span = self._calls.get(place.line, []), place.span()
        exact = [
            x for x in on_line if (x.lineno, x.end_lineno, x.col_offset, x.end_col_offset) == span
        ]
        named = [x for x in on_line if callee(x) in names] or on_line
        return exact or [x for x in named if x.lineno <= place.line] or named


def reads(tree: ast.AST, variable: str) -> Iterator[ast.expr]:
    for node in ast.walk(tree):
        is_variable = isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)
        if is_variable and ast.unparse(node) == variable:
            yield node  # type: ignore[misc]


def _overwrites(statement: ast.stmt, variable: str) -> bool:
    if not isinstance(statement, ast.Assign) or any(reads(statement.value, variable)):
        return False
    return any(
        isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node) == variable
        for target in statement.targets
        for node in ast.walk(target)
    )


def callee(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


# A test and its helpers take a few files at a time, and a syntax tree is large.
source_of = functools.lru_cache(maxsize=32)(SourceFile)
