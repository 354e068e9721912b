"""What the source says of an expression's value, given that a comparison returned False."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

_EQUAL = ast.Eq | ast.Is
_UNEQUAL = ast.NotEq | ast.IsNot
_DEEPEST = 4  # `x = [x]` would nest without end


class Truth(NamedTuple):
    """What is known of an expression that holds a verdict: its truth, and where in it that lies.

    If a comparison `c` returns False, `not c` is `Truth(True)`, and `{"ok": [c]}` is `Truth(False,
    ("ok", 0))`.
    """

    truth: bool | None  # None if the source does not say
    # Where the verdict lies in containers, the outermost first. None stands for any key.
    path: tuple[object, ...] = ()

    def whole(self) -> "Truth":
        """Gives the value that reduces the containers to the verdict, as `all` does."""
        return Truth(self.truth)

    def negated(self) -> "Truth":
        return Truth(None if self.truth is None else not self.truth)

    def under(self, key: object) -> "Truth":
        """Gives a container that holds this value under `key`."""
        return Truth(self.truth, (key, *self.path)[:_DEEPEST])

    def at(self, key: object) -> "Truth | None":
        """Gives the item under `key`, or None if that item does not hold the verdict."""
        if self.path and None not in (key, self.path[0]) and key != self.path[0]:
            return None
        return Truth(self.truth, self.path[1:])

    def compared(self, operator: ast.cmpop, other: ast.expr) -> "Truth | None":
        """Gives the result of comparing this value with `other`, or None if it cannot be followed.

        Equality with a variable gives a value of unknown truth.
        """
        try:
            literal = ast.literal_eval(other)
        except (ValueError, TypeError):
            return Truth(None) if isinstance(operator, _EQUAL | _UNEQUAL) else None
        if isinstance(operator, ast.In | ast.NotIn):  # as in `False not in verdicts`
            if not isinstance(literal, bool) or not self.path:
                return None
            is_found = True if literal == self.truth else None
            return Truth(is_found) if isinstance(operator, ast.In) else Truth(is_found).negated()
        if isinstance(literal, list | tuple | set) and literal and all(x is True for x in literal):
            literal = True
        # As in `len(wrong) == 0`. What is falsy need not equal any one falsy value.
        if isinstance(literal, bool) or (self.truth and not literal):
            if isinstance(operator, _EQUAL):
                return self.whole() if literal else self.negated()
            if isinstance(operator, _UNEQUAL) or (isinstance(operator, ast.Gt) and not literal):
                return self.negated() if literal else self.whole()
        return None

    def assigned_to(self, target: ast.AST) -> Iterator[tuple[str, "Truth"]]:
        """Yields each variable that holds the verdict after `target = value`, and its value."""
        match target:
            case ast.Tuple() | ast.List():
                for each in target.elts:
                    if item := self.at(key_in(target, each)):
                        yield from item.assigned_to(each)
            case ast.Starred():
                yield from self.whole().assigned_to(target.value)
            case ast.Subscript():
                yield from self.under(key_of(target.slice)).assigned_to(target.value)
            case _:
                yield ast.unparse(target), self


def key_of(node: ast.AST | None) -> object:
    """Gives the value of a constant, or None, which stands for any key."""
    return node.value if isinstance(node, ast.Constant) else None


def key_in(container: ast.Tuple | ast.List | ast.Set | ast.Dict, item: ast.AST) -> object:
    """Gives the key or the index of an item in a literal container, or None if it is not known."""
    if isinstance(container, ast.Dict):
        items = zip(container.keys, container.values, strict=True)
        return next((key_of(key) for key, value in items if value is item), None)
    if any(isinstance(each, ast.Starred) for each in container.elts):
        return None
    return next(at for at, each in enumerate(container.elts) if each is item)
