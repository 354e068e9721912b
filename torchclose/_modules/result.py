"""What compare_modules returns."""

from dataclasses import dataclass

from .._core.comparison import Comparison


@dataclass(frozen=True)
class Layer:
    """One call of a module of the port, judged by its output with the largest error.

    Attributes:
        name: The module's name in the port. That of the model itself is "".
        call: Which of the module's calls, counted from 0.
        roundings: The error, in roundings. It is infinite for another shape, for integers that
            must be equal, for a NaN or an infinity on one side, and if only the weights differ.
        comparison: The statistics of that output, or None if there was none of the same shape.
        counterparts: The reference's names for the module: several if the port fused them, and
            none if the module was judged by what the next one took from it.

    Example:
        >>> import copy, torch, torchclose
        >>> reference = torch.nn.Sequential(torch.nn.Linear(32, 32))
        >>> port = torch.nn.Sequential()
        >>> port.add_module("proj", copy.deepcopy(reference[0]))
        >>> layer = torchclose.compare_modules(port, reference, torch.ones(32)).layers[0]
        >>> layer.name, layer.counterparts, layer.roundings
        ('proj', ('0',), 0.0)
    """

    name: str
    call: int
    roundings: float
    comparison: Comparison | None
    counterparts: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class ModuleComparison:
    """What `compare_modules` found. It is truthy if nothing is wrong, and prints as a report.

    Attributes:
        layers: A `Layer` for each call that was compared, in the order in which the calls return.
            Then follows each module that never ran and whose weights differ, and last the model.
        wrong: Those with an error above `max_roundings`. The model itself is among them if its
            output is wrong and no layer explains that.

    Example:
        >>> import torch, torchclose
        >>> port, reference = (torch.nn.Sequential(f) for f in (torch.nn.ReLU(), torch.nn.Tanh()))
        >>> result = torchclose.compare_modules(port, reference, torch.ones(8))
        >>> bool(result), [layer.name for layer in result.wrong]
        (False, ['0'])
    """

    layers: tuple[Layer, ...]
    wrong: tuple[Layer, ...]
    _text: str

    def __bool__(self) -> bool:
        return not self.wrong

    def __repr__(self) -> str:
        return self._text
