"""Why a right gradient may not be told from a wrong one."""

EDGE = (
    "`fn` is not finite a step to one side, so this is the edge of its domain or its range. "
    "Move the input away from it."
)
OVERFLOW = "an output or a slope is infinite, or too large for this dtype."
KINK = (
    "`fn` is not smooth there. Its slope depends on the side and on the step, as at a kink, "
    "a tie or a jump. Move the input away from it."
)
NOISE = (
    "the outputs are rounded so coarsely, or vary so much from call to call, that a wrong "
    "gradient could hide in the differences."
)
FLAT = (
    "autograd gives zero and no step moves the outputs, but they are rounded so coarsely that a "
    "small gradient would not move them either. If `fn` does not use it, let it not require grad."
)
ROUNDING = (
    "rounding in this dtype moves the gradient so far that a wrong one could not be told from it. "
    "Check it in more precision."
)
CROWDED = (
    "rounding, kinks or small errors in all the elements add up to enough to hide a wrong one. "
    "Use a smaller tensor."
)
COPIED = (
    "it is an inference tensor, or shares its memory. So the check steps a stand-in, but `fn` does "
    "not take it from its arguments. Give `fn` a clone of it, and let `fn` use that."
)
EXPANDED = (
    "its elements lie on one another, so no step moves one alone, and a copy would no longer be "
    "the memory that `fn` shares or finds. Give `fn` a clone of it."
)
NOT_FOUND = (
    "it was computed beforehand, and `fn` reaches it in a way that the check cannot follow. "
    "Put it among `inputs`, or detach it."
)


def refusal(name: str, reason: str) -> RuntimeError:
    """Returns the error for a doubt. A test that expects an AssertionError must not take it."""
    return RuntimeError(
        f"torchclose: cannot tell whether the gradient of {name} is right: {reason}"
    )
