from torch.testing import assert_close as imported_early  # noqa: F401
