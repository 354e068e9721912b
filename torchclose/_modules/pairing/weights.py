"""Which weights of the reference each of the port's stands for, and in which layout."""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._core.judge.layers import coarsest, is_16_bit
from ..._core.tolerance import Tolerance
from ..._weights.layouts import layout_between
from ..._weights.sketches import sample_of
from ..names import NUMBER, family, numbered_like
from ..tensors import Comparands, cast, has_floats, operands
from ..trace.run import ROOT, Key, Run, WeightRecord
from ..trace.widening import ExactWeight
from .plan import Link, Plan
from .samples import sampled

# Makes the port's tensor out of one for each counterpart.
Arrangement = Callable[[list[torch.Tensor]], torch.Tensor]
Named = dict[str, WeightRecord]


@dataclass(eq=False)
class WeightPair:
    """A parameter or buffer of the port, `mine`, and the reference's that it is made from."""

    plan: Plan
    link: Link  # which says how the counterparts are joined
    module: str  # the innermost paired one around it
    name: str
    mine: WeightRecord
    theirs: list[WeightRecord]
    their_names: list[str]
    is_same_class: bool
    has_adapter: bool  # a matrix beside it has no counterpart, and may have been merged into it

    def _their_values(self) -> list[torch.Tensor]:
        return [values for x in self.theirs if (values := x.values) is not None]

    def _ways(
        self, actual: torch.Tensor, theirs: list[torch.Tensor]
    ) -> Iterator[tuple[Arrangement, bool]]:
        """Yields each arrangement that gives the shape of `actual`, as `arrangement` returns it."""
        for dim in (0,) if self.link.is_plain else (0, 1):
            if not self.link.can_join(theirs, dim):
                continue
            whole = self.link.joined(theirs, dim)
            sizes = [[n for n in x.shape if n != 1] for x in (actual, whole)]
            shape = actual.shape if sizes[0] == sizes[1] else whole.shape
            # A norm of the queries or keys is permuted with them.
            may_permute = bool(self.plan.rotary) and actual.dim() == 1
            layout = layout_between(actual, whole.reshape(shape), may_permute)
            if not layout and shape != actual.shape == shape[::-1] and len(shape) == 2:
                layout = layout._replace(order=(1, 0))
            if layout or shape == actual.shape:
                way = functools.partial(_arranged, self.link, dim, shape, layout)
                yield way, bool(layout.order) and shape == actual.shape

    @functools.cached_property
    def arrangement(self) -> tuple[Arrangement, bool] | None:
        """The arrangement that comes nearest, and whether it transposes what had the right shape.

        It is None if no arrangement fits, or if a side has only samples.
        """
        actual, theirs = self.mine.values, self._their_values()
        if actual is None or self.is_sampled:
            return None
        ways = list(self._ways(actual, theirs))
        if len(ways) > 1:
            ways.sort(key=lambda way: sample_of(actual).distance(sample_of(way[0](theirs))))
        return ways[0] if ways else None

    @property
    def is_restated(self) -> bool:
        """Whether its module, or one of its family that ran, does another share of the work."""
        if self.module in self.plan.port.calls:
            return self.module in self.plan.restated
        return family(self.module) in map(family, self.plan.restated)

    @property
    def is_sampled(self) -> bool:
        """Whether a recording holds only some lines of the reference's weight."""
        return any(x.values is None for x in self.theirs)

    def comparands(self, may_transpose: bool = True) -> Comparands | None:
        """Pairs the values, or the samples, in the port's layout.

        It returns None if the shapes do not fit, or if the dtypes differ and one is quantized.
        Without `may_transpose`, a square weight stays as it is, if both modules are of one class.
        """
        dtypes = self.mine.dtype, self.theirs[0].dtype
        is_quantized = any(x.itemsize == 1 or not x.is_floating_point for x in dtypes)
        if is_quantized and dtypes[0] != dtypes[1]:
            return None
        may_transpose |= not self.is_same_class
        if self.is_sampled:
            found = sampled(self.mine, self.theirs, self.link, may_transpose)
            return Comparands(*found, None) if found else None
        if not self.arrangement or (actual := self.mine.values) is None:
            return None
        (arranged, transposes), theirs = self.arrangement, self._their_values()
        if transposes and self.link.is_plain and not may_transpose:
            return operands(actual, theirs[0].reshape(actual.shape))
        return operands(actual, arranged(theirs))

    def dtype(self, pair: Comparands) -> torch.dtype:
        """Gives the dtype whose rounding may separate the two.

        A weight in float32 may have been in the model's 16-bit dtype on its way.
        """
        dtype = coarsest(self.mine.dtype, *(x.dtype for x in self.theirs))
        narrow = self.plan.precision
        if is_16_bit(narrow) and dtype.itemsize > 2 and has_floats(pair.actual):
            return narrow if any(_has_values(cast(x, narrow), x) for x in pair[:2]) else dtype
        return dtype


def _arranged(link: Link, dim: int, shape: torch.Size, layout: Any, tensors: Any) -> Any:
    return layout.apply(link.joined(tensors, dim).reshape(shape))


def _has_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Tells whether the two tensors have exactly the same values."""
    return bool(Comparands(a, b, None).comparison(Tolerance(0.0, 0.0, True)))


def _weights_of(run: Run, name: str, paired: Container[str]) -> Named:
    """Gives a module's weights and those of its unpaired children, by their names within it."""
    found = dict(run.modules[name].weights)
    for child in (x for x in run.children[name] if run.modules[x].name not in paired):
        part = child.rpartition(".")[2]
        found.update({f"{part}.{key}": x for key, x in _weights_of(run, child, paired).items()})
    return found


def _partners(mine: Named, theirs: Named) -> dict[str, str]:
    """Maps the names of one module's weights to those of its counterpart's.

    Equal names pair first. If as many are then left on both sides, each pairs with the only one of
    its rank or size.
    """
    found = {name: name for name in mine if name in theirs}
    sides = [{name: x for name, x in side.items() if name not in found} for side in (mine, theirs)]
    marks = (lambda x: x.is_matrix), (lambda x: x.numel)
    for mark in marks if len(sides[0]) == len(sides[1]) else ():
        for name, weight in sides[0].items():
            a, b = ([key for key, x in side.items() if mark(x) == mark(weight)] for side in sides)
            found |= {name: b[0]} if len(a) == len(b) == 1 else {}
    return found


def _module_pairs(plan: Plan) -> dict[str, tuple[Link, Sequence[str]]]:
    """Gives each paired module of the port its link and the names of its counterparts.

    A module that never ran, such as an expert, pairs like one of its family that did, or else by
    name.
    """
    pairs: dict[str, tuple[Link, Sequence[str]]] = {
        name: (link, link.names) for (name, number), link in plan.links.items() if number == 0
    }
    patterns = {
        family(name): link
        for name, (link, names) in pairs.items()
        if all(NUMBER.findall(x) == NUMBER.findall(name) for x in names)
    }
    taken = {x for _, names in pairs.values() for x in names}
    for name in (x.name for x in plan.port.modules.values() if x.weights):
        link, names = plan.links[ROOT], [plan.namesakes.get(name, "")]
        if family(name) in patterns:
            link = patterns[family(name)]
            names = [numbered_like(x, name) for x in link.names]
        is_free = all(x in plan.reference.modules and x not in taken for x in names)
        if is_free and name not in pairs and name not in plan.port.calls:
            pairs[name] = link, names
    return pairs


class PairedWeights:
    """The parameters and buffers of both models, matched under a plan.

    `pairs` has those with a counterpart. `lone` has the names of the others, by the port's module
    and then under "port" or "reference".
    """

    def __init__(self, plan: Plan) -> None:
        self.pairs: list[WeightPair] = []
        self.lone = defaultdict[str, dict[str, list[str]]](dict)  # for each model
        self._plan, self._modules = plan, _module_pairs(plan)
        mine = {*self._modules, *plan.declined}
        theirs = {x for _, names in self._modules.values() for x in names}
        for name, (link, names) in self._modules.items():
            if not (link.folded or name in plan.declined):
                others = {x: _weights_of(plan.reference, x, theirs) for x in names}
                self._add(link, name, _weights_of(plan.port, name, mine), others)

    def _add(self, link: Link, module: str, mine: Named, theirs: dict[str, Named]) -> None:
        """Pairs the weights of one module of the port with those of each of its counterparts."""
        plan, partners = self._plan, {x: _partners(mine, side) for x, side in theirs.items()}
        common = [x for x in mine if all(x in found for found in partners.values())]
        lone = [("port", module, x, weight) for x, weight in mine.items() if x not in common]
        for other, side in theirs.items():
            used = {partners[other][x] for x in common}
            lone += [("reference", other, x, weight) for x, weight in side.items() if x not in used]
        for model, owner, name, _ in lone:
            self.lone[module].setdefault(model, []).append(f"{owner}.{name}".lstrip("."))
        adapters = [x for *_, x, weight in lone if weight.is_parameter and weight.is_matrix]
        for name in common:
            full, inner = f"{module}.{name}".lstrip("."), name[: name.rfind(".") + 1]
            names = [f"{other}.{found[name]}".lstrip(".") for other, found in partners.items()]
            weights = [theirs[other][found[name]] for other, found in partners.items()]
            kind = plan.port.modules[full.rpartition(".")[0]].kind
            is_same_class = kind == plan.reference.modules[names[0].rpartition(".")[0]].kind
            # The model itself holds all that has no counterpart.
            beside = (x.startswith(inner) and (module or inner or "." not in x) for x in adapters)
            if all(x.source is not None and x.numel for x in (mine[name], *weights)):
                facts = full, mine[name], weights, names, is_same_class, any(beside)
                self.pairs.append(WeightPair(plan, link, module, *facts))

    def counterparts(self, key: Key) -> tuple[str, ...]:
        """Gives the reference's names for a call, or for a module that never ran."""
        if link := self._plan.links.get(key):
            return link.names
        return tuple(self._modules[key[0]][1]) if key[0] in self._modules else ()

    def exact(self) -> tuple[list[ExactWeight], list[ExactWeight]]:
        """Lists, for the port and then the reference, the weights that only rounding separates.

        Each comes with the reference's values, which a run in float32 uses in its place.
        """
        mine, theirs = [], []
        for weight in self.pairs:
            own, pair = weight.mine.source, weight.comparands()
            if not (pair and isinstance(own, torch.Tensor) and has_floats(own)):
                continue
            dtype = weight.dtype(pair)
            if weight.is_sampled:  # the reference's values are known only if they are the port's
                mine += [ExactWeight(own, own.detach)] if _has_values(*pair[:2]) else []
            elif is_16_bit(dtype) and _has_values(*(cast(x, dtype) for x in pair[:2])):
                mine.append(ExactWeight(own, lambda x=weight: x.comparands().expected))  # type: ignore[misc, union-attr]
                sources = (x.source for x in weight.theirs)
                theirs += [ExactWeight(x, x.detach) for x in sources if isinstance(x, torch.Tensor)]
        return mine, theirs
