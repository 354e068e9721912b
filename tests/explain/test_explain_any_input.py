"""Whatever the operators take can be explained, and what is said of it is true."""

import math
import random
import re
from collections import Counter

import pytest
import torch

from torchclose import explain, isclose

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16, torch.float32),
    *(torch.float64, torch.complex64, torch.complex128),
]


def spoiled(pick, values):
    """With one of many bugs, in all of it or in a box."""
    actual, dims = values.clone(), range(values.dim())
    box = tuple(
        slice(start := pick.randrange(size), pick.randint(start + 1, size))
        if pick.random() < 0.4
        else slice(None)
        for size in values.shape
    )
    bugs = [
        lambda x: x * 0,
        lambda x: x * 0 + 7,
        lambda x: x * 2,
        lambda x: x + 3,
        lambda x: x * pick.choice([math.nan, math.inf, 1e30, 1e300, 1e-300]),
        lambda x: x + torch.randn_like(x),
        lambda x: x + (torch.rand_like(x) < 0.1),
        lambda x: x.flatten().flip(0).view_as(x),
    ]
    if dims:
        bugs += [
            lambda x: x.roll(1, pick.choice(dims)),
            lambda x: x.flip(pick.choice(dims)),
            lambda x: x.transpose(0, -1).reshape(x.shape),
            lambda x: x * torch.rand(x.shape[-1]),
            lambda x: x + 9 * torch.rand(x.shape[-1]),
            lambda x: x.tril() if x.dim() > 1 else -x,
        ]
    actual[box] = pick.choice(bugs)(values[box])
    return actual


def laid_out(pick, tensor):
    order = pick.sample(range(tensor.dim()), tensor.dim())
    if pick.random() < 0.6 or not order:
        return tensor.conj().resolve_conj().conj() if pick.random() < 0.5 else tensor
    return tensor.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])


def any_failure(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    rank = pick.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 6, 11])
    shape = [pick.randint(1, max(round(6000 ** (1 / rank)), 2)) for _ in range(rank)]
    scale = pick.choice([1, 1, 50, 50, 1e-30, 1e18, 1e300, 0])
    values = torch.randn(shape, dtype=torch.float64) * scale + pick.choice([0, 0, 100])
    dtypes = [pick.choice(DTYPES)] * 2 if pick.random() < 0.7 else pick.sample(DTYPES, 2)
    actual, expected = (
        laid_out(pick, x.to(dtype))
        for x, dtype in zip((spoiled(pick, values), values), dtypes, strict=True)
    )
    if rank and pick.random() < 0.1:
        expected = expected[0]
    options = {"rtol": pick.choice([0, 1e-5, 1e-2]), "atol": pick.choice([0, 1e-8, 0.1])}
    options |= {"equal_nan": pick.random() < 0.3, "symmetric": pick.random() < 0.2}
    if pick.random() < 0.25:
        options["mask"] = torch.rand(shape[pick.randint(0, rank) :]) < 0.7
    if pick.random() < 0.15:
        options["atol"] = torch.rand(shape[-1:])
    return actual, expected, options


def check_place(explanation, missed):
    """Returns the elements of the place."""
    covered = torch.zeros(missed.shape, dtype=torch.int64)
    for region in explanation.regions:
        covered[region] += 1
    assert len(explanation.regions) <= 64
    assert covered.max() <= 1 and not covered.all()
    lines = [line for line in str(explanation).splitlines() if line.startswith("Where")]
    assert len(lines) == bool(explanation.regions)
    if not lines:
        return covered == 0
    some, total = re.search(r"full, with (?:all|(\d+) of the) (\d+) mismatches", lines[0]).groups()
    inside = (covered > 0) & named_diagonals(lines[0], missed.shape)
    assert (int(some or total), int(total)) == (missed[inside].sum(), missed.sum())
    return inside


def named_diagonals(line, shape):
    """The regions are only steps around them."""
    if "diagonal" not in line or "tiles on" in line:
        return True
    offsets = torch.arange(shape[-1]) - torch.arange(shape[-2])[:, None]
    numbers = [int(x) for x in re.findall(r"(?:diagonals?|\d to) ([-+]?\d+)", line)] or [0]
    if "triangle" not in line:
        return (numbers[0] <= offsets) & (offsets <= numbers[-1])
    if "above" in line or "below" in line:
        return offsets > 0 if "above" in line else offsets < 0
    return offsets >= numbers[0] if re.search(r"\d up", line) else offsets <= numbers[0]


def check_cause(cause, actual, expected, missed):
    """Whether one line of PyTorch could have refuted the claim. `missed` is within its place."""
    actual, expected = torch.broadcast_tensors(
        *(x.to(torch.complex128) for x in (actual, expected))
    )
    if cause.kind in ("zero", "constant"):
        some = re.search(r"at (\d+) of the", cause.text)
        assert (actual[missed] == cause.value).sum() == (int(some[1]) if some else missed.sum())
    elif cause.kind in ("factor", "offset"):
        claimed = expected * cause.value if cause.kind == "factor" else expected + cause.value
        finite = missed & actual.isfinite() & expected.isfinite()
        left, error = ((actual - x)[finite].abs().median() for x in (claimed, expected))
        assert left <= error / 2
    elif cause.kind == "by_value" and "clipped" in cause.text:
        low, high = (re.search(rf"{side} at ([^ ,]+)", cause.text) for side in ("below", "above"))
        claimed = expected.real.clamp(low and float(low[1]), high and float(high[1]))
        assert (actual.real - claimed)[missed].abs().median() <= 1e-6 * abs(cause.value)
    else:
        return False
    return True


@pytest.mark.slow
def test_any_failure_is_explained_truly():
    checked = Counter(kind for seed in range(600) for kind in check_failure(seed))
    assert min(checked[kind] for kind in ("place", "zero", "constant", "factor", "offset")) >= 10


def check_failure(seed):
    """Yields the kinds of the claims that it could check."""
    actual, expected, options = any_failure(seed)
    before = actual.clone()
    explanation = explain(actual, expected, **options)
    assert isclose(actual, before, 0, 0, True).all(), seed
    atol = options.pop("atol")
    options["atol_tensor" if torch.is_tensor(atol) else "atol"] = atol
    missed = ~isclose(actual, expected, **options)
    selects_nothing = "mask" in options and missed.numel() > 0 and not options["mask"].any()
    assert bool(explanation) == (not missed.any() and not selects_nothing), seed
    assert str(explanation) and len(str(explanation).splitlines()) <= 10, seed
    assert not re.search(r"from (\S+) to \1 ", str(explanation)), seed
    inside = check_place(explanation, missed)
    yield from ["place"] * bool(explanation.regions)
    for cause in explanation.causes:
        # A claim about a part of the place names that part in words, which are not parsed here.
        is_of_a_part = re.search(
            r" in (\[|row|column|position|ind|everything|\d+ tiles)", cause.text
        )
        claimed = missed & inside if " there" in cause.text else missed
        if not is_of_a_part and check_cause(cause, actual, expected, claimed):
            yield cause.kind
