"""The numbers that the diagnosis decides by, each with its reason.

The code that uses them has only these of its own: a half or twice (as in a majority or a median),
the quartiles, and the constants of formulas. wording.py has the lengths of its lists.

A level is an error as a share of abs(expected) + the typical size. Unlike a relative error, it is
fair to a value that is small because a sum cancelled. A rounding is that of _core/precision.py.
A stray is one of a few errors that are far larger than the rest, or lie apart from them.
"""

from .._core.precision import MEAN_ERROR

# What a diagnosis may cost.
SAMPLE = 256  # pairs from which causes are guessed; one quick read, and a 2% part still shows
MASKED_SAMPLE = 4 * SAMPLE  # the same under a mask, which may select few of them
LARGE_SAMPLE = 2 * SAMPLE  # no more pairs are sorted for their sizes, and no fewer are read anew
THIN_SAMPLE = 8192  # the same where errors are rare
ERRORS_WANTED = 64  # in such a sample
CHECKED = 1 << 17  # pairs that are gathered to check a claim which no fold can check
PROBED = 1 << 20  # pairs that a fold reads only to make a guess; about a millisecond
FITTED = 4 * PROBED  # pairs from which the numbers of blocks are fitted; more would not change them
READS = 1 << 24  # pairs that the search for a place may read, beyond one more whole pass
COSTLY = 1 << 22  # pairs; a larger part that is nearly full is not read again to sharpen it
PROFILES = 100  # folds in that search
FEWEST_BINS = 128  # along a dimension; Python looks at each, which a small failure must not feel
PAIRS_PER_BIN = 32  # a larger tensor pays for one more bin with so many pairs
BINS_OF_SUMS = 2 * FEWEST_BINS  # sums are pooled further anyway, and need no sharp edges
MOST_BINS = 2048  # each bin is copied to the host; a later fold sharpens the edges
REGIONS = 64  # the documented limit
BOXES_JUDGED = 32  # each costs a fold for each claim
BOXES_TRIED_ALONE = 2  # if no one cause fits all boxes of a place, and there are few
NUMBERS = 1 << 15  # factors or offsets that are fitted at once; each takes a cell of the fold
COEFFICIENTS = 1 << 18  # the same numbers, repeated across their blocks
SHORT_RUN = 256  # elements; the fold on the CPU is several times slower on shorter rows
MANY_ROWS = 2048  # from here on, joining short rows saves more than it costs
MASK_BYTES = 1 << 24  # of the mask that singles out diagonals
LONGEST_DIAGONAL = 2 * NUMBERS  # a matrix's side; each diagonal takes a cell of the fold

# What rounding can do to a right result, in roundings.
SUMS_IN_ITSELF = 1e-6  # an epsilon below this has no wider accumulator, so its errors add up
NARROW_REACH, SUMMED_REACH = 4, 64  # the level of one element
COARSE_REACH = 0.04  # a level; float8 is rounded once, and four of its steps would be any error
NARROW_MEAN, SUMMED_MEAN = 0.63, 12  # the mean error of a tensor
LEAST_MEAN = MEAN_ERROR / 2  # a smaller mean error is too small for that rounding
ONCE_ROUNDED = 1 / 3  # the mean error of a result that was rounded only once, with a margin
FEW_ROUNDINGS = 100  # a larger error is better compared with the rounding of a coarser dtype
SLICE_ALLOWANCE = 3  # times that mean, for the worst of many slices

# Which errors stand out.
OUTLIER = 64  # times the lower quartile of sizes; larger values say nothing of the usual ones
NOISE_CEILING = 20  # times the lower quartile of levels, which is six standard deviations
MOST_NOISE = 2**-6  # no higher level is background, however common, unless the tolerance says so
STRAY_LEVEL, STRAY_QUANTILE = 8, 0.95  # times that quantile of levels; such strays swamp a sum
STRAY_EVERY = 8  # one pair in so many may be a stray, so they enter no mean and carry no fit
CUT_MARGIN = 2  # a factor; a clean cut is this far from the usual level, and from the errors above
SAME_CUT = 0.05  # two cuts that part on no more of a sample find the same place

# Places.
FEWEST_HITS = 3  # two errors lie near each other by chance too often
LEAST_GAIN = 6.5  # nats by which a division must beat chance: once in about 650 profiles
UNEVEN = 3.5  # standard deviations of a quick test, below which no division is sought
DRIFT = 1.8  # the same for the range of a profile's running sum; chance passes it once in 30
CONTRAST = 25  # how much thinner errors are taken to lie outside a place, if they show no floor
FULLEST = 0.98  # the density assumed for a full bin, so that one close pair does not rule it out
DENSER_BINS = 2  # times the density of the other bins, below which a division shows nothing
EDGE_COST = 0.6  # times the nats of an edge's position; runs are proposed freely, then paid in full
INNER_DISCOUNT = 0.98  # of the gain, for each dimension further in; a tie keeps rows whole
DENSER = 4  # times the density outside it, which a place must have
FAR_DENSER = 2 * DENSER  # the same for a part that is thin beside the densest ones
NEARLY_ALL = 0.9  # a place this full has its edges already; a part with this share is the whole
MOSTLY = 0.6  # a clear majority; a fuller part is divided only while there are few parts
FEW_PARTS = 12  # up to so many, even small or full parts are divided further
FEW_BOXES = 4  # more are too many to read, if the box around them says as much
ALL_BUT = 0.99  # of the tensor; what a larger place leaves out must be slices, or it is luck
SPARSE = 0.75  # an emptier part may be a lane or a diagonal, or be right here and there by luck
NEGLIGIBLE = 1 / 500  # of the errors; a part with fewer is not divided further
STRAY_DENSITY = 0.1  # of the usual density; a thinner part holds strays
THIN = 0.25  # a density at which nearly the whole tensor is no place
SCATTER = 0.05  # a density that is background to any dense part
MANY_ERRORS = 16  # errors that make a thin part a place of its own, or a pooled bin's edge sharp
PEAK_ERRORS = 8  # errors that make a dense part stand out from a scatter over the whole tensor
SLABS = 32  # the first of so many is where a tile is sought that no profile shows
SHORTEST_DIAGONAL = 6  # a smaller matrix has too few diagonals to tell them from rows
EDGE = 1 / 4  # of a dimension; a thicker strip at its end does not look like a ragged tile

# Lanes, which are errors at a regular distance.
PERIOD_STARTS = 256  # the first so many runs of errors show a period, if there is one
PERIOD_EVERY = 3  # one distance in so many must be the period; a period may hold several runs
PERIOD_REPEATS = 3  # fewer periods are as well described as runs
FEW_LANES = 8  # more lanes than this, and than there are runs, are better told as tiles

# Claims.
SMALL = 1 / 2  # of the values' size; a larger error is not called noise, or blamed on precision
FEWEST_ERRORS = 4  # with fewer, some cause fits by accident
EXCEPTIONS = 0.12  # of the errors, which a claim may leave unexplained if it counts them
MOST = 0.8  # of the errors, which must be of one kind for that kind to be their cause
EVIDENCE = 16  # nats; values that match by luck must not carry a claim
LEFT_OVER = 0.2  # of the error, and of the values' own variety, that a fit may leave
GARBAGE_SPAN = 0.3  # of a dtype's binades, that the middle half of random bits spans at least
GARBAGE_WIDER = 2.2  # times the binades that the middle half of expected spans
GARBAGE_RANGE = 1 / 4  # of the largest integer; random bits have twice that median and spread
GARBAGE_SIZE = 4  # times nearly all expected integers, which would otherwise look as random
CLEARLY_BEYOND = 1.001  # times a bound; no rounding in the rule could still pass such an error

# Factors and offsets.
PAIRS_PER_LENGTH = 32  # pairs for each block length; half of them cross an edge of a wrong length
BLOCK_BASES = 2, 3  # a block's usual length is one of these times a power of two
DIVISORS = 64  # or a block has the size or the count of a dimension's divisor below this
STEADY = 3  # times the least disagreement, which is noise; also the jump at a block's edge
NO_BETTER = 1.6  # times that noise; one number that leaves no more is as good as many
NOISE_OF_FIT = 7  # times what a fit usually leaves, which is four standard deviations
SMALLEST_BLOCK = 3  # elements; any two nearly share some number
LEFT_IN_BLOCK = 2 * LEFT_OVER  # of the error, that two pairs of one block may disagree by
LEAST_DISAGREEMENT = 1 / 8  # roundings; if some pairs agree exactly, the others still round
FAR_SMALLER = 8  # times; a value so far below the median agrees with any factor
FIT_OUTLIER = 4  # median deviations; a guess of the number beyond that stays out of the mean
SLACK_OF_NOISE = 1 / 3  # of a fit's noise, by which its number may move to have fewer digits
SLACK_OF_ERROR = 1 / 50  # of the error, the same where rounding has hidden the noise

# By value.
OVERLAP = 0.3  # of the errors; so many right pairs may lie among them, within the tolerance
EDGE_STRAY_EVERY = 32  # one error in so many may lie on the right values' side of the edge

# Moved values.
SMOOTH = 0.6  # of the values' variety; neighbours that differ less are alike
PROBES = 8  # elements on which every candidate move is tried
MORE_PROBES = 2 * PROBES  # where some have no source, or choose among very many slices
ALIKE = 0.55  # the mean distance of probes, from 0 if equal to 1 if none is close, worth a check
REACH = 2048  # positions along a dimension; the documented limit
SLICES = 256  # whose sources are looked up; the documented limit
LOOKUPS = 1 << 19  # distances that this may compute
FULLY_PERMUTED = 5  # dimensions; of more, only orders that swap two or move one are tried
STRIDES = 128  # on each side of the right one
STRIDE_FACTOR = 4  # a wrong stride is within this factor of the right one, as between two dtypes
PADDINGS = 256, 512, 1024  # rows are padded to multiples of these; STRIDES reaches the smaller ones
COPIED_SLICES = 2  # so few slices from elsewhere are called copies, even if a shift fits them
RUN = 8  # adjacent elements that kernels move together, and that no chance repeats
RUNS = 6  # whose source is sought
WINDOW = 1 << 17  # elements of expected in which it is sought
SORTED = 1 << 12  # in a larger group, any two samples of one distribution sort nearly alike
LEAST_NOISE = 1e-3  # of the values' size; a float32 kernel may have computed in TF32
CANCELLED = 0.15  # of what chance leaves in a sum of errors; moved values leave only rounding

# The size and sign of the error.
ONE_SIDED = 0.85  # of the error; noise on 16 elements gets there once in about 500
TREND_STEPS = 8  # enough to tell a slope from a step
TREND = 2.2  # times the error at one end, that the other must have
OWN_TREND = MOST * TREND  # the same for the error relative to the values, which is noisier
STEEPEST = 1e6  # a ratio of the ends; an error that starts at zero counts as this steep
RISE = 1.08  # from one step to the next, which half of the steps must show
FEWEST_RISES = 3  # two could be the two sides of one step
EVEN = 0.25  # the mean deviation of the slices' errors, as a share of their mean
KEPT = 0.75  # the slope of actual against expected, which is 1 under noise and 0 after a move
LEAN = 0.25  # of the error, beyond chance, that noise may have in one direction
SLICE_LEAN = LEAN / 2  # the same on average over the slices, where chance is better known
DEVIATIONS = 3  # standard deviations of one mean, that are put down to chance
SLICE_DEVIATIONS = 2  # the same for the average over many slices' means
NOISE_QUANTILES = 0.6, 0.9  # of the errors; in normal noise the second is twice the first
NOISE_SPREAD = 8  # the largest such ratio; beyond it, some pairs are right and others wrong
