"""Every number that the gradient check decides by.

An *entry* is the slope of one *row*, a weighted sum of outputs, along one element of an input.
Its *uncertainty* is the bound on the error of its central difference.
"""

from typing import NamedTuple

import torch


class Tolerances(NamedTuple):
    rtol: float
    atol: float  # of a gradient that is not small


# By the dtype of the differences. float64 has those of gradcheck. The others leave room for the
# truncation error of the larger steps that they need.
TOLERANCES = {
    torch.float64: Tolerances(1e-3, 1e-5),
    torch.float32: Tolerances(1e-2, 1e-5),
    torch.float16: Tolerances(5e-2, 1e-3),
    torch.bfloat16: Tolerances(1e-1, 1e-3),
}
# The default atol is at most this share of its row's largest slope, lest it swallow the gradient.
ATOL_SHARE = 1e-3
# A row below this share of its output's largest slope may be nothing but what cancellation left.
LEAST_ROW_SHARE = 1e-3

# The uncertainty is an estimate from a few calls, so only this many of it prove an error.
CERTAIN = 3
# Roughness above this share of a slope leaves no slope to speak of.
UNSETTLED = 1 / 4
# In float64 a kink may change a slope by this share. gradcheck accepts none, but with a long step.
FLOAT64_KINK = 1 / 100
# Where nothing could be resolved, roughness above this share of the gradient is named as the cause.
MOSTLY_KINKS = 1 / 8
# An error is sure to show if it is this many times what is allowed: noise may cancel half of it.
VISIBLE = 2


class Allowance(NamedTuple):
    """For rounding in a backward: so many of its measured scatter, and so many roundings besides.

    The roundings stand for what happens inside an operator, which the scatter does not show.
    """

    scatters: float
    roundings: float


# An entry's own scatter is the largest of four samples, and may be small by chance.
OF_ENTRY = Allowance(32, 4)
# The largest scatter in a whole output is not. The roundings are of its largest slope, which a
# sum inside a kernel may round in proportion to.
OF_OUTPUT = Allowance(4, 8)
# A factor common to all entries. Most errors average out in it, but not that of a shared scalar.
OF_FACTOR = Allowance(4, 2)
# The tolerance of that factor in any dtype, since its truncation error is measured.
FACTOR_RTOL = TOLERANCES[torch.float64].rtol
# Near zero, an entry may lose this many of its dtype's smallest steps: one in each of two products.
UNDERFLOW_STEPS = 2

# The scatter comes from runs that round to grids which are scaled by these. The first rounds as the
# dtype itself does, and so takes the same side of each kink.
GRID_FACTORS = (1.0, 1.137, 1.419, 1.771)
# A backward is linear in its incoming gradient. If scaling that moves its result by more than this
# share, which is far above float32's rounding and below float16's, it has not run in float64.
LINEAR = 3e-5
# How far a wider run may be from the user's, and still be the same function.
OF_WIDER_RUN = Allowance(16, 4)
# Two runs may differ by this many roundings, since a GPU sums in any order.
BETWEEN_RUNS = 1000


class Steps(NamedTuple):
    """Powers of two, which most values absorb without rounding."""

    first: float  # for an input whose largest value is 1 or more: near the cube root of epsilon
    least: float  # the first step's share of a large value
    ratio: int  # from one step to the next
    goal: float  # the relative error at which to stop, well inside rtol
    roundings: float  # of an output; in 16 and 32 bits the last one outweighs the others


STEPS = {
    torch.float64: Steps(2.0**-20, 2.0**-32, 8, 1e-5, 2),
    torch.float32: Steps(2.0**-9, 2.0**-14, 4, 1e-3, 0.5),
    torch.float16: Steps(2.0**-5, 2.0**-7, 2, 1e-2, 0.5),
    torch.bfloat16: Steps(2.0**-4, 2.0**-5, 2, 2e-2, 0.5),
}
# Steps shrink with a small input down to this size, whose powers float64 still holds.
LEAST_SCALE = 2.0**-60
# A fixed step grows to this many roundings of a value that would otherwise absorb it.
LEAST_FIXED_STEP = 4
# Bounds the cost of the search for a step, in each direction.
MOST_STEPS = 24
# A zero absorbs no step, so nothing else would end the search at a kink there.
STEPS_BELOW_FIRST_AT_ZERO = 6
# Halving a step removes 3/4 of the truncation error, so that is 4/3 of the change, and a margin.
TRUNCATION = 1.5
# Two steps may disagree by this many times their noise before the function counts as rough.
SMOOTH = 4

# Noise is what a cubic leaves of this many points on a line: four for the fit, and four beyond it.
LINE_POINTS = 8
CUBIC_TERMS = 4
# In float64 they stray by up to this share of their spacing, lest rounding errors lie on a line.
LINE_JITTER = 1 / 3
# The largest noise among many calls, in standard deviations that are estimated from four.
NOISE_DEVIATIONS = 6
# Points lie at most this share of a value apart, so that a cubic fits the function itself.
WIDEST_SPACING = 2.0**-7
# A line on which an output stands still grows by this factor, until its spacing has passed the
# limit. By then it crosses several of bfloat16's steps.
LINE_GROWTH = 16
LAST_SPACING = 2.0**-9

# The rows but the first get their weights times this, so that each output sees both signs, and
# sizes on both sides of 1. A power of two rounds nothing.
GAIN = -4
# Outputs share a row only if their slopes are within this ratio, at which rtol still shows an
# error in the smaller. Around one suspect element there are rows to spare for a closer one.
BAND_RATIO = 256
CLOSE_BAND_RATIO = 4
# The last band takes all that is left, and this many output tensors get rows of their own.
BANDS = 5
OUTPUTS_APART = 8
# Errors of random sign add up as their squares do, and seldom to more than this many times that.
OF_RANDOM_SUM = 2

# A replay under vmap stands in for plain passes if it is within this many float64 roundings of
# them: enough for sums in another order, and far less than a step changes.
ROUNDINGS_OF_REPLAY = 32
# An element that has cancelled has terms of up to this many times its movement in the probes. A
# step is 2**-20 of a value, and the rest allows for a movement that is small by chance.
TERMS_PER_MOVEMENT = 2.0**26
# Probes are also this many steps away. What the replay lacks then shows so much more clearly than
# in a step, also where a large output leaves it less than the roundings above.
FAR_PROBE = 1024
# Recording and probing cost about as much as this many plain passes of a small function.
LEAST_REPLAYED_PASSES = 48
# The operands of a replay hold at most this many elements, which is 16 MiB in float64.
MOST_BATCHED_ELEMENTS = 1 << 21
# Passes so large that fewer fit spend their time in kernels, and gain nothing from a batch.
LEAST_BATCH = 8

# What a check may cost: rows, at one backward pass each, and the entries that are held at a time.
MOST_ROWS = 1024
MOST_WIDENED_ROWS = 64  # a wider run has precision to spare, and several passes for each row
MOST_ENTRIES = 1 << 22
# Bisection takes more calls than stepping this many elements does.
FEW_ELEMENTS = 16
# A parameter that was not given is bisected beyond this size, since a model may have millions.
MOST_FOUND_ELEMENTS = 256
# A search may end at a kink, or at an error within the tolerance. The next leaves that out.
SEARCHES = 3
# A sum over elements has the rounding errors of a few operators in each term.
ROUNDINGS_OF_TERM = 4
