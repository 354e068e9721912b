"""assert_almost_equal, and NumPy arrays as people have them."""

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
