"""40 kernels with a planted bug, and 20 whose only error is rounding.

The labels are model-labelled: a model wrote them from the manual, without reading or running the
diagnosis. docs/dev/scores.md has the first score; the diagnosis has been tuned on the set since.

Interface
    BUGS, CLEAN      lists of Case
    case(seed)       -> (actual, expected), CPU tensors of one shape. The kernel computes in float32
                     and stores in case.dtype. expected is computed in float64; some cases leave it
                     so and some round it to case.dtype, as real tests do.
    case.fixed(seed) the same pair without the bug
    case.rtol, .atol BUGS: the fixed kernel passes and the bugged one fails.
                     CLEAN: slightly too tight, so that the right kernel fails.
    case.name, .description
    case.place       bool mask of the elements that the bug damages, the same for every seed; None
                     if the damage is (nearly) everywhere or has no describable shape
    case.causes      the kinds that would be true and useful to say (any one of them will do); empty
                     if the output alone cannot show one. For CLEAN it is {"rounding", "noise"}.

Scoring, with found = explain(actual, expected, rtol=case.rtol, atol=case.atol)
    place   Right if the named regions cover at least 90% of the damaged elements that fail the
            tolerance, and at most twice the damaged area: place_is_right(). Not scored where place
            is None.
    cause   With kinds = [c.kind for c in found.causes], judge_cause() gives
            "right"     the first kind is in case.causes
            "listed"    a later one is
            "missed"    case.causes is not empty, and nothing but rounding or noise was named
            "wrong"     case.causes is not empty, and only other kinds were named
            "silent"    there is no cause to find, and none but rounding or noise was named (good)
            "invented"  there is no cause to find (CLEAN, or empty causes), and another was named
            "excused"   a bug was put down to `rounding` first, which is never true of one
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F

from torchclose import explain

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
FP8 = torch.float8_e4m3fn
INF = math.inf
HARMLESS = frozenset({"rounding", "noise"})
ar = torch.arange


class Run:
    """One evaluation of a kernel: the same stored inputs, in float32 or in float64."""

    def __init__(self, seed, store, dt, bug):
        self.g = torch.Generator().manual_seed(seed)
        self.store, self.dt, self.bug = store, dt, bug

    def load(self, x):
        return x.to(self.store).to(self.dt)

    def randn(self, *shape, scale=1.0, mean=0.0):
        return self.load(torch.randn(shape, generator=self.g) * scale + mean)

    def rand(self, *shape, lo=0.0, hi=1.0):
        return self.load(torch.rand(shape, generator=self.g) * (hi - lo) + lo)

    def ints(self, lo, hi, *shape):
        return torch.randint(lo, hi, shape, generator=self.g)

    def spread(self, *shape, sigma=1.0):
        """Log-normal float32 scales."""
        return (torch.randn(shape, generator=self.g) * sigma).exp()

    def narrow(self, x):
        """An intermediate that the kernel, but not the reference, keeps in the storage dtype."""
        return x if self.dt == F64 else self.load(x)


@dataclass(eq=False)
class Case:
    name: str
    description: str
    kernel: Callable
    dtype: torch.dtype
    rtol: float
    atol: float
    place: torch.Tensor | None
    causes: frozenset
    round_expected: bool
    bugged: bool

    def _pair(self, seed, bug):
        actual = self.kernel(Run(seed, self.dtype, F32, bug)).to(self.dtype)
        expected = self.kernel(Run(seed, self.dtype, F64, False))
        assert expected.dtype == F64, self.name
        if self.round_expected:
            expected = expected.to(self.dtype)
        return actual.contiguous(), expected.contiguous()

    def __call__(self, seed=0):
        return self._pair(seed, self.bugged)

    def fixed(self, seed=0):
        return self._pair(seed, False)


BUGS, CLEAN = [], []


def bug(description, dtype, rtol, atol, place=None, causes="", rounded=False):
    def add(f):
        kinds = frozenset(causes.split())
        BUGS.append(
            Case(f.__name__, description, f, dtype, rtol, atol, place, kinds, rounded, True)
        )
        return f

    return add


def clean(description, dtype, rtol, atol, rounded=False):
    def add(f):
        CLEAN.append(
            Case(f.__name__, description, f, dtype, rtol, atol, None, HARMLESS, rounded, False)
        )
        return f

    return add


def failing(case, actual, expected):
    a, e = actual.double(), expected.double()
    return ~((a - e).abs() <= case.atol + case.rtol * e.abs())


def place_is_right(case, actual, expected, regions):
    if case.place is None:
        return None
    named = torch.zeros_like(case.place)
    for region in regions:
        named[region] = True
    hit = case.place & failing(case, actual, expected)
    return bool((named & hit).sum() >= 0.9 * hit.sum() and named.sum() <= 2 * case.place.sum())


def judge_cause(case, kinds):
    kinds = list(kinds)
    claims = set(kinds) - HARMLESS
    if case.bugged and kinds[:1] == ["rounding"]:
        return "excused"
    if not case.bugged or not case.causes:
        return "invented" if claims else "silent"
    if case.causes & claims:
        return "right" if kinds[0] in case.causes else "listed"
    return "wrong" if claims else "missed"


class at:
    """at(shape)[index] is a mask that is true at the index."""

    def __init__(self, *shape):
        self.shape = shape

    def __getitem__(self, index):
        mask = torch.zeros(self.shape, dtype=torch.bool)
        mask[index] = True
        return mask


def plan(seed):
    """For routing and indices, which stay the same across seeds so that `place` does."""
    return torch.Generator().manual_seed(seed)


def blocks(x, *sizes):
    """Repeats each of the last len(sizes) dimensions."""
    for dim, n in zip(range(-len(sizes), 0), sizes, strict=True):
        x = x.repeat_interleave(n, dim)
    return x


def scores(q, key):
    return q @ key.mT / math.sqrt(q.shape[-1])


def attend(k, q, key, v, keep):
    s = scores(q, key).masked_fill(~keep, -INF)
    p = (s - s.amax(-1, True)).exp()
    return k.narrow(p) @ v / p.sum(-1, True)


def causal(n, window=None):
    d = ar(n)[:, None] - ar(n)
    return (d >= 0) & (d < (window or n))


def paged(k, batch, heads, pages, d):
    """K and V gathered from a pool of 16-token pages, as [batch, heads, tokens, d]."""
    table = torch.randperm(batch * pages, generator=k.g).view(batch, pages)
    return [k.randn(batch * pages, 16, heads, d)[table].flatten(1, 2).transpose(1, 2) for _ in "kv"]


# ---- Attention

LENS = torch.tensor([64, 96, 37, 32, 80, 48, 70, 16, 96, 21, 64, 80])


@bug(
    "Paged decode does not mask the stale slots of a sequence's last, partly filled page.",
    F16,
    2e-3,
    1e-3,
    at(12, 8, 64)[LENS % 16 != 0],
    rounded=True,
)
def paged_last_page(k):
    q, (key, v) = k.randn(12, 8, 1, 64), paged(k, 12, 8, 6, 64)
    n = (LENS + 15) // 16 * 16 if k.bug else LENS
    return attend(k, q, key, v, ar(96) < n.view(-1, 1, 1, 1))[:, :, 0]


@bug(
    "Paged grouped-query attention takes KV head h % 2 in place of h // 4.",
    BF16,
    1.6e-2,
    5e-3,
    at(6, 8, 4, 64)[:, ar(8) % 2 != ar(8) // 4],
)
def paged_gqa_head(k):
    q, (key, v) = k.randn(6, 8, 4, 64), paged(k, 6, 2, 5, 64)
    h = ar(8) % 2 if k.bug else ar(8) // 4
    return attend(k, q, key[:, h], v[:, h], causal(80)[-4:])


@bug(
    "The sliding window admits one key too many, which shows once the window is full.",
    F16,
    2e-3,
    1e-3,
    at(2, 3, 160, 32)[:, :, 96:],
)
def window_off_by_one(k):
    q, key, v = (k.randn(2, 3, 160, 32) for _ in "qkv")
    return attend(k, q, key, v, causal(160, 97 if k.bug else 96))


_row = ar(192)
_first_tile = (_row // 64 * 64 - 47).clamp(min=0) // 32 * 32


@bug(
    "Windowed online softmax computes -inf - -inf in rows whose first key tile is wholly masked.",
    BF16,
    1.6e-2,
    8e-3,
    at(4, 192, 32)[:, _row - 47 >= _first_tile + 32],
    "nonfinite",
    True,
)
def window_masked_tile(k):
    q, key, v = (k.randn(4, 192, 32) for _ in "qkv")
    s, out = scores(q, key).masked_fill(~causal(192, 48), -INF), []
    for r in range(0, 192, 64):
        m, total, acc = torch.full((4, 64, 1), -INF, dtype=k.dt), 0, 0
        for c in range(int(_first_tile[r]), r + 64, 32):
            tile = s[:, r : r + 64, c : c + 32]
            new = torch.maximum(m, tile.amax(-1, True))
            safe = new if k.bug else new.masked_fill(new == -INF, 0)
            p, alpha = (tile - safe).exp(), (m - safe).exp()
            total, acc, m = (
                total * alpha + p.sum(-1, True),
                acc * alpha + k.narrow(p) @ v[:, c : c + 32],
                new,
            )
        out.append(acc / total)
    return torch.cat(out, 1)


@bug(
    "Flash attention does not rescale its denominator when the maximum rises in a later key tile.",
    BF16,
    1.6e-2,
    8e-3,
    at(2, 4, 128, 48)[:, :, 64:],
    "factor_along",
)
def flash_denominator(k):
    q, key, v = (k.randn(2, 4, 128, 48) for _ in "qkv")
    s = scores(q, key * (1 + (ar(128) >= 64))[:, None]).masked_fill(~causal(128), -INF)
    m = s.amax(-1, True)
    p = (s - m).exp()
    first = s[..., :64] - (s[..., :64].amax(-1, True) if k.bug else m)
    return k.narrow(p) @ v / (first.exp().sum(-1, True) + p[..., 64:].sum(-1, True))


@bug(
    "An exp2-based attention kernel returns its log-sum-exp in base 2.",
    F32,
    1e-5,
    1e-5,
    None,
    "factor",
)
def lse_base_two(k):
    s = scores(k.randn(2, 6, 150, 32), k.randn(2, 6, 150, 32)).masked_fill(
        ~causal(150), -INF
    ) / math.log(2)
    m = s.amax(-1)
    lse = m + (s - m[..., None]).exp2().sum(-1).log2()
    return lse if k.bug else lse * math.log(2)


@bug(
    "Out-of-place partial RoPE never copies the features that it does not rotate.",
    BF16,
    1.6e-2,
    1e-4,
    at(2, 70, 3, 4, 80)[..., 64:],
    "zero",
    True,
)
def rope_pass_through(k):
    x = k.randn(2, 70, 3, 4, 80)
    angle = (ar(70, dtype=k.dt)[:, None] * 1e4 ** (-ar(32, dtype=k.dt) / 32))[:, None, None]
    a, b, rest = x.split([32, 32, 16], -1)
    c, s = angle.cos(), angle.sin()
    return torch.cat([a * c - b * s, a * s + b * c, torch.zeros_like(rest) if k.bug else rest], -1)


# ---- Matmuls


@bug(
    "An int8 matmul loads per-channel scales without the tile's offset.",
    F16,
    1e-3,
    1e-4,
    at(150, 320)[:, 128:],
    "factor_along",
)
def int8_scale_offset(k):
    acc = k.ints(-127, 128, 150, 128).to(k.dt) @ k.ints(-127, 128, 128, 320).to(k.dt)
    token, channel = k.spread(150, 1, sigma=0.7) * 0.01, k.spread(320, sigma=0.5) * 0.002
    return acc * token * channel[ar(320) % 128 if k.bug else ar(320)]


@bug(
    "A block-scaled fp8 matmul indexes its grid of 64x64 output scales transposed.",
    BF16,
    1.6e-2,
    1e-4,
    blocks(~torch.eye(4, dtype=torch.bool), 64, 64),
    "factor_by_block",
    True,
)
def fp8_scale_grid(k):
    a, b = (k.randn(*s).to(FP8).to(k.dt) for s in [(256, 96), (96, 256)])
    scale = k.spread(4, 4) * 0.1
    return a @ b * blocks(scale.T if k.bug else scale, 64, 64)


@bug(
    "An asymmetric int8 matmul omits the zero-point correction, zp * colsum(W).",
    F32,
    1e-5,
    1e-5,
    None,
    "offset_along",
)
def zero_point(k):
    a, w = k.ints(0, 256, 3, 50, 96).to(k.dt), k.ints(-127, 128, 96, 200).to(k.dt)
    return (a @ w - (0 if k.bug else 121 * w.sum(0))) * (k.spread(200, sigma=0.6) * 1e-4)


@bug(
    "The K loop runs K // 32 times and drops the last 8 of 520 terms.",
    F16,
    1e-3,
    1e-3,
    rounded=True,
)
def k_remainder(k):
    a, b, n = k.randn(130, 520), k.randn(520, 170), 512 if k.bug else 520
    return a[:, :n] @ b[:n]


@bug(
    "An int4 matmul unpacks the high nibble first, which swaps neighbouring output columns.",
    F16,
    2e-3,
    2e-3,
    None,
    "permutation moved",
)
def int4_nibbles(k):
    x, packed, scale = k.randn(48, 256), k.ints(0, 256, 256, 96), k.rand(4, 1, lo=0.01, hi=0.03)
    nibbles = [packed & 15, packed >> 4]
    w = torch.stack(nibbles[::-1] if k.bug else nibbles, -1).flatten(1) - 8
    return x @ k.narrow(w * blocks(scale, 64, 1))


@bug(
    "A persistent matmul gives each of 8 workers tiles // 8 tiles; the last 3 keep stale memory.",
    BF16,
    1.6e-2,
    1e-3,
    at(320, 448)[256:, 256:],
    "garbage",
)
def persistent_tiles(k):
    c = k.randn(320, 64) @ k.randn(64, 448)
    if k.bug:
        stale = k.ints(-(2**15), 2**15, 320, 448).to(torch.int16).view(BF16).float()
        c = torch.where(blocks(ar(35).view(5, 7) < 35 // 8 * 8, 64, 64), c, stale)
    return c


@bug(
    "MXFP4 dequantization reads row-major the scales (one per 32) that are stored column-major.",
    BF16,
    1.6e-2,
    1e-5,
    None,
    "factor_by_block",
    True,
)
def mx_scale_layout(k):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=k.dt)[k.ints(0, 8, 96, 512)]
    values = values * (k.ints(0, 2, 96, 512) * 2 - 1)
    stored = 2.0 ** k.ints(-7, 1, 16, 96)
    return values * blocks(stored.view(96, 16) if k.bug else stored.T, 32) * k.spread(1, sigma=0.2)


# ---- Scans


@bug(
    "A blocked cumsum carries only the previous block's total, not the running total.",
    F32,
    1e-5,
    1e-4,
    at(24, 1024)[:, 256:],
    "offset_by_block",
)
def scan_carry(k):
    local = k.randn(24, 8, 128).cumsum(-1)
    totals = local[..., -1] if k.bug else local[..., -1].cumsum(-1)
    return (local + F.pad(totals, (1, -1))[..., None]).flatten(1)


@bug(
    "A linear recurrence stores its state before the update, not after.",
    BF16,
    1.6e-2,
    1e-4,
    None,
    "shift",
)
def recurrence_early_store(k):
    x, decay = k.randn(3, 120, 40, scale=k.spread(40)), k.rand(3, 120, 40, lo=0.3, hi=0.95)
    states = [torch.zeros_like(x[:, 0])]
    for t in range(120):
        states.append(decay[:, t] * states[-1] + x[:, t])
    return torch.stack(states[:-1] if k.bug else states[1:], 1)


@bug(
    "A sequential scan keeps its accumulator in float16, so the error builds up with time.",
    F16,
    1e-3,
    1e-3,
    None,
    "trend",
    True,
)
def scan_narrow_accumulator(k):
    total, out = 0, []
    for x in k.randn(600, 96):
        total = k.narrow(total + x) if k.bug else total + x
        out.append(total)
    return torch.stack(out)


# ---- Norms


@bug(
    "RMSNorm divides the sum of squares by the padded block of 1024, not by the 896 features.",
    BF16,
    1.6e-2,
    1e-5,
    None,
    "factor",
    True,
)
def rms_padded_count(k):
    x, w = k.randn(2, 40, 896, scale=k.spread(896)), k.randn(896, scale=0.2, mean=1)
    return k.narrow(x * (x.square().sum(-1, True) / (1024 if k.bug else 896) + 1e-6).rsqrt()) * w


SINKS = [0, 13, 64, 101]


@bug(
    "RMSNorm squares in float16, which overflows for the tokens with a massive activation.",
    F16,
    1e-3,
    1e-5,
    at(140, 384)[SINKS],
    "zero",
)
def rms_square_overflow(k):
    x, w = k.randn(140, 384, scale=3), k.randn(384, scale=0.1, mean=1)
    x[SINKS, 77] = k.rand(4, lo=400, hi=900)
    squares = k.narrow(x * x) if k.bug else x * x
    return x * (squares.mean(-1, True) + 1e-6).rsqrt() * w


@bug(
    "GroupNorm adds eps outside the square root, which shows in the two groups of small values.",
    F16,
    1e-3,
    1e-4,
    at(3, 64, 14, 14)[:, (ar(64) // 8 == 2) | (ar(64) // 8 == 5)],
    "factor_by_block factor_along",
)
def groupnorm_eps(k):
    x = k.randn(3, 8, 8 * 196, scale=torch.tensor([1, 3, 0.002, 0.8, 2, 0.008, 1, 5])[:, None])
    var, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    y = (x - mean) / (var.sqrt() + 1e-5 if k.bug else (var + 1e-5).sqrt())
    return y.view(3, 64, 14, 14) * k.randn(64, 1, 1, scale=0.2, mean=1)


# ---- Convolutions and pooling


@bug(
    "A 3x3 convolution checks only the flat index, so its side padding reads the neighbouring row.",
    F16,
    1e-3,
    1e-3,
    at(2, 16, 30, 38)[..., [0, 37]],
    rounded=True,
)
def conv_row_wrap(k):
    x, w = k.randn(2, 8, 30, 38), k.randn(16, 8, 3, 3, scale=0.12)
    padded = F.pad(x, (1, 1, 1, 1))
    if k.bug:
        padded[:, :, 2:, 0], padded[:, :, :-2, -1] = x[..., -1], x[..., 0]
    return F.conv2d(padded, w)


CUTS = [0, 57, 190, 233, 371, 450]


@bug(
    "A packed causal conv1d of width 4 reads across the start of each sequence.",
    BF16,
    1.6e-2,
    1e-4,
    at(96, 450)[:, [c + i for c in CUTS[1:-1] for i in range(3)]],
)
def conv1d_sequence_leak(k):
    x, w = k.randn(96, 450), k.randn(96, 1, 4, scale=0.5)
    cuts = [0, 450] if k.bug else CUTS
    return F.silu(
        torch.cat([F.conv1d(F.pad(x[:, a:b], (3, 0)), w, groups=96) for a, b in pairwise(cuts)], 1)
    )


@bug(
    "A conv3d writes channels-last into a buffer that is read as contiguous.",
    BF16,
    1.6e-2,
    1e-4,
    None,
    "layout",
    True,
)
def conv3d_channels_last(k):
    y = F.conv3d(k.randn(2, 4, 6, 10, 14), k.randn(12, 4, 3, 3, 3, scale=0.1), padding=1)
    return y.permute(0, 2, 3, 4, 1).reshape(y.shape) if k.bug else y


@bug(
    "Max pooling, fused after a scale, starts its maximum at 0 rather than -inf.",
    F16,
    1e-3,
    1e-5,
    None,
    "by_value zero",
)
def maxpool_zero_start(k):
    y = F.max_pool2d(k.randn(4, 12, 40, 40, mean=-0.4) * k.rand(12, 1, 1, lo=0.5, hi=2), 2)
    return y.clamp(min=0) if k.bug else y


@bug(
    "Average pooling counts the padding, so the first and last outputs are too small.",
    F32,
    1.3e-6,
    1e-5,
    at(6, 32, 101)[..., [0, 100]],
    "factor factor_along",
)
def avgpool_counts_padding(k):
    return F.avg_pool1d(
        k.randn(6, 32, 301, scale=k.spread(32, 1)), 5, 3, 2, count_include_pad=k.bug
    )


# ---- MoE


def experts(k, tokens, n, d):
    """Every expert's output for every token: [tokens, n, d]."""
    return (k.randn(tokens, 48) @ k.randn(48, n * d, scale=0.15)).view(tokens, n, d)


@bug(
    "The top-2 router weights are not renormalized to sum to one.",
    BF16,
    1.6e-2,
    1e-2,
    None,
    "factor_along",
)
def moe_no_renormalize(k):
    y, logits = experts(k, 180, 8, 128), k.randn(180, 8)
    top = logits.argsort(dim=-1, descending=True, stable=True)[:, :2]
    w = logits.softmax(-1).gather(1, top)
    w = w if k.bug else w / w.sum(-1, True)
    return (k.narrow(y[ar(180)[:, None], top]) * w[..., None]).sum(1)


ROUTE = torch.multinomial(torch.tensor([1, 1, 4, 1, 2, 1.0]), 300, True, generator=plan(1))
_slot = F.one_hot(ROUTE).cumsum(0)[ar(300), ROUTE] - 1


@bug(
    "An MoE sizes its grid for 96 tokens an expert, and skips the busiest expert's last ones.",
    BF16,
    1.6e-2,
    1e-4,
    at(300, 160)[_slot >= 96],
    "zero",
    True,
)
def moe_overflow(k):
    y = experts(k, 300, 6, 160)[ar(300), ROUTE] * k.rand(300, 1, lo=0.3)
    return y.masked_fill((_slot >= 96)[:, None], 0) if k.bug else y


@bug(
    "MoE combine applies the sorting permutation again in place of its inverse.",
    F16,
    1e-3,
    1e-4,
    None,
    "permutation moved",
)
def moe_unsort(k):
    order = ROUTE.argsort(stable=True)
    return experts(k, 300, 6, 96)[order, ROUTE[order]][order if k.bug else order.argsort()]


# ---- Embedding and scatter

IDS = torch.cat(
    [
        torch.randperm(400, generator=plan(2))[:220],
        torch.tensor([1, 2, 11, 198, 262, 318]).repeat(9),
    ]
)


@bug(
    "Embedding backward stores without atomics, so a repeated token keeps one gradient of many.",
    F32,
    1e-5,
    1e-5,
    at(400, 96)[IDS.bincount(minlength=400) > 1],
)
def embedding_no_atomics(k):
    grads, out = k.randn(len(IDS), 96), torch.zeros(400, 96, dtype=k.dt)
    for i, grad in zip(IDS.tolist(), grads, strict=True):
        out[i] = grad if k.bug else out[i] + grad
    return out


SLOTS = torch.tensor([37, 38, 39, 40, 41, 120, 121, 122, -1, -1, -1, -1])


@bug(
    "A KV-cache scatter does not skip the padding slot -1, and overwrites the cache's last slot.",
    BF16,
    1.6e-2,
    1e-5,
    at(12, 16, 4, 64)[11, 15],
    rounded=True,
)
def scatter_padding_slot(k):
    cache, new = k.randn(192, 4, 64), k.randn(12, 4, 64) * k.rand(64, lo=0.5, hi=1.5)
    for slot, row in zip(SLOTS.tolist(), new, strict=True):
        if slot >= 0 or k.bug:
            cache[slot] = row
    return cache.view(12, 16, 4, 64)


# ---- Softmax and losses


@bug(
    "log_softmax loads the lanes past the row's end as 0 rather than -inf.",
    F32,
    1e-5,
    1e-5,
    None,
    "offset_along bias",
)
def logsoftmax_padding(k):
    x = k.randn(4, 30, 1000, scale=k.rand(4, 30, 1, lo=0.5, hi=2.5).float())
    return x - F.pad(x, (0, 24), value=0 if k.bug else -INF).logsumexp(-1, True)


IGNORED = (ar(48) < torch.tensor([[5], [11], [0]])) | (ar(48) >= torch.tensor([[48], [40], [31]]))


@bug(
    "Cross-entropy backward leaves the softmax in the rows of ignore_index.",
    BF16,
    1.6e-2,
    1e-7,
    at(3, 48, 700)[IGNORED],
    "bias",
)
def cross_entropy_ignore(k):
    p = k.randn(3, 48, 700, scale=2).softmax(-1)
    grad = p - F.one_hot(k.ints(0, 700, 3, 48), 700)
    return torch.where(IGNORED[..., None], p if k.bug else 0 * p, grad) / int((~IGNORED).sum())


# ---- Optimizers


def adam_update(k, n):
    g, m, v = k.randn(n, scale=0.01), k.randn(n, scale=0.004), k.rand(n, lo=2e-5, hi=2e-4)
    m, v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g * g
    return m / (1 - 0.9**20) / ((v / (1 - 0.95**20)).sqrt() + 1e-8)


@bug(
    "Fused Adam launches n // 1024 blocks, so the last parameters are not updated.",
    F32,
    1.3e-6,
    1e-7,
    at(100_003)[100_003 // 1024 * 1024 :],
    rounded=True,
)
def adam_tail(k):
    p, step = k.randn(100_003, scale=0.02), 1e-3 * adam_update(k, 100_003)
    if k.bug:
        step[100_003 // 1024 * 1024 :] = 0
    return p - step


GAINS = at(60_000)[18_432:19_200] | at(60_000)[46_848:47_616]


@bug(
    "Flat-buffer AdamW also decays the two norm gains that are exempt from weight decay.",
    F32,
    1.3e-6,
    1e-7,
    GAINS,
    "factor bias",
)
def adamw_exempt(k):
    p = torch.where(GAINS, k.randn(60_000, scale=0.2, mean=1), k.randn(60_000, scale=0.02))
    decayed = p * (1 - 1e-3 * 0.1)
    return (decayed if k.bug else torch.where(GAINS, p, decayed)) - 1e-3 * adam_update(k, 60_000)


# ---- Layouts


@bug(
    "An epilogue writes with an XOR swizzle of 8-element chunks, and reads it without.",
    F16,
    1e-3,
    1e-4,
    at(128, 192)[ar(128) % 8 != 0],
    "moved",
    True,
)
def xor_swizzle(k):
    c = k.randn(128, 64) @ k.randn(64, 192, scale=0.2)
    return c.gather(1, ar(192) ^ (ar(128)[:, None] % 8 * 8)) if k.bug else c


@bug(
    "A scaled, tiled transpose swaps the tiles' positions but does not transpose inside each tile.",
    BF16,
    1.6e-2,
    1e-5,
    None,
    "moved layout",
)
def transpose_tiles(k):
    tiles = (k.randn(3, 160, 224) * 0.37).view(3, 5, 32, 7, 32)
    return (tiles.permute(0, 3, 2, 1, 4) if k.bug else tiles.permute(0, 3, 4, 1, 2)).reshape(
        3, 224, 160
    )


@bug(
    "SwiGLU stores rows 200 apart into an output whose rows are padded to 208.",
    F16,
    1e-3,
    1e-5,
    None,
    "stride",
)
def row_pitch(k):
    y, buffer = F.silu(k.randn(90, 200)) * k.randn(90, 200), torch.zeros(90 * 208, dtype=k.dt)
    buffer.as_strided((90, 200), (200 if k.bug else 208, 1)).copy_(y)
    return buffer.view(90, 208)[:, :200]


# ---- Casts


@bug(
    "Scaling for fp8 saturates at 240, the limit of e4m3fnuz, rather than at e4m3fn's 448.",
    BF16,
    1.6e-2,
    1e-5,
    None,
    "by_value",
)
def fp8_saturation(k):
    x, limit = k.randn(200, 384), 240 if k.bug else 448
    return (x * (448 / x.abs().max())).clamp(-limit, limit)


@bug(
    "A cast to bfloat16 drops the low 16 bits instead of rounding to nearest.",
    BF16,
    4e-3,
    1e-9,
    None,
    "bias",
)
def truncating_cast(k):
    y = k.randn(50_000) * k.spread(50_000, sigma=2)
    return (y.view(torch.int32) & -65536).view(F32) if k.bug else y


@bug(
    "A hand-written cast of unscaled gradients to float16 flushes its subnormals to zero.",
    F16,
    1e-3,
    1e-7,
    None,
    "by_value zero",
    True,
)
def flushing_cast(k):
    y = k.randn(160, 300, scale=k.spread(160, 1, sigma=0.5)) / 1000
    return y.masked_fill(y.abs() < 2**-14, 0) if k.bug else y


# ---- No bug: the only error is rounding, and the tolerance is slightly too tight


@clean("Matmul.", BF16, 0.0026, 0.00026)
def ok_matmul(k):
    return k.randn(200, 256) @ k.randn(256, 264)


@clean("Matmul with a long K.", F32, 2.5e-06, 1.9e-05, rounded=True)
def ok_long_matmul(k):
    return k.randn(96, 2048) @ k.randn(2048, 112)


@clean(
    "Split-K matmul whose partial sums are stored in float16.", F16, 0.0014, 0.0072, rounded=True
)
def ok_split_k(k):
    return k.narrow(k.randn(4, 120, 64) @ k.randn(4, 64, 136)).sum(0)


@clean("Int8 matmul with very uneven token and channel scales.", BF16, 0.0026, 2.6e-06)
def ok_int8_matmul(k):
    acc = k.ints(-127, 128, 140, 96).to(k.dt) @ k.ints(-127, 128, 96, 180).to(k.dt)
    return acc * (k.spread(140, 1, sigma=1.5) * 0.01) * (k.spread(180, sigma=1.5) * 0.002)


@clean("Dequantization with uneven block scales.", F16, 0.00027, 2.7e-06)
def ok_block_dequantize(k):
    return k.randn(256, 384).to(FP8).to(k.dt) * blocks(k.spread(4, 6, sigma=1.5), 64, 64)


@clean("Causal attention with P in bfloat16.", BF16, 0.0074, 0.00092, rounded=True)
def ok_causal_attention(k):
    return attend(k, *(k.randn(2, 4, 140, 48) for _ in "qkv"), causal(140))


@clean("Sliding-window attention with P in float16.", F16, 0.00043, 0.00013)
def ok_window_attention(k):
    return attend(k, *(k.randn(2, 2, 3, 110, 32) for _ in "qkv"), causal(110, 24))


@clean("Paged decode of sequences of uneven length.", BF16, 0.0031, 0.00063)
def ok_paged_decode(k):
    return attend(
        k, k.randn(12, 8, 1, 64), *paged(k, 12, 8, 6, 64), ar(96) < LENS.view(-1, 1, 1, 1)
    )[:, :, 0]


@clean("Cumsum of positive values with a float32 accumulator.", BF16, 0.0026, 2.6e-06)
def ok_cumsum(k):
    return k.rand(20_000).cumsum(0)


@clean("LayerNorm of activations with outlier channels.", F16, 0.00032, 3.2e-06)
def ok_layernorm(k):
    x = k.randn(3, 50, 512, scale=k.spread(512, sigma=1.3))
    return F.layer_norm(x, (512,), k.randn(512, scale=0.3, mean=1), k.randn(512, scale=0.1))


@clean("RMSNorm that rounds before it applies the weight.", BF16, 0.0052, 5.2e-06, rounded=True)
def ok_rmsnorm(k):
    x = k.randn(120, 768, scale=k.spread(120, 1))
    return k.narrow(x * (x.square().mean(-1, True) + 1e-6).rsqrt()) * k.randn(
        768, scale=0.3, mean=1
    )


@clean("Convolution, bias and ReLU: half the outputs are exactly zero.", F16, 0.00032, 3.2e-06)
def ok_conv_relu(k):
    return F.conv2d(
        k.randn(2, 8, 28, 36), k.randn(24, 8, 3, 3, scale=0.12), k.randn(24), padding=1
    ).relu()


@clean("Conv3d.", F32, 6e-07, 4.6e-06)
def ok_conv3d(k):
    return F.conv3d(k.randn(2, 6, 6, 12, 14), k.randn(10, 6, 3, 3, 3), padding=1)


@clean("Average pooling with uneven channels.", BF16, 0, 0.01)
def ok_avgpool(k):
    return F.avg_pool2d(
        k.randn(3, 20, 45, 45, scale=k.spread(20, 1, 1)), 3, 2, 1, count_include_pad=False
    )


@clean("MoE combine of expert outputs stored in bfloat16.", BF16, 0.011, 0.002, rounded=True)
def ok_moe_combine(k):
    return (k.narrow(experts(k, 220, 4, 128)) * k.randn(220, 4, 1).softmax(1)).sum(1)


@clean("Embedding backward, with untouched rows and a few hot ones.", F16, 0, 0.019)
def ok_embedding_backward(k):
    return torch.zeros(400, 96, dtype=k.dt).index_add_(
        0, IDS, k.randn(len(IDS), 96) * math.sqrt(96)
    )


@clean("Softmax whose small probabilities are subnormal in float16.", F16, 0.00033, 2e-08)
def ok_softmax(k):
    return k.randn(90, 1500, scale=3).softmax(-1)


@clean("Cross-entropy backward.", BF16, 0.0025, 2.5e-10)
def ok_cross_entropy(k):
    return (k.randn(4, 30, 900, scale=2).softmax(-1) - F.one_hot(k.ints(0, 900, 4, 30), 900)) / 120


@clean("Adam step.", F32, 3.4e-08, 3.4e-10)
def ok_adam(k):
    return k.randn(80_001, scale=0.02) - 1e-3 * adam_update(k, 80_001)


@clean("SwiGLU with a rounded gate, stored transposed.", BF16, 0.0052, 5.2e-06, rounded=True)
def ok_swiglu(k):
    return (k.narrow(F.silu(k.randn(4, 100, 264, scale=2))) * k.randn(4, 100, 264)).mT


def verdicts(seed=0):
    """Whether each place is right, and whether each cause that can be shown is named first."""
    places, causes = [], []
    for case in BUGS:
        actual, expected = case(seed)
        found = explain(actual, expected, rtol=case.rtol, atol=case.atol)
        if case.place is not None:
            places.append(place_is_right(case, actual, expected, found.regions))
        if case.causes:
            causes.append(judge_cause(case, [cause.kind for cause in found.causes]) == "right")
    return places, causes
