"""Recognizes a DTensor without importing its module, which takes most of a second."""

import sys

DTENSOR_MODULE = "torch.distributed.tensor"


def is_sharded(value: object) -> bool:
    module = sys.modules.get(DTENSOR_MODULE)
    return module is not None and isinstance(value, module.DTensor)
