"""Assertions for test suites."""

from ._almost_equal import assert_almost_equal
from ._assert_close import assert_close
from ._gradient import check_numeric_gradient
from ._kernel import check_kernel

__all__ = ["assert_almost_equal", "assert_close", "check_kernel", "check_numeric_gradient"]
