"""assert_almost_equal, and NumPy arrays as people have them."""

import ml_dtypes
import numpy as np
import pytest
import torch
from timing import MIB, extra_memory

from torchclose.testing import assert_almost_equal, assert_close


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def in_a_record(array):
    records = np.zeros(array.shape, dtype=[("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


FORMS = {
    "read-only": read_only,
    "negative strides": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "Fortran order": np.asfortranarray,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "unaligned": in_a_record,
    "broadcast": lambda x: np.broadcast_to(x, x.shape),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "i8", "c16"])
@pytest.mark.parametrize("check", [assert_close, assert_almost_equal])
def test_arrays_in_any_form(check, dtype, form):
    clean = np.arange(12).reshape(3, 4).astype(dtype)
    check(FORMS[form](clean), clean)
    wrong = clean.copy()
    wrong[2, 1] = 77
    with pytest.raises(AssertionError, match=r"at index \(2, 1\)"):
        check(FORMS[form](wrong), clean)


def test_a_read_only_array_is_not_copied():
    array = read_only(np.ones(1 << 23))
    assert extra_memory(lambda: assert_almost_equal(array, array)) < 4 * MIB
    assert not array.flags.writeable


@pytest.mark.parametrize(
    ("dtypes", "close", "far"),
    [
        ((torch.float16, torch.float64), 100 + 1.05, 100 + 1.15),
        ((torch.float64, torch.float32), 100.0105, 100.0115),
        ((torch.float64, torch.float64), 100.0009, 100.0011),
        ((torch.int32, torch.int64), 100, 101),
        ((torch.bfloat16, torch.float32), 105, 106),
    ],
)
def test_default_tolerances_are_the_looser_dtypes(device, dtypes, close, far):
    reference = torch.tensor([100], dtype=dtypes[1], device=device)
    assert_almost_equal(torch.tensor([close], dtype=dtypes[0]), reference)
    with pytest.raises(AssertionError):
        assert_almost_equal(torch.tensor([far], dtype=dtypes[0]), reference)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_in_dtypes_that_mxnet_lacks_rounding_passes_and_zeros_do_not(dtype):
    torch.manual_seed(0)
    for exact in torch.randn(8, 2000).softmax(-1), torch.randn(64, 64) / 50:
        for reference in exact, exact.to(dtype), exact.half():
            assert_almost_equal(reference.to(dtype), reference)
            with pytest.raises(AssertionError):
                assert_almost_equal(torch.zeros_like(exact).to(dtype), reference)


def test_almost_equal_mixes_broadcasts_and_names(device):
    tensor = torch.ones(2, 3, device=device)
    assert_almost_equal(tensor, np.ones(3))
    assert_almost_equal(np.float64(0.1), 0.1, 0, 0)
    assert_almost_equal([0.1, 0.2], np.array([0.1, 0.2]), 0, 0)
    assert_almost_equal(tensor * np.nan, np.nan, equal_nan=True)
    with pytest.raises(
        AssertionError, match=r"(?s)gpu and cpu are not close.*\(0, 2\): gpu 1, cpu 5"
    ):
        assert_almost_equal(tensor, np.array([1, 1, 5]), names=("gpu", "cpu"))
    with pytest.raises(
        TypeError, match="`b` to be a tensor, a numeric array or a number, but got str"
    ):
        assert_almost_equal(tensor, "one")


@pytest.mark.parametrize("check", [assert_close, assert_almost_equal])
def test_masked_arrays_are_refused_unless_nothing_is_masked(check):
    plain = np.array([1.0, 2.0])
    check(np.ma.array(plain), np.ma.array(plain, mask=[0, 0]))
    for pair in [(np.ma.array(plain, mask=[0, 1]), plain), (plain, np.ma.array(plain, mask=True))]:
        with pytest.raises(TypeError, match="masked array"):
            check(*pair)


@pytest.mark.parametrize("form", ["read-only", "negative strides", "unaligned"])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu"])
@pytest.mark.parametrize("check", [assert_close, assert_almost_equal])
def test_ml_dtypes_arrays_are_read_as_their_values(check, name, form):
    values = 2.0 ** np.arange(-3, 3).reshape(2, 3)
    array = FORMS[form](values.astype(getattr(ml_dtypes, name)))
    options = {"check_dtype": False} if check is assert_close else {}
    check(array, values, rtol=0, atol=0, **options)
    check(array[1, 2], array[1, 2])
    values[1, 2] = 16
    with pytest.raises(AssertionError, match=r"difference: 12.0 at index \(1, 2\)"):
        check(array, values, rtol=0, atol=0.5, **options)


@pytest.mark.parametrize("name", ["int4", "float4_e2m1fn", "float8_e3m4"])
@pytest.mark.parametrize("check", [assert_close, assert_almost_equal])
def test_ml_dtypes_that_pytorch_lacks_are_refused_by_name(check, name):
    array = np.ones(3, getattr(ml_dtypes, name))
    with pytest.raises(TypeError, match=f"array of {name}"):
        check(array, array)


def test_classes_need_not_be_related_and_meta_tensors_are_refused():
    class Tagged(torch.Tensor):
        pass

    tagged, parameter = torch.ones(2).as_subclass(Tagged), torch.nn.Parameter(torch.ones(2))
    assert_almost_equal(tagged, parameter)
    with pytest.raises(RuntimeError, match="`b` to have values"):
        assert_almost_equal(parameter, parameter.to("meta"))


def test_an_empty_result_does_not_pass_by_broadcasting():
    assert_almost_equal(torch.empty(0), 5.0)
    with pytest.raises(AssertionError, match="shape"):
        assert_almost_equal(torch.empty(0), torch.tensor([5.0]))


def test_a_default_device_does_not_swallow_lists():
    with torch.device("meta"), pytest.raises(AssertionError):
        assert_almost_equal([1.0, 2.0], [1.0, 3.0])
