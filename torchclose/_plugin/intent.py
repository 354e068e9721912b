"""What the source of a comparison says of its operands, where their values cannot tell."""

import ast
import enum
import functools
import re

from .flow import COMPARISONS
from .source import callee, source_of
from .stack import CallPlace, Stack
from .value import key_of

_NAMED_AS_REFERENCE = re.compile(
    r"(?<![a-z])(expect|ref|want|desired|gold|target|baseline|truth|oracle|zeros?(?![a-z]))",
    re.IGNORECASE,
)
_MENTIONS_NAN = re.compile(r"\bnans?\b", re.IGNORECASE)
_NAN = r"(\w+\.nan|float\('nan'\))"
_WRITTEN_AS_NAN = re.compile(
    rf"{_NAN}|.*\.(new_)?full(_like)?\(.*{_NAN}.*|\w+\.(tensor|array)\([\[(]*{_NAN}.*",
    re.IGNORECASE,
)


class ReferenceSide(enum.Enum):
    """Which operand the test takes for the right result."""

    FIRST = enum.auto()
    SECOND = enum.auto()
    UNKNOWN = enum.auto()


def _operands(call: ast.Call) -> list[str]:
    """Gives the text of the first two operands: `["x", "other=y"]` for `f(x, other=y)`."""
    given: list[ast.AST] = [*call.args, *call.keywords]
    is_method = isinstance(call.func, ast.Attribute) and len(call.args) == 1
    if is_method and callee(call) in COMPARISONS:  # as in `x.allclose(y)`
        given.insert(0, call.func.value)  # type: ignore[attr-defined]
    return [ast.unparse(x) for x in given[:2]]


@functools.lru_cache(maxsize=4096)
def reference_in(stack: Stack) -> ReferenceSide:
    """Tells by its name which operand is the reference, as in `check(ref, out)`.

    `check(out, expected)` and `check(residual, torch.zeros(3))` name the second. The outermost call
    that names one counts. A helper's parameters do not: its callers may give them in either order.
    """
    for place in reversed(stack):
        source = source_of(place.file)
        for call in source.calls(place, COMPARISONS):
            helpers = (x for x in source.ancestors(call) if isinstance(x, ast.FunctionDef))
            parameters = {y.arg for x in helpers if place is not stack[-1] for y in x.args.args}
            sides = zip((ReferenceSide.FIRST, ReferenceSide.SECOND), _operands(call), strict=False)
            for side, text in sides:
                # Not the arguments within: the result may be `kernel(torch.zeros(3))`.
                head = text.partition("(")[0]
                if head.partition(".")[0] not in parameters and _NAMED_AS_REFERENCE.search(head):
                    return side
    return ReferenceSide.UNKNOWN


@functools.lru_cache(maxsize=4096)
def tests_for_nan(place: CallPlace, is_in_helper: bool) -> bool:
    """Tells whether the call compares a variable with itself on purpose, to find a NaN.

    That is so for `if not allclose(x, x)`, for a helper's `assert equal(x, x)`, and for a statement
    whose message mentions NaN. Any other such call may be a slip.
    """
    source = source_of(place.file)

    def does(call: ast.Call) -> bool:
        texts = _operands(call)
        if len(texts) != 2 or texts[0] != texts[1] or "(" in texts[0]:
            return False
        only_branches = any(
            isinstance(choice := source.parent.get(x), ast.If | ast.IfExp) and x is choice.test
            for x in source.ancestors(call)
        )
        parts = ast.walk(source.statement(call))
        says_so = any(_MENTIONS_NAN.search(str(key_of(x))) for x in parts)
        return only_branches or says_so or (is_in_helper and callee(call) == "equal")

    calls = source.calls(place, COMPARISONS)
    return bool(calls) and all(map(does, calls))


@functools.lru_cache(maxsize=4096)
def expects_nan(stack: Stack) -> bool:
    """Tells whether the second operand is written out as NaN, in the call or where it is set."""
    for place in stack:
        source = source_of(place.file)
        for call in source.calls(place, COMPARISONS):
            for text in _operands(call)[1:]:
                value = source.last_assigned(source.statement(call), text)
                if _WRITTEN_AS_NAN.fullmatch(ast.unparse(value) if value else text):
                    return True
    return False
