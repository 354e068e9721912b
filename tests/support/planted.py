"""Seeded bugs of every kind that `explain` knows, amid rounding noise and stray mismatches."""

import math
import random
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchclose._core.comparison import compare_under
from torchclose._explain.diagnosis import diagnose

TOLERANCES = {
    torch.bfloat16: (1.6e-2, 1e-2),
    torch.float16: (2e-3, 2e-3),
    torch.float32: (1e-5, 1e-5),
    torch.float64: (1e-9, 1e-9),
}


@dataclass
class Case:
    actual: torch.Tensor
    expected: torch.Tensor
    rtol: float
    atol: float
    place: torch.Tensor | None  # None if the bug is nearly everywhere
    kind: str
    dims: tuple[int, ...] | None = None
    value: float | None = None
    name: str = ""

    def has_place(self, regions):
        """Whether the regions and the true place each lie mostly in the other."""
        found = torch.zeros(self.actual.shape, dtype=torch.bool)
        for region in regions:
            found[region] = True
        if self.place is None:
            return not regions or self.kind == "trend" or bool(found.float().mean() > 0.6)
        both = (found & self.place).sum()
        return bool(both >= 0.9 * self.place.sum() and both >= 0.5 * found.sum())

    def has_cause(self, causes):
        return any(
            cause.kind == self.kind
            and self.dims in (None, cause.dims)
            and (self.value is None or math.isclose(cause.value, self.value, rel_tol=0.02))
            for cause in causes[:2]
        )


class Planter:
    """A right result of a random shape, dtype and scale, and the ways to spoil it."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        leading = [pick.randint(2, 8) for _ in range(pick.choice([0, 0, 1, 2, 2, 3]))]
        longest = max(40, int((120_000 / math.prod(leading)) ** 0.5))
        self.shape = (*leading, pick.randint(24, longest), pick.randint(24, longest))
        self.dtype = pick.choice(list(TOLERANCES))
        self.scale = pick.choice([0.05, 1, 1, 20])
        self.exact = self.normal() * self.scale
        self.sound = self.exact + self.normal() * self.scale * torch.finfo(self.dtype).eps / 8
        self.rtol, self.atol = TOLERANCES[self.dtype]

    def normal(self, shape=None):
        return torch.randn(shape or self.shape, generator=self.generator, dtype=torch.float64)

    def dim(self):
        return self.random.randrange(len(self.shape))

    def positions(self, dim):
        dim %= len(self.shape)
        return torch.arange(self.shape[dim]).view(-1, *[1] * (len(self.shape) - 1 - dim))

    def tile(self):
        inside = True
        for dim in (-2, -1):
            side = self.random.choice([n for n in (8, 16, 32, 64) if 3 * n <= self.shape[dim]])
            chosen = self.random.randrange(self.shape[dim] // side)
            inside = inside & (self.positions(dim) // side == chosen)
        if len(self.shape) > 2 and self.random.random() < 0.5:
            inside = inside & (self.positions(0) == self.random.randrange(self.shape[0]))
        return inside

    def tiles(self):
        return self.tile() | self.tile() | self.tile()

    def slices(self):
        dim = self.dim()
        count = self.random.randint(1, min(5, self.shape[dim] // 2))
        chosen = torch.tensor(self.random.sample(range(self.shape[dim]), count))
        return torch.isin(self.positions(dim), chosen)

    def edge(self, dim=None):
        dim = dim or self.random.choice([-2, -1])
        return self.positions(dim) >= (self.shape[dim] - 1) // 16 * 16

    def two_edges(self):
        return self.edge(-2) | self.edge(-1)

    def diagonal_tiles(self):
        side = self.random.choice([n for n in (8, 16, 32, 64) if 3 * n <= min(self.shape[-2:])])
        return self.positions(-2) // side == self.positions(-1) // side

    def diagonal(self):
        return self.positions(-1) - self.positions(-2) == self.random.choice([0, 0, 1, -1])

    def triangle(self):
        return self.positions(-1) > self.positions(-2)

    def lane(self):
        period = self.random.choice([n for n in (2, 4, 8, 32) if 3 * n <= self.shape[-1]])
        return self.positions(-1) % period == self.random.randrange(period)

    def all_but_a_part(self):
        dim = self.dim()
        return self.positions(dim) >= max(self.shape[dim] // 8, 1)

    # Each of these gives the wrong values, and what is to be said of them.

    def nonfinite(self):
        return torch.full_like(self.sound, self.random.choice([math.nan, math.inf])), {}

    def zero(self):
        return torch.zeros_like(self.sound), {}

    def constant(self):
        value = self.random.choice([-1.0, 7.0, 0.5])
        return torch.full_like(self.sound, value), {"value": value}

    def garbage(self):
        count = math.prod(self.shape) * self.dtype.itemsize
        noise = torch.randint(256, (count,), generator=self.generator, dtype=torch.uint8)
        return noise.view(self.dtype).view(self.shape).double(), {}

    def factor(self):
        value = self.random.choice([2, -1, 0.5, 1.25, 0.9, 8])
        return self.sound * value, {"value": value}

    def offset(self):
        value = self.random.choice([1, -3, 0.5]) * self.scale
        return self.sound + value, {"value": value}

    def _numbers(self):
        dim = self.random.choice([len(self.shape) - 2, len(self.shape) - 1])
        return self.normal(self.positions(dim).shape), {"dims": (dim,)}

    def factor_along(self):
        numbers, said = self._numbers()
        return self.sound * (numbers / 3).exp(), said

    def offset_along(self):
        numbers, said = self._numbers()
        return self.sound + numbers * self.scale, said

    def noise(self):
        return self.sound + self.normal() * self.scale * self.random.choice([0.1, 0.3]), {}

    def shift(self):
        dim = self.random.choice([d for d, size in enumerate(self.shape) if size > 6])
        distance = self.random.choice([1, -1, 2, 3])
        moved = self.sound.roll(distance, dim)
        if self.random.random() < 0.5:
            moved.narrow(dim, min(distance, 0), abs(distance)).zero_()
        return moved, {"dims": (dim,), "value": distance}

    def permutation(self):
        dim = self.random.choice([d for d, size in enumerate(self.shape) if size > 3])
        order = list(range(self.shape[dim]))
        first, second = self.random.sample(order, 2)
        order[first], order[second] = second, self.random.choice([first, second])
        moved = torch.tensor(order).view_as(self.positions(dim)) != self.positions(dim)
        return self.sound.index_select(dim, torch.tensor(order)), {"dims": (dim,), "place": moved}

    def layout(self):
        first, second = self.random.sample(range(len(self.shape)), 2)
        return self.sound.transpose(first, second).reshape(self.shape), {}

    def stride(self):
        rows = self.sound.view(-1, self.shape[-1])
        step = self.shape[-1] + self.random.choice([-1, 1, 8])
        memory = torch.zeros(len(rows) * (self.shape[-1] + 8), dtype=torch.float64)
        for i, row in enumerate(rows):
            memory[i * step : i * step + len(row)] = row
        return memory[: rows.numel()].view(self.shape), {"value": step}

    def trend(self):
        dim = self.random.choice([len(self.shape) - 2, len(self.shape) - 1])
        growth = (self.positions(dim) + 1) / self.shape[dim]
        growth = self.random.choice([growth, growth**2, 1 / (1 + 30 * growth)])
        return self.sound + self.normal() * self.scale * growth / 2, {"dims": (dim,)}

    def _too_tight(self):
        if self.dtype == torch.float64:
            self.dtype = torch.bfloat16
        self.rtol, self.atol = torch.finfo(self.dtype).eps / 4, 0.0

    def bias(self):
        self._too_tight()
        nearest = self.exact.to(self.dtype)
        inner = nearest.nextafter(torch.zeros_like(nearest))
        return nearest.where(nearest.double().abs() <= self.exact.abs(), inner).double(), {}

    def rounding(self):
        self._too_tight()
        return self.sound, {}

    def case(self, kind, place=None, strays=0):
        wrong, said = getattr(self, kind)()
        inside = said.pop("place", None)
        if place:
            inside = getattr(self, place)()
            wrong = wrong.where(inside, self.sound)
        wrong = wrong.contiguous().clone()
        for position in self.random.sample(range(wrong.numel()), strays):
            wrong.view(-1)[position] += self.scale * self.random.choice([-0.5, 3, 40])
        expected = self.exact if self.dtype.itemsize > 2 else self.exact.float()
        return Case(
            wrong.to(self.dtype),
            expected,
            self.rtol,
            self.atol * self.scale,
            None if inside is None else inside.expand(self.shape),
            kind,
            name=f"{kind} in {place or 'all'} of {self.dtype} {self.shape}, {strays} strays",
            **said,
        )


PLACES = (
    *("tile", "tiles", "slices", "edge", "two_edges", "diagonal_tiles"),
    *("diagonal", "triangle", "lane", "all_but_a_part"),
)
LOCAL_KINDS = ("nonfinite", "zero", "constant", "garbage", "factor", "offset", "noise")
WHOLE_KINDS = (
    *("factor", "offset", "factor_along", "offset_along", "shift", "permutation", "layout"),
    *("stride", "trend", "bias", "rounding", "noise"),
)


def planted(seed):
    """Even seeds have a bug in one place, odd ones all over."""
    planter, turn = Planter(seed), seed // 2
    strays = planter.random.choice([0, 1, 2, 5])
    if seed % 2:
        return planter.case(WHOLE_KINDS[turn % len(WHOLE_KINDS)], strays=strays)
    return planter.case(LOCAL_KINDS[turn % len(LOCAL_KINDS)], PLACES[turn % len(PLACES)], strays)


def plain_noise(seed):
    """Errors with no pattern: everywhere, or at some scattered elements."""
    planter = Planter(seed)
    pick = planter.random
    size = planter.rtol * planter.scale * pick.choice([1, 3, 30, 1000])
    share = pick.choice([1, 1, 0.3, 0.01, 0.001])
    is_hit = torch.rand(planter.shape, generator=planter.generator) < share
    planter.noise = lambda: (planter.sound + planter.normal() * min(size, 10) * is_hit, {})
    return planter.case("noise", strays=pick.choice([1, 2, 5]))


def only_rounding(seed):
    """A right result of a common operator in a narrow dtype, and the same in float64.

    Each step is computed in float64 and then rounded. PyTorch's own narrow kernels differ between
    processors, and some approximate.
    """
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = (*[pick.randint(2, 4)] * pick.randint(0, 2), pick.randint(2, 96), pick.randint(8, 128))
    dtype = pick.choice([torch.bfloat16, torch.float16, torch.float32])
    x = torch.randn(shape, generator=generator, dtype=torch.float64) * pick.choice([0.1, 1, 4])
    if pick.random() < 0.3:
        x[..., 1] *= 30

    def rounded(x):
        return x.to(dtype).double()

    weight = rounded(torch.randn(shape[-1], 64, generator=generator, dtype=torch.float64) / 8)
    future = torch.ones(shape[-2], shape[-2]).triu(1).bool()
    functions = torch.nn.functional

    def attention(x, step):
        scores = (x @ x.mT / 8 / shape[-1] ** 0.5).masked_fill(future, -torch.inf)
        return step(scores.softmax(-1)) @ x

    operator = pick.choice(
        [
            lambda x, step: x @ weight,
            lambda x, step: (x @ weight).relu(),
            lambda x, step: (step(x @ x.mT) / 64).masked_fill(future, -9999),
            lambda x, step: x.softmax(-1),
            lambda x, step: x.log_softmax(-1),
            lambda x, step: x.cumsum(-1),
            lambda x, step: step(x.square()).sum(-1),
            lambda x, step: x * step(x.sigmoid()),
            lambda x, step: functions.gelu(x),
            lambda x, step: functions.layer_norm(x, shape[-1:]),
            attention,
        ]
    )
    return operator(rounded(x), rounded).to(dtype), operator(rounded(x), lambda x: x)


class CountedCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def operator_calls(actual, expected, tolerance):
    """Counted below `explain`, which would set the mode aside. Views count too."""
    with CountedCalls() as calls:
        found = compare_under(actual, expected, tolerance)
        diagnose(actual, expected, tolerance, found, ("a", "b"))
    return calls.count
