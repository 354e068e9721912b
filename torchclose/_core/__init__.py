"""The library, its operators, and the plain values that go in and come out."""

from . import library  # noqa: F401 - registers the operators
