"""What an assertion does, as a value to compare."""

import torch

from torchclose.testing import assert_close


def outcome(function, *args, **options):
    try:
        function(*args, **options)
    except Exception as error:
        return type(error), str(error)
    return None, ""


def assert_same_as_pytorch(*args, **options):
    kind, text = outcome(torch.testing.assert_close, *args, **options)
    our_kind, our_text = outcome(assert_close, *args, **options)
    assert our_kind is kind, our_text
    if kind is not RuntimeError:  # PyTorch's wraps the cause in a dump of both inputs
        assert our_text == text or our_text.startswith(text + "\n\n")


def message(*args, **options):
    """That of a mismatch, which must not be one whose diagnosis crashed."""
    kind, text = outcome(assert_close, *args, **options)
    assert kind is AssertionError, text
    assert "The diagnosis failed" not in text
    return text
