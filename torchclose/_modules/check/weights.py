"""Whether the port's parameters and buffers are the reference's, whatever the outputs say."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from ..._core.comparison import Comparison
from ..._core.judge import wrong
from ..._core.judge.layers import (
    BUFFER_ROUNDINGS,
    DERIVED_ROUNDINGS,
    GROSS_ERROR,
    MOVED_IN_TABLE,
    PARAMETER_ROUNDINGS,
    coarsest,
    is_16_bit,
    weight_tolerance,
)
from ..._core.tolerance import Tolerance
from ..._weights.sketches import sample_of
from ..names import nearest_among
from ..pairing.weights import PairedWeights, WeightPair
from ..tensors import Comparands, cast, has_floats
from ..trace.run import LeafRecord
from .blame import ByCall
from .measured import failure


class WeightGap(NamedTuple):
    """How two weights differ that are not equal to within rounding."""

    tolerance: Tolerance | None  # None if their elements cannot be compared
    found: Comparison | None
    is_wrong: bool  # or it may be the same weight in another form


def _is_in_another_form(pair: Comparands, tolerance: Tolerance, is_namesake: bool) -> bool:
    """Tells whether all of a weight that differs may be the same one in another form.

    It may be scaled or shifted, as in 1 + w. Under another name it may be in any form.
    """
    a, b = (x.cpu().double().reshape(len(x) if x.dim() else 1, -1) for x in pair[:2])
    has_equal_row = (a.isclose(b, tolerance.rtol, tolerance.atol).all(1) & b.any(1)).any()
    if has_equal_row or (a.min() == a.max()) != (b.min() == b.max()):
        return False
    a, b, sizes = a - a.mean(), b - b.mean(), (a.abs().max(), b.abs().max())
    factor = ((a * b).sum() / b.square().sum()).nan_to_num()
    room = tolerance.rtol * (sizes[0] + factor.abs() * sizes[1])
    return not is_namesake or bool((a - factor * b).abs().max() <= room)


def _gap(
    weight: WeightPair, limit: float, is_right: bool, written: Collection[str]
) -> WeightGap | None:
    """Compares a pair of weights, and returns None if they are equal to within rounding.

    `is_right` says that the module was compared as a layer, and that its output is right. `written`
    names the buffers that the reference writes to.
    """
    mine, plan = weight.mine, weight.plan
    is_right &= mine.is_used
    # Only a right output shows that a module of the same class wants its weight transposed.
    if (pair := weight.comparands(may_transpose=is_right)) is None:
        return WeightGap(None, None, False)
    is_parameter = mine.is_parameter or weight.theirs[0].is_parameter
    dtype, roundings = weight.dtype(pair), PARAMETER_ROUNDINGS
    if not is_parameter and dtype.is_floating_point:
        dtype, roundings = coarsest(dtype, torch.bfloat16), BUFFER_ROUNDINGS
    elif not isinstance(mine.source, torch.nn.Parameter):
        roundings = DERIVED_ROUNDINGS
    size = float(sample_of(pair.expected).values.abs().median())
    tolerance = weight_tolerance(dtype, roundings, limit, size)._replace(mask=pair.mask)
    found = pair.comparison(tolerance)
    if found and not is_parameter and is_16_bit(mine.dtype):
        exact = Tolerance(0.0, 0.0, True, False, pair.mask)
        moved = pair._replace(expected=cast(pair.expected, mine.dtype)).comparison(exact)
        if moved.mismatches > MOVED_IN_TABLE * moved.numel:
            tolerance, found = exact, moved
    if found:
        return None
    # Another class may use a buffer of the same name otherwise, and a cache holds anything.
    is_table = has_floats(pair.actual) and weight.their_names[0] not in written
    counts = is_parameter or (weight.is_same_class and is_table)
    is_main = mine is plan.port.modules[weight.module].main_weight
    would_show = (is_main and not plan.port.children[weight.module]) or not weight.is_same_class
    if is_right and would_show and found.relative_l2 > GROSS_ERROR and has_floats(pair.actual):
        is_namesake = weight.name.rpartition(".")[2] == weight.their_names[0].rpartition(".")[2]
        counts &= not _is_in_another_form(pair, tolerance, is_namesake)
    return WeightGap(tolerance, found, counts and not (weight.has_adapter or weight.is_restated))


def judge_weights(
    weights: PairedWeights, findings: ByCall, limit: float, written: list[LeafRecord]
) -> tuple[dict[WeightPair, WeightGap], ByCall]:
    """Returns the pairs of weights that differ, and findings for those of layers not yet blamed."""
    blamed = {key[0] for x in findings.values() if x.is_wrong for key in (x.key, x.arose_in) if key}
    layers, gaps, more = {name for name, _ in findings}, {}, ByCall()
    caches = {".".join(map(str, x.path[1:])) for x in written}
    for weight in weights.pairs:
        name = weight.module
        if gap := _gap(weight, limit, name in layers and name not in blamed, caches):
            gaps[weight] = gap
            was_left_out = name in weight.plan.port.calls and name not in layers
            is_guess = weight.link.how == "order" and was_left_out
            if gap.is_wrong and not is_guess and nearest_among(name, layers) not in blamed:
                reason = "Its weights differ, though this input does not show it"
                more[name, 0] = failure((name, 0), wrong(reason))
    return gaps, more
