"""What compare_modules returns."""

from dataclasses import dataclass

from .._core.comparison import Comparison


@dataclass(frozen=True)
class Layer:
    """One call of a module of the port, by its output with the largest error.

    `call` counts from 0. `comparison` is None if the shapes differ.
    """

    name: str
    call: int
    roundings: float
    comparison: Comparison | None


@dataclass(frozen=True, repr=False)
class ModuleComparison:
    """What `compare_modules` found; truthy when no layer is wrong. It prints as a table."""

    layers: tuple[Layer, ...]
    wrong: tuple[Layer, ...]
    _text: str

    def __bool__(self) -> bool:
        return not self.wrong

    def __repr__(self) -> str:
        return self._text
