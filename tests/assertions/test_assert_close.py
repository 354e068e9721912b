"""assert_close, mostly against the installed PyTorch's."""

import dataclasses
import gc
import inspect
import math
import random
import re
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from support import generate
from support.outcomes import assert_same_as_pytorch, message, outcome
from timing import MIB, extra_memory

from torchclose.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated|invariant)")

T = torch.tensor
EYE = torch.eye(4)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    note: torch.Tensor = dataclasses.field(compare=False)


def quantized(x):
    return torch.quantize_per_tensor(x, 0.5, 0, torch.qint8)


def jagged(x):
    return torch.nested.nested_tensor_from_jagged(x, _OFFSETS)


_OFFSETS = T([0, 1, 4])

PAIRS = [
    lambda: (1, 1.0),
    lambda: (1.0, 1 + 1e-9),
    lambda: (1.0, 1.1),
    lambda: (2**70, 2**70 + 1),
    lambda: (1 + 1j, 1 + 2j),
    lambda: (math.nan, math.nan),
    lambda: (math.inf, 1.0),
    lambda: (True, False),
    lambda: (True, 1),
    lambda: (None, None),
    lambda: (None, EYE),
    lambda: ("a", "a"),
    lambda: (EYE, 1.0),
    lambda: (EYE, EYE.numpy()),
    lambda: (np.eye(2), np.eye(2) * 2),
    lambda: (np.float32(1), np.float32(2)),
    lambda: (np.array(["a"]), np.array(["a"])),
    lambda: (T(1.0), T(2.0)),
    lambda: (T([True, False]), T([True, True])),
    lambda: (T([1, 7]), T([1, 3])),
    lambda: (T([1.0, math.nan, 5.0]), T([1.0, math.nan, 6.0])),
    lambda: (T([1.0, math.inf]), T([2.0, -math.inf])),
    lambda: (T([1j, 2]), T([1j, 3j])),
    lambda: (EYE, EYE[0]),
    lambda: (EYE, EYE.T),
    lambda: (EYE, EYE.double()),
    lambda: (EYE.half(), EYE * 2),
    lambda: (EYE, torch.nn.Parameter(EYE)),
    lambda: (torch.nn.Parameter(EYE + 1), torch.nn.Parameter(EYE)),
    lambda: (EYE[:0], EYE[:0]),
    lambda: (EYE.to("meta"), EYE.to("meta")),
    lambda: (EYE, EYE.to("meta")),
    lambda: (EYE.to_sparse(), EYE),
    lambda: (EYE.to_sparse(), EYE.to_sparse()),
    lambda: (EYE.to_sparse(), (EYE * 2).to_sparse()),
    lambda: (EYE.to_sparse(), EYE.flip(0).to_sparse()),
    lambda: (EYE.to_sparse_csr(), (EYE * 2).to_sparse_csr()),
    lambda: (EYE.to_sparse_bsc(2), EYE.flip(0).to_sparse_bsc(2)),
    lambda: (EYE.to_mkldnn(), EYE.to_mkldnn()),
    lambda: (quantized(EYE), quantized(EYE)),
    lambda: (quantized(EYE), quantized(EYE * 2)),
    lambda: (jagged(EYE), jagged(EYE)),
    lambda: (jagged(EYE), jagged(EYE * 2)),
    lambda: ([EYE, 1], (EYE, 2)),
    lambda: ([EYE], [EYE, EYE]),
    lambda: ([EYE, True], [EYE, 1]),
    lambda: ([EYE, 1.0, None], [EYE, 1 + 1e-9, None]),
    lambda: ([EYE, 1.0], [EYE, 1 + 1e-6]),
    lambda: ([EYE, EYE[:1]], [EYE, EYE[0]]),
    lambda: ([EYE, EYE], [EYE, EYE.half()]),
    lambda: ([EYE, EYE], [EYE, torch.nn.Parameter(EYE)]),
    lambda: ([EYE.half(), EYE], [EYE.half() * 1.001, EYE * 1.0005]),
    lambda: ([np.ones(2, "f4"), np.ones(2)], [np.ones(2, "f4") + 1e-6, np.ones(2) + 1e-6]),
    lambda: ([], []),
    lambda: ({"a": EYE}, {"a": EYE, "b": EYE}),
    lambda: ({"a": EYE, "b": -EYE}, {"b": EYE, "a": -EYE}),
    lambda: ({0: EYE}, [EYE]),
    lambda: ({"a": EYE}, {"b": EYE}),
    lambda: ({"x": [EYE, EYE], "y": EYE}, {"x": [EYE, -EYE], "y": EYE + 1}),
]
OPTIONS = [
    {},
    {"rtol": 0, "atol": 0},
    {"rtol": 0.25, "atol": 0.5},
    {"rtol": 0.5},
    {"equal_nan": True},
    {"check_dtype": False, "check_layout": False, "check_device": False},
    {"check_stride": True, "allow_subclasses": False},
    {"msg": "mine"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_inputs_and_options_behave_as_in_pytorch(options):
    for pair in PAIRS:
        assert_same_as_pytorch(*pair(), **options)


def test_special_inputs_behave_as_in_pytorch():
    assert_same_as_pytorch(EYE, EYE, rtol=-1, atol=0)
    assert_same_as_pytorch(EYE.to(torch.float8_e4m3fn), EYE.flip(0).to(torch.float8_e4m3fn))
    with torch.device("meta"):
        assert_same_as_pytorch(EYE, EYE + 1)


@given(seed=generate.seeds)
def test_random_failures_keep_pytorchs_lines(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32])
    shape = rng.choice([(9,), (5, 7), (2, 3, 4), (3, 100_003)])
    expected = (torch.randn(shape) * 9).to(dtype)
    actual = expected + (torch.rand(shape) < rng.choice([0.1, 1])) * torch.randint(2, 9, shape).to(
        dtype
    )
    if dtype.is_floating_point and rng.random() < 0.3:
        actual.view(-1)[rng.randrange(actual.numel())] = rng.choice([math.nan, math.inf])
    assert_same_as_pytorch(generate.relaid(rng, actual), generate.relaid(rng, expected))


@given(seed=generate.seeds)
def test_the_greatest_differences_are_found_amid_ties_and_overflows(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
    # Few values make ties; two of these differ by more than float16 holds.
    values = [0.3, 0.7, 1.1, 3, 7, 23, 100, 101, 0, 6e4, -6e4, math.inf, math.nan]
    values = values[: rng.randint(2, len(values))]
    a, b = (T(rng.choices(values, k=30), dtype=dtype).view(5, 6) for _ in range(2))
    assert_same_as_pytorch(a, b, rtol=0, atol=rng.choice([0, 1.5]))


def test_the_first_ratio_that_overflows_is_the_greatest():
    a, b = T([6e4, 1, 6e4], dtype=torch.float16), T([0.5, 1, 0], dtype=torch.float16)
    assert_same_as_pytorch(a, b)


def test_the_signature_extends_pytorchs():
    def described(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    theirs = described(torch.testing.assert_close)
    assert described(assert_close)[: len(theirs)] == theirs


def test_the_whole_message(device):
    expected = torch.ones(2, 3, device=device)
    actual = T([[1, 1.5, 1], [math.nan, 4, 0.75]], device=device)
    assert outcome(assert_close, actual, expected, rtol=0, atol=0.125)[1].splitlines() == [
        "Tensor-likes are not close!",
        "",
        "Mismatched elements: 4 / 6 (66.7%)",
        "Greatest absolute difference: nan at index (1, 0) (up to 0.125 allowed)",
        "Greatest relative difference: nan at index (1, 0) (up to 0 allowed)",
        "",
        "Worst elements:",
        "  (1, 1): actual 4, expected 1, 24x the tolerance",
        "  (0, 1): actual 1.5, expected 1, 4x the tolerance",
        "  (1, 2): actual 0.75, expected 1, 2x the tolerance",
        "What: actual is NaN or infinite where expected is finite, at 1 element: (1, 0).",
    ]


def suggested_atols(text):
    return [float(atol) for atol in re.findall(r"\nWould pass with atol=(\S+)", text)]


def test_a_suggested_atol_passes():
    suggestions = 0
    for seed in range(150):
        a, b, tolerance = generate.random_problem(seed)
        a, b = torch.broadcast_tensors(a, b)
        options = dict(zip(tolerance._fields[:4], tolerance, strict=False), check_dtype=False)
        kind, text = outcome(assert_close, a, b, **options)
        assert kind in (None, AssertionError) and "diagnosis failed" not in text, seed
        for atol in suggested_atols(text):
            assert_close(a, b, **{**options, "atol": atol})
            suggestions += 1
    assert suggestions >= 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int32])
def test_small_errors_get_a_suggested_atol_that_is_tight(dtype):
    expected = (torch.randn(40, 50) * 40).to(dtype)
    actual = expected + (torch.rand(40, 50) * 3 - 1.5).to(dtype)
    (atol,) = suggested_atols(message(actual, expected, rtol=0, atol=0.125))
    assert 1 <= atol / (actual.double() - expected.double()).abs().max() < 1.02
    assert_close(actual, expected, rtol=0, atol=atol)


def test_every_failing_leaf_is_named():
    actual = {"a": EYE + 1, "b": EYE, "c\x1b": [EYE[0], 3]}
    text = outcome(assert_close, actual, {"a": EYE, "b": EYE, "c\x1b": [EYE, 4]})[1]
    assert "3 items failed:\n  ['a']: 16 / 16 mismatched" in text
    assert "['c\\x1b'][0]: The values for attribute 'shape'" in text
    assert "['c\\x1b'][1]: Scalars are not equal" in text and "['b']" not in text


def test_dataclasses():
    assert_close(Output(EYE, EYE), Output(EYE + 1e-7, -EYE))
    assert "for item ['logits']" in outcome(assert_close, Output(EYE, EYE), Output(-EYE, EYE))[1]


def test_a_callable_msg_gets_the_whole_text():
    text = outcome(assert_close, EYE, -EYE, msg=lambda generated: f"<{generated}>")[1]
    assert text == f"<{outcome(assert_close, EYE, -EYE)[1]}>"


@pytest.mark.parametrize(
    ("actual", "expected", "options", "passes"),
    [
        (T([3], dtype=torch.uint8), T([7], dtype=torch.uint8), {"rtol": 0, "atol": 5}, True),
        (T([2**24 + 1]), T([2.0**24]), {"rtol": 0, "atol": 0, "check_dtype": False}, False),
        (T([256.0]).bfloat16(), T([-0.75]).bfloat16(), {"rtol": 0, "atol": 256.5}, False),
        (
            T([1.25]).to(torch.float8_e5m2),
            T([1.0]).to(torch.float8_e5m2),
            {"rtol": 0.3, "atol": 0},
            True,
        ),
        (
            T([2.0]).to(torch.float8_e5m2),
            T([1.0]).to(torch.float8_e5m2),
            {"rtol": 0.3, "atol": 0},
            False,
        ),
        (1.5e308, -1.5e308, {"rtol": 2.5, "atol": 0}, True),
        (T([10.0]), T([8.0]), {"rtol": 0.22, "atol": 0, "symmetric": True}, True),
        (10.0, 8.0, {"rtol": 0.22, "atol": 0, "symmetric": True}, True),
        (10.0, 8.0, {"rtol": 0.22, "atol": 0}, False),
    ],
)
def test_where_the_rule_differs(actual, expected, options, passes):
    assert outcome(assert_close, actual, expected, **options)[0] is (
        None if passes else AssertionError
    )


def test_the_greatest_integer_difference_does_not_wrap():
    text = outcome(assert_close, T([2**63 - 1, 5]), T([-(2**63), 0]))[1]
    assert f"Greatest absolute difference: {2**64 - 1} at index (0,)" in text


def test_max_mismatch_fraction():
    actual, expected = torch.ones(100), torch.ones(100)
    actual[:29] = 2
    assert_close(actual, expected, max_mismatch_fraction=0.29)
    assert outcome(assert_close, actual, expected, max_mismatch_fraction=0.28)[0] is AssertionError
    for value in (math.nan, math.inf):
        actual[0] = value
        assert outcome(assert_close, actual, expected, max_mismatch_fraction=1)[0] is AssertionError
    sparse = EYE.to_sparse(), EYE.flip(0).to_sparse()
    assert "indices" in outcome(assert_close, *sparse, max_mismatch_fraction=1)[1]
    assert outcome(assert_close, EYE, EYE, max_mismatch_fraction=5)[0] is ValueError


def test_a_failure_does_not_keep_its_inputs_alive():
    gc.disable()
    try:
        actual = EYE + 1
        alive = weakref.ref(actual)
        assert outcome(assert_close, actual, EYE)[0] is AssertionError
        del actual
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.int16, torch.int64, torch.complex128], ids=str
)
@pytest.mark.slow
def test_a_large_failure_needs_little_memory(dtype, transposed):
    expected = torch.arange(2**14).to(dtype).repeat(2**13 // dtype.itemsize, 1)
    expected = expected.T if transposed else expected
    actual = expected * 2
    message(actual[:3], expected[:3])
    texts = []
    assert extra_memory(lambda: texts.append(message(actual, expected))) < 32 * MIB
    zeros = expected.numel() // 2**14
    assert f"Mismatched elements: {expected.numel() - zeros} / {expected.numel()}" in texts[0]


@pytest.mark.slow
def test_helper_frames_stay_out_of_tracebacks(pytester):
    pytester.makepyfile("""
        import torch
        from torchclose.testing import *
        def test_a(): assert_close(torch.ones(2), torch.zeros(2))
        def test_b(): assert_almost_equal(torch.ones(2), torch.zeros(2))
        def test_c(): check_numeric_gradient(lambda x: x.detach() * x, torch.ones(2))
        def test_d(): assert_close([1], [1, 2])
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=4)
    assert "torchclose/" not in result.stdout.str()
