"""What error is acceptable. Each module here holds one kind of verdict, and all of its numbers."""

import enum
from dataclasses import dataclass


class Outcome(enum.Enum):
    RIGHT = enum.auto()
    WRONG = enum.auto()
    # The result was not compared, or a wrong one would have passed too.
    CANNOT_TELL = enum.auto()


@dataclass(frozen=True)
class Verdict:
    """The judgement of one result. Only RIGHT is truthy, so that doubt never passes.

    `reason` is empty for RIGHT. Otherwise it says what is wrong or what prevents a judgement, in
    words that can follow the result's name.
    """

    outcome: Outcome
    reason: str = ""

    def __bool__(self) -> bool:
        return self.outcome is Outcome.RIGHT


RIGHT = Verdict(Outcome.RIGHT)


def wrong(reason: str) -> Verdict:
    return Verdict(Outcome.WRONG, reason)


def cannot_tell(reason: str) -> Verdict:
    return Verdict(Outcome.CANNOT_TELL, reason)
